"""On the driver: turns plans into what each worker is sent."""

import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import polars as pl

from polars_spmd.collectives.serialization import wire
from polars_spmd.common.errors import SPMDError, UnportableError
from polars_spmd.common.polars_compat import is_connection_factory
from polars_spmd.engine.host.call_site import place_in_the_program
from polars_spmd.engine.remote.backend import Backend
from polars_spmd.engine.remote.environment import DriverEnvironment
from polars_spmd.engine.remote.messages import FrameInTransit, QuerySpec, TableRef
from polars_spmd.engine.remote.mirrors import UserModules
from polars_spmd.engine.remote.pickling import CodePickler
from polars_spmd.engine.remote.worker_pool import WorkerPool
from polars_spmd.streaming.dsl.portable import PortablePlans
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.exchange.movement import even_spans
from polars_spmd.streaming.udfs import once_per_rank
from polars_spmd.streaming.udfs.summary import UdfSummary

if TYPE_CHECKING:
    from polars_spmd.engine.remote.tables import RemoteTable

_FLAGS = [name for name, each in vars(pl.QueryOptFlags).items() if isinstance(each, property)]

_numbers = itertools.count()


@dataclass(frozen=True)
class PackedQuery:
    """A query that is ready to be sent, as often as needed, and the callbacks that stay here."""

    spec: QuerySpec
    # Large in-memory frames, by the ID of their table. Each rank is sent only its partition.
    frames: dict[str, pl.DataFrame]
    # The results of `execute` that it reads, by their keys in the plans.
    tables: dict[bytes, "RemoteTable"]
    callbacks: dict[bytes, Any]
    # Whether there is any result but what sinks return.
    returns_rows: bool
    # The pickles of large globals, for the workers that ask.
    withheld: dict[int, bytes]
    pool: WorkerPool

    def global_named(self, module: str, name: str) -> UserModules | str:
        """For a worker that asks: it with all that it needs, or why it cannot be sent."""
        try:
            modules = _pickler_for(self.pool.backend).one_global(module, name)
        except SPMDError as error:
            return str(error)
        self.pool.asked_globals.add((module, name))
        return modules

    def partitions(self, rank: int, size: int) -> dict[str, FrameInTransit]:
        spans = {name: even_spans(rows.height, size)[rank] for name, rows in self.frames.items()}
        parts = {name: self.frames[name].slice(s.start, len(s)) for name, s in spans.items()}
        return {name: FrameInTransit(rows) for name, rows in parts.items()}


def require_portable(plans: PortablePlans, searches: Sequence[str]) -> None:
    """Raises `Unsupported` for a function that changes a variable, or calls one of `searches`."""
    for key, function in plans.udfs.items():
        if is_connection_factory(function):  # Polars binds it to this process's context variables.
            raise Unsupported(
                "its scan_database connects through a function or an Engine, which cannot leave "
                "this process; give it a URI"
            )
        udf, wrap = UdfSummary(function, is_source=key in plans.sources), "polars_spmd.rank_local"
        if udf.is_too_large:
            raise Unsupported(
                f"its function {udf.name} reaches too much code and data to be checked for state; "
                f"if it has none, wrap it in {wrap}"
            )
        if name := next(filter(udf.calls, searches), None):
            raise Unsupported(f"its function {udf.name} calls {name}(), which finds less on a rank")
        if udf.changed is not None:
            raise Unsupported(
                f"its function {udf.name} changes the variable `{udf.changed}`, which the driver "
                f"would not see; if each rank may have its own, wrap the function in {wrap}"
            )


def pack(call: str, plans: PortablePlans, flags: pl.QueryOptFlags, pool: WorkerPool) -> PackedQuery:
    return _settled(lambda pickler: _pack(call, plans, flags, pool, pickler, b""), pool)


def pack_task(task: object, pool: WorkerPool) -> PackedQuery:
    """For `run`. The LazyFrames in `task` travel as plans, so that they may read its tables."""

    def packed(pickler: CodePickler) -> PackedQuery:
        frames = list[pl.LazyFrame]()
        with _explaining("the function of run(), or one of its arguments,", pool.backend):
            pickled = pickler.dumps(task, frames)
            plans = PortablePlans(frames, whole=True)
        return _pack("run", plans, pl.QueryOptFlags(), pool, pickler, pickled)

    return _settled(packed, pool)


def _settled(pack_with: Callable[[CodePickler], PackedQuery], pool: WorkerPool) -> PackedQuery:
    packed = pack_with(first := _pickler_for(pool.backend))
    return pack_with(_pickler_for(pool.backend)) if first.has_new_tokens else packed


def _pickler_for(backend: Backend) -> CodePickler:
    return CodePickler(backend.pickler(), backend.imports_modules)


def _pack(
    call: str,
    plans: PortablePlans,
    flags: pl.QueryOptFlags,
    pool: WorkerPool,
    pickler: CodePickler,
    task: bytes,
) -> PackedQuery:
    frames, held, tables = {}, dict[bytes, Any](), {}
    for key, table in plans.tables.items():
        rows = table.rows
        if table.owner is pool:
            held[key] = table
        elif table.owner is None and isinstance(rows, pl.DataFrame):
            frames[str(table.id)] = rows
            tables[key] = TableRef(str(table.id), wire.frame_bytes(rows.clear()))
        else:
            raise SPMDError(
                "this query reads a table that another engine has spread over its ranks; "
                "run it with the engine whose execute() made the table"
            )
    with _explaining("a function or Python source in this query", pool.backend):
        functions = pickler.dumps(plans.functions) if plans.functions else b""
        has_code = functions or task
        modules = pickler.modules(pool.asked_globals.copy()) if has_code else UserModules((), ())
    spec = QuerySpec(
        call,
        place_in_the_program(),
        next(_numbers),
        environment=DriverEnvironment.current() if plans.encoded or task else None,
        import_path=[os.path.abspath(each) for each in sys.path],
        process_state=pool.backend.process_state(),
        plans=plans.encoded,
        optimizations={name: getattr(flags, name) for name in _FLAGS},
        relative_paths=plans.relative_paths,
        functions=functions,
        task=task,
        modules=modules,
        factories=once_per_rank.defined_ids(),
        udfs=[key for key in plans.udfs if key not in plans.sources],
        sources=[key for key in plans.functions if key in plans.sources],
        tables=tables,
        callbacks=plans.roles,
    )
    returns_rows = bool(task) or not all(plans.sinks)
    return PackedQuery(spec, frames, held, plans.callbacks, returns_rows, pickler.withheld, pool)


@contextmanager
def _explaining(what: str, backend: Backend) -> Iterator[None]:
    try:
        yield
    except SPMDError:
        raise
    except Exception as error:
        raise UnportableError(
            f"{what} cannot be sent to the {backend.noun} ({error}); create what cannot be "
            "pickled, such as a lock or a connection, inside the function, or in one under "
            "polars_spmd.once_per_rank"
        ) from error
