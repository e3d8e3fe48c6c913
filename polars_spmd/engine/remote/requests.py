"""On a rank: from the driver's order to the request that `SPMDEngine` runs."""

import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import polars as pl

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.collectives.serialization import wire
from polars_spmd.collectives.serialization.frame_encoding import read_frame
from polars_spmd.common import polars_compat
from polars_spmd.common.errors import SPMDError
from polars_spmd.engine.profiling.all_ranks import recent_profiles
from polars_spmd.engine.ray.backend import import_ray
from polars_spmd.engine.remote.driver_channel import Line
from polars_spmd.engine.remote.messages import Order, optimizations_from
from polars_spmd.engine.spmd.engine import SPMDEngine
from polars_spmd.engine.spmd.query import Request
from polars_spmd.streaming.dsl.portable import Role, restore
from polars_spmd.streaming.dsl.references import References
from polars_spmd.streaming.dsl.spread_table import SourceFiles, SpreadTable
from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.operators.base import Run
from polars_spmd.streaming.operators.results import Keep, Result
from polars_spmd.streaming.planner.plan import Plan, plan_query
from polars_spmd.streaming.runtime.exchanges import Exchanges
from polars_spmd.streaming.storage.recovery import RecoveryOutcome, recover_transaction
from polars_spmd.streaming.translate.sink_steps import read_root


class Summary(NamedTuple):
    """What the driver learns of a result that stays on the ranks."""

    table: str
    head: bytes
    own_rows: int


class Kept(NamedTuple):
    rows: pl.DataFrame
    origin: SourceFiles
    summary: Summary


class ToDriver(Result):
    """Each rank hands its own share to the driver, so every row travels once."""

    def describe(self) -> str:
        return "result to the driver"

    def lower(self, exchanges: Exchanges) -> Run:
        what = "a share of the query's result"
        remedy = "write it with a sink, or read it with collect_batches()"
        return lambda runtime, share: share.holding(runtime.materialize(share, what, remedy))


class RankEngine(SPMDEngine):
    def _plan(self, lf: pl.LazyFrame) -> Plan:
        return plan_query([read_root(StepReader(), lf)], ToDriver, self._settings)


# Calls that are no queries. Rank 0 answers them, from the engine and the order's plans.
QUESTIONS: dict[str, Callable[..., Any]] = {
    "explain": RankEngine.explain,
    "show_graph": partial(RankEngine.show_graph, raw_output=True),
    "profiles": lambda engine: recent_profiles(engine.comm, engine._history),
}


def request_for(order: Order, plans: Sequence[pl.LazyFrame]) -> Request[Any]:
    optimizations = optimizations_from(order.optimizations)
    if order.call == "execute":
        return Request(order.call, plans, optimizations, Keep, _kept)
    return Request(order.call, plans, optimizations, ToDriver, _encoded)


def _encoded(_name: str, _results: object, shares: list[pl.DataFrame]) -> list[bytes]:
    return [wire.frame_bytes(share) for share in shares]


def _kept(name: str, results: Sequence[Any], shares: list[pl.DataFrame]) -> Kept:
    (rows,) = shares
    return Kept(
        rows, results[0].origin, Summary(name, wire.frame_bytes(results[0].head), rows.height)
    )


@contextmanager
def unpacked(
    order: Order,
    frames: dict[str, bytes],
    held: Mapping[str, pl.DataFrame],
    origins: Mapping[str, SourceFiles],
    comm: Communicator,
    line: Line,
) -> Iterator[list[pl.LazyFrame]]:
    _take_on_surroundings(order)
    objects = _load_functions(order.functions)
    objects |= {key: _AnnouncedSource(objects[key], line) for key in order.sources}
    objects |= {key: _on_driver(line, key, role) for key, role in order.callbacks.items()}
    for key, table in order.tables.items():
        # A rank that has been replaced holds nothing, and the driver knows that it need not.
        rows = held.get(table.id)
        if rows is None:
            rows = read_frame(frames.pop(table.id, table.schema))
        objects[key] = SpreadTable(table.id, comm, rows, rows.schema, origins.get(table.id, {}))
    references = References()
    yield restore(order.plans, objects, references)


def recover_stagings(pickled: Sequence[bytes]) -> set[RecoveryOutcome]:
    return recover_transaction(list(map(pickle.loads, pickled)))


def _take_on_surroundings(order: Order) -> None:
    """Relative paths, imports and `pl.Config` then mean what they do on the driver."""
    sys.path += [each for each in order.import_path if each not in sys.path]
    if order.state and not order.state.adopt(_own_variables()) and order.relative_paths:
        raise SPMDError(
            f"the path {order.relative_paths[0]!r} is relative to the driver's working directory "
            f"{order.state.directory}, which this rank's host lacks; give an absolute path"
        )


@cache
def _own_variables() -> dict[str, str]:
    return dict(import_ray().get_runtime_context().runtime_env.get("env_vars", {}))


def _load_functions(pickled: bytes) -> dict[bytes, Any]:
    try:
        return dict(pickle.loads(pickled)) if pickled else {}
    except ImportError as error:
        error.add_note(
            "A function in the query needs this module on the actors. Install it there, or name "
            "it in Ray's runtime_env."
        )
        raise


class _AnnouncedSource:
    """Tells the driver before it reads: it may drain a queue, which a rerun would find empty."""

    def __init__(self, source: Callable[..., Any], line: Line) -> None:
        self._source = source
        self._line = line

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self._line.call("source")
        return self._source(*arguments, **options)


def _on_driver(line: Line, key: bytes, role: Role) -> Callable[[Any], Any]:
    if role == "batches":
        return lambda batch: line.call(key, polars_compat.wrap_df(batch))
    return partial(line.call, key)
