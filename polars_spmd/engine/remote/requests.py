"""On a worker: turns the driver's `QuerySpec` into a request for the `QueryRunner`."""

import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import polars as pl

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.collectives.serialization import wire
from polars_spmd.collectives.serialization.frame_encoding import read_frame
from polars_spmd.common import polars_compat
from polars_spmd.common.errors import SPMDError
from polars_spmd.engine.profiling.plan_graph import to_dot
from polars_spmd.engine.remote.backend import Backend
from polars_spmd.engine.remote.driver_channel import DriverChannel
from polars_spmd.engine.remote.messages import QuerySpec, optimizations_from
from polars_spmd.engine.spmd.query import Request
from polars_spmd.engine.spmd.runner import QueryRunner
from polars_spmd.streaming.dsl.portable import Role, restore
from polars_spmd.streaming.dsl.references import References
from polars_spmd.streaming.dsl.spread_table import SourceFiles, SpreadTable
from polars_spmd.streaming.operators.results import Keep, Result
from polars_spmd.streaming.planner.explain import explain
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.storage.recovery import RecoveryOutcome, recover_transaction


class PartitionSummary(NamedTuple):
    """What the driver learns of one rank's partition of a result of `execute`."""

    table: str
    head: bytes
    own_rows: int


class KeptPartition(NamedTuple):
    """One rank's partition of a result of `execute`, and the files that it was read from."""

    rows: pl.DataFrame
    origin: SourceFiles
    summary: PartitionSummary


class ToDriver(Result):
    """Ends a plan by sending each rank's partition to the driver, so every row travels once."""

    def describe(self) -> str:
        return "result to the driver"

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        what = "a partition of the query's result"
        remedy = "write it with a sink, or read it with collect_batches()"
        return inputs[0].then(context.materialize(inputs[0], what, remedy))


# Calls that are no queries. Rank 0 answers them, given its runner and the plans.
INSPECTIONS: dict[str, Callable[..., Any]] = {
    "explain": lambda runner, lf: explain(runner.plan(lf, ToDriver)),
    "show_graph": lambda runner, lf: to_dot(runner.plan(lf, ToDriver)),
    "profiles": QueryRunner.profiles,
}


def request_for(spec: QuerySpec, plans: Sequence[pl.LazyFrame]) -> Request[Any]:
    optimizations = optimizations_from(spec.optimizations)
    if spec.call == "execute":
        return Request(spec.call, plans, optimizations, Keep, _kept)
    return Request(spec.call, plans, optimizations, ToDriver, _encoded)


def _encoded(_name: str, _results: object, partitions: list[pl.DataFrame]) -> list[bytes]:
    return [wire.frame_bytes(partition) for partition in partitions]


def _kept(name: str, results: Sequence[Any], partitions: list[pl.DataFrame]) -> KeptPartition:
    (rows,) = partitions
    summary = PartitionSummary(name, wire.frame_bytes(results[0].head), rows.height)
    return KeptPartition(rows, results[0].origin, summary)


def unpack(
    spec: QuerySpec,
    frames: dict[str, bytes],
    held: Mapping[str, KeptPartition],
    comm: Communicator,
    channel: DriverChannel,
    backend: type[Backend],
    references: References,
) -> list[pl.LazyFrame]:
    """The plans, with this rank's partitions and functions. They work while `references` lives."""
    _adopt_environment(spec, backend)
    objects = _load_functions(spec.functions, backend)
    objects |= {key: _AnnouncedSource(objects[key], channel) for key in spec.sources}
    objects |= {key: _on_driver(channel, key, role) for key, role in spec.callbacks.items()}
    for key, table in spec.tables.items():
        # A rank that has been replaced holds nothing, and the driver knows that it need not.
        if (kept := held.get(table.id)) is not None:
            rows, origin = kept.rows, kept.origin
        else:
            rows, origin = read_frame(frames.pop(table.id, table.schema)), {}
        objects[key] = SpreadTable(table.id, comm, rows, rows.schema, origin)
    return restore(spec.plans, objects, references)


def recover_stagings(pickled: Sequence[bytes]) -> set[RecoveryOutcome]:
    return recover_transaction(list(map(pickle.loads, pickled)))


def _adopt_environment(spec: QuerySpec, backend: type[Backend]) -> None:
    """Relative paths, imports and `pl.Config` then mean what they do on the driver."""
    sys.path += [each for each in spec.import_path if each not in sys.path]
    environment = spec.environment
    if environment and not environment.adopt(backend.own_variables()) and spec.relative_paths:
        raise SPMDError(
            f"the path {spec.relative_paths[0]!r} is relative to the driver's working directory "
            f"{environment.directory}, which this rank's host lacks; give an absolute path"
        )


def _load_functions(pickled: bytes, backend: type[Backend]) -> dict[bytes, Any]:
    try:
        return dict(pickle.loads(pickled)) if pickled else {}
    except ImportError as error:
        error.add_note(
            f"A function in the query needs this module on the {backend.noun}. "
            f"{backend.import_remedy}"
        )
        raise


class _AnnouncedSource:
    """Tells the driver before it reads: it may drain a queue, which a rerun would find empty."""

    def __init__(self, source: Callable[..., Any], channel: DriverChannel) -> None:
        self._source = source
        self._channel = channel

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self._channel.call("source")
        return self._source(*arguments, **options)


def _on_driver(channel: DriverChannel, key: bytes, role: Role) -> Callable[[Any], Any]:
    if role == "batches":
        return lambda batch: channel.call(key, polars_compat.wrap_df(batch))
    return partial(channel.call, key)
