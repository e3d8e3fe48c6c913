"""Tracks a query's side effects across its attempts, so that a rerun repeats none of them."""

import pickle
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.common.errors import FallbackWarning, RankLostError, SPMDError
from polars_spmd.engine.host.call_site import Warn
from polars_spmd.engine.remote.messages import DriverReply, DriverRequest
from polars_spmd.engine.remote.packing import PackedQuery
from polars_spmd.streaming.executor.checkpoints.ledger import Ordinals


class BatchDelivery:
    """Hands batches to a callback, and after a rerun only the rows that it has not had.

    A rerun may give rows in another order. It is good only if it starts with the same rows.
    """

    def __init__(self, callback: Callable[[Any], bool]) -> None:
        self._callback = callback
        self._has_enough = False
        self._rows = self._checksum = 0
        self.restart()

    @property
    def has_begun(self) -> bool:
        return self._rows > 0

    def restart(self) -> None:
        self._rows_to_skip, self._expected = self._rows, self._checksum

    def take(self, batch: pl.DataFrame) -> bool:
        """Whether the callback wants no more."""
        if self._has_enough:
            return True
        if self._rows_to_skip:
            old, batch = batch.head(self._rows_to_skip), batch.slice(self._rows_to_skip)
            self._rows_to_skip -= old.height
            self._expected -= _checksum(old)
            if not self._rows_to_skip and self._expected % 2**64:
                raise self._diverged()
            if not batch.height:
                return False
        self._rows += batch.height
        self._checksum += _checksum(batch)
        self._has_enough = self._callback(polars_compat.unwrap_df(batch))
        return self._has_enough

    def finish(self) -> None:
        if self._rows_to_skip and not self._has_enough:
            raise self._diverged()

    def _diverged(self) -> RankLostError:
        return RankLostError(
            f"a rank was lost after {self._rows} rows had been handed out, and the rerun does not "
            "start with the same rows, so it cannot go on from there; run the query again, and "
            "sort its result if it should survive such a loss"
        )


def _checksum(rows: pl.DataFrame) -> int:
    return int(rows.hash_rows().to_numpy().sum()) if rows.width else 0


@dataclass
class CommitProgress:
    """How far one attempt's sinks have come, as the workers have reported it."""

    # Pickled, since only the workers need to load them.
    stagings: list[bytes] = field(default_factory=list)
    may_be_committed: bool = False
    is_lasting: bool = False
    is_complete: bool = False
    # Calls of `sinked_paths_callback`, put off until no rerun can repeat them.
    reports: list[tuple[Callable[[Any], None], Any]] = field(default_factory=list)


class QueryEffects:
    """Answers the workers' requests: runs callbacks, gives warnings, and records commit events."""

    def __init__(self, packed: PackedQuery, warn: Warn) -> None:
        self.packed = packed
        self._roles, self._callbacks = packed.spec.callbacks, packed.callbacks
        takers = (key for key, role in self._roles.items() if role == "batches")
        self._deliveries = {key: BatchDelivery(self._callbacks[key]) for key in takers}
        self._warn = warn
        self._ordinals: Ordinals | None = None
        self._warnings: set[tuple[str, type[Warning]]] = set()
        self.commit = CommitProgress()
        self.has_read_python_source = self.has_called_function = False
        # Raised on the driver, by a callback say. The ranks only hear that the query is stopped.
        self.error: BaseException | None = None

    @property
    def are_lasting(self) -> bool:
        """Whether a new query with the same plan would repeat rows, or miss some."""
        has_delivered = any(each.has_begun for each in self._deliveries.values())
        return has_delivered or self.commit.is_lasting or self.has_read_python_source

    def restart(self) -> None:
        self.commit = CommitProgress()
        for delivery in self._deliveries.values():
            delivery.restart()

    def answer(self, call: DriverRequest) -> DriverReply:
        try:
            if self.error is None or not isinstance(call.subject, bytes):
                return DriverReply(self._handle(call))
        except BaseException as error:
            self.error = error
        return DriverReply(has_failed=True)

    def _handle(self, call: DriverRequest) -> Any:
        argument = pickle.loads(call.argument)
        match call.subject:
            case bytes(key):
                return self._call_back(key, argument)
            case "staging":
                self.commit.stagings.append(argument)
            case "commit" | "abort":
                self.commit.may_be_committed = call.subject == "commit"
            case "lasting output":
                self.commit.is_lasting = True
            case "success":
                self.commit.is_complete = True
            case "source":
                self.has_read_python_source = True
            case "items":  # A job with checkpoints expects to load an item twice.
                self.has_read_python_source |= self.packed.pool.job is None
            case "function":
                self.has_called_function = True
            case "global":
                return self.packed.withheld[argument]
            case "attribute":
                return self.packed.global_named(*argument)
            case "count":
                return self._count(*argument)
            case "log":
                self.packed.pool.ledger.log(*argument)
            case "warning":
                self._warn_once(argument, FallbackWarning)
        return None

    def _count(self, *query: Any) -> Ordinals:
        """A rerun is still the same query. The function of `run` has many, and is never rerun."""
        if self._ordinals is None or self.packed.spec.task:
            self._ordinals = self.packed.pool.ledger.count(*query)
            return self._ordinals
        return self._ordinals._replace(is_rerun=True)

    def _warn_once(self, text: str, category: type[Warning]) -> None:
        if (text, category) not in self._warnings:
            self._warnings.add((text, category))
            self._warn(text, category)

    def _call_back(self, key: bytes, argument: Any) -> Any:
        if self._roles[key] == "batches":
            return self._deliveries[key].take(argument)
        if self._roles[key] in ("server", "version"):
            return self._callbacks[key](argument)
        if self._roles[key] == "report":
            return self.commit.reports.append((self._callbacks[key], argument))
        if not isinstance(path := self._callbacks[key](argument), str | Path):
            raise SPMDError(
                "the workers write the parts, so a file_path_provider must return paths, "
                f"not {type(path).__name__}"
            )
        return path

    def finish(self, warnings: Iterable[tuple[str, bytes]]) -> None:
        for delivery in self._deliveries.values():
            delivery.finish()
        for callback, paths in self.commit.reports:
            callback(paths)
        for text, pickled in warnings:
            category = UserWarning
            with suppress(Exception):
                category = pickle.loads(pickled)
            self._warn_once(text, category)
