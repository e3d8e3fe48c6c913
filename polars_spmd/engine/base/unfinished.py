"""Keeps an engine's unfinished queries: lists them, cancels them, and enforces time limits."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Generic, Protocol, TypeVar

import polars as pl

from polars_spmd.common.deadlines import Deadlines
from polars_spmd.common.errors import QueryCancelledError
from polars_spmd.common.text import displayable
from polars_spmd.engine.base.query_options import QueryOptions

CANCELLED = "was cancelled"
_SCHEMA = pl.Schema(
    {
        "query": pl.String(),
        "name": pl.String(),
        "state": pl.String(),
        "seconds": pl.Float64(),
        "memory_bytes": pl.Int64(),
    }
)


class UnfinishedQuery(Protocol):
    """A query on a rank, or on a driver."""

    id: str
    options: QueryOptions
    # By `time.monotonic`.
    began: float
    is_running: bool
    # Set by `engine.cancel`, so that its error is no news to the program.
    is_dismissed: bool

    def cancel(self, reason: str = CANCELLED) -> None:
        """Stop it on all ranks. `reason` is for `cancellation`."""


Q = TypeVar("Q", bound=UnfinishedQuery)


class UnfinishedQueries(Generic[Q]):
    """Any thread may use it."""

    def __init__(self) -> None:
        # Each with the number of its deadline.
        self._queries: dict[Q, int | None] = {}
        self._deadlines = Deadlines()

    def add(self, query: Q) -> None:
        limit, expire = query.options.time_limit, partial(_expire, query)
        self._queries[query] = self._deadlines.add(query.began + limit, expire) if limit else None

    def remove(self, query: Q) -> None:
        if (number := self._queries.pop(query, None)) is not None:
            self._deadlines.remove(number)

    def all(self) -> list[Q]:
        return list(self._queries.copy())

    def cancel(self, id_or_name: str) -> None:
        if not isinstance(id_or_name, str):
            raise TypeError(
                "cancel() takes a query's ID or name, as queries() lists them, "
                f"not {type(id_or_name).__name__}"
            )
        queries = self.all()
        chosen = [each for each in queries if each.id == id_or_name] or [
            each for each in queries if id_or_name in _names_of(each)
        ]
        # The queued ones first, or they would start in the others' slots.
        for query in sorted(chosen, key=lambda each: each.is_running):
            query.is_dismissed = True
            query.cancel()

    def table(self, memory: Callable[[], Mapping[str, int]]) -> pl.DataFrame:
        """`memory` gives the bytes that running queries hold, by their IDs."""
        held, now = memory(), time.monotonic()
        rows = [
            (
                each.id,
                _names_of(each)[1],
                "running" if each.is_running else "queued",
                now - each.began,
                held.get(each.id, 0),
            )
            for each in self.all()
        ]
        return pl.DataFrame(rows, schema=_SCHEMA, orient="row")


def cancellation(options: QueryOptions, reason: str) -> QueryCancelledError:
    return QueryCancelledError(f"{options.title} {reason}")


def name_in_error(error: BaseException, options: QueryOptions) -> None:
    if options.name is not None and isinstance(error, Exception):
        note = f"Raised in {options.title}."
        if note not in "\n".join(getattr(error, "__notes__", ())):
            error.add_note(note)


def _names_of(query: UnfinishedQuery) -> tuple[str | None, str | None]:
    """As given, and as listed."""
    name = query.options.name
    return name, name and displayable(name)


def _expire(query: UnfinishedQuery) -> None:
    reason = f"was cancelled at its time_limit of {query.options.time_limit:g} s"
    if not query.is_running:
        reason += ". It was still queued, behind other queries or until all ranks had started it"
    query.cancel(reason)
