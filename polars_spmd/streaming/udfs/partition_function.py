"""`map_partitions`, written into a plan as a `map_batches` that `translate` knows."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import polars as pl

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.collectives.bootstrap.thread_ranks import run_threads
from polars_spmd.common.errors import SPMDError
from polars_spmd.common.text import escaped
from polars_spmd.streaming.dsl.references import wrapped
from polars_spmd.streaming.dsl.unreadable import OpaquePlan
from polars_spmd.streaming.udfs.rank_local import is_rank_local, rank_local
from polars_spmd.streaming.udfs.returned_frames import declared_schema, with_schema

_Function = Callable[[pl.DataFrame, Communicator], pl.DataFrame]
_alive: "weakref.WeakSet[PartitionFunction]" = weakref.WeakSet()


def map_partitions(lf: pl.LazyFrame, fn: _Function, *, schema: Mapping[str, Any]) -> pl.LazyFrame:
    """A LazyFrame of the frames `fn(df, comm)`, in rank order. Plain Polars runs it as one rank.

    No filter or slice moves below it, and ranks do not compare `fn`.

    Args:
        lf: The rows.
        fn: Called once on every rank, with that rank's rows, even none. It may call collectives on
            `comm`, which has IDs of its own and ends with the call.
        schema: The columns and types that `fn` returns.
    """
    if not isinstance(lf, pl.LazyFrame):
        raise TypeError(
            f"map_partitions takes a LazyFrame, not {type(lf).__name__}; "
            "call .lazy() on a DataFrame"
        )
    if not callable(fn):
        raise TypeError(f"map_partitions takes a function of (df, comm), not {type(fn).__name__}")
    checked = declared_schema(schema, "map_partitions")
    return lf.map_batches(
        rank_local(PartitionFunction(fn, checked)),
        schema=checked,
        predicate_pushdown=False,
        projection_pushdown=False,
        slice_pushdown=False,
        streamable=False,
    )


class PartitionFunction:
    """The user's function, with a check of what it returns."""

    def __init__(self, fn: _Function, schema: pl.Schema) -> None:
        self._fn, self._schema = fn, dict(schema)
        self.name = escaped(str(getattr(fn, "__qualname__", type(fn).__qualname__)))
        _alive.add(self)

    def __call__(self, rows: pl.DataFrame) -> pl.DataFrame:
        return run_threads(lambda comm: self.on_rank(rows, comm), 1, timeout=None)[0]

    def on_rank(self, rows: pl.DataFrame, comm: Communicator) -> pl.DataFrame:
        what = f"the function {self.name} of map_partitions"
        return with_schema(self._fn(rows, comm), self._schema, what)


def partition_function_in(objects: Iterable[Any]) -> PartitionFunction | None:
    """Among a plan's Python objects, as Polars has wrapped them."""
    layers = (layer for each in objects for layer in wrapped(each))
    inner = (getattr(layer, "__wrapped__", None) for layer in layers if is_rank_local(layer))
    return next((each for each in inner if isinstance(each, PartitionFunction)), None)


def may_map_partitions(plans: Iterable[OpaquePlan]) -> bool:
    """Polars does not show the functions behind an open file, so any of them may be one."""
    return bool(_alive) and any(
        (each.scans_open_file and "OPAQUE_PYTHON" in each.text)
        or partition_function_in(each.functions)
        for each in plans
    )


def refuse_on_one_rank(plans: Iterable[OpaquePlan], reason: str) -> None:
    """For plans that plain Polars would have to run, where the function would see one rank."""
    if may_map_partitions(plans):
        raise SPMDError(
            "map_partitions has to call its function on every rank, but this query can only "
            f"run in one process: {reason}. Change that, or collect the step's result first"
        )
