"""On the driver: turns plans into what each worker is sent."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from polars_spmd.collectives.serialization import wire
from polars_spmd.common.errors import SPMDError
from polars_spmd.engine.host.call_site import place_in_the_program
from polars_spmd.engine.remote.backend import Backend
from polars_spmd.engine.remote.environment import DriverEnvironment
from polars_spmd.engine.remote.messages import QuerySpec
from polars_spmd.engine.remote.tables import RemoteTable
from polars_spmd.engine.remote.worker_pool import WorkerPool
from polars_spmd.streaming.dsl.portable import PortablePlans
from polars_spmd.streaming.exchange.movement import even_spans

_FLAGS = [name for name, each in vars(pl.QueryOptFlags).items() if isinstance(each, property)]


@dataclass(frozen=True)
class PackedQuery:
    """A query that is ready to be sent, as often as needed, and the callbacks that stay here."""

    spec: QuerySpec
    # Large in-memory frames, by the ID of their table. Each rank is sent only its partition.
    frames: dict[str, pl.DataFrame]
    tables: Sequence[RemoteTable]
    callbacks: dict[bytes, Any]
    # Whether there is any result but what sinks return.
    returns_rows: bool

    def partitions(self, rank: int, size: int) -> dict[str, bytes]:
        spans = {name: even_spans(rows.height, size)[rank] for name, rows in self.frames.items()}
        parts = {name: self.frames[name].slice(s.start, len(s)) for name, s in spans.items()}
        return {name: wire.frame_bytes(rows) for name, rows in parts.items()}


def pack(call: str, plans: PortablePlans, flags: pl.QueryOptFlags, pool: WorkerPool) -> PackedQuery:
    frames, held, tables = {}, [], {}
    for key, table in plans.tables.items():
        rows = table.rows
        if isinstance(table, RemoteTable) and table.owner is pool:
            held.append(table)
        elif table.owner is None and isinstance(rows, pl.DataFrame):
            frames[str(table.id)] = rows
        else:
            raise SPMDError(
                "this query reads a table that another engine has spread over its ranks; "
                "run it with the engine whose execute() made the table"
            )
        assert isinstance(rows, pl.DataFrame)
        tables[key] = str(table.id), wire.frame_bytes(rows.clear())
    spec = QuerySpec(
        call,
        place_in_the_program(),
        environment=DriverEnvironment.current() if plans.encoded else None,
        import_path=[os.path.abspath(each) for each in sys.path],
        plans=plans.encoded,
        optimizations={name: getattr(flags, name) for name in _FLAGS},
        relative_paths=plans.relative_paths,
        functions=_pickled(plans.functions, pool.backend),
        sources=[key for key in plans.functions if key in plans.sources],
        tables=tables,
        callbacks=plans.roles,
    )
    return PackedQuery(spec, frames, held, plans.callbacks, not all(plans.sinks))


def _pickled(functions: dict[bytes, Any], backend: Backend) -> bytes:
    try:
        return backend.dumps(functions) if functions else b""
    except SPMDError:
        raise
    except Exception as error:
        raise SPMDError(
            f"a function or Python source in this query cannot be sent to the {backend.noun} "
            f"({error}); create what cannot be pickled, such as a lock or a connection, inside "
            "the function"
        ) from error
