"""On the driver: from LazyFrames to what each rank is sent."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from polars_spmd.collectives.serialization import wire
from polars_spmd.common.errors import SPMDError
from polars_spmd.engine.host.call_site import place_in_the_program
from polars_spmd.engine.ray.backend import import_ray
from polars_spmd.engine.remote.environment import ProcessState
from polars_spmd.engine.remote.messages import Order, Table, flags_of
from polars_spmd.engine.remote.tables import ActorTable
from polars_spmd.engine.remote.worker_pool import Crew
from polars_spmd.streaming.dsl.portable import PortablePlans
from polars_spmd.streaming.exchange.movement import even_spans


@dataclass(frozen=True)
class Package:
    order: Order
    # Large in-memory frames, by the ID of their table. Each rank is sent only its share.
    frames: dict[str, pl.DataFrame] = field(default_factory=dict)
    tables: Sequence[ActorTable] = ()
    callbacks: dict[bytes, Any] = field(default_factory=dict)
    # Whether there is any result but what sinks return.
    returns_rows: bool = True

    def shares(self, rank: int, size: int) -> dict[str, bytes]:
        spans = {name: even_spans(rows.height, size)[rank] for name, rows in self.frames.items()}
        parts = {name: self.frames[name].slice(s.start, len(s)) for name, s in spans.items()}
        return {name: wire.frame_bytes(rows) for name, rows in parts.items()}


def pack(call: str, plans: PortablePlans, optimizations: pl.QueryOptFlags, crew: Crew) -> Package:
    frames, held, tables = {}, [], {}
    for key, table in plans.tables.items():
        rows = table.rows
        if isinstance(table, ActorTable) and table.owner is crew:
            held.append(table)
        elif table.owner is None and isinstance(rows, pl.DataFrame):
            frames[str(table.id)] = rows
        else:
            raise SPMDError(
                "this query reads a table that another engine has spread over its ranks; "
                "run it with the engine whose execute() made the table"
            )
        assert isinstance(rows, pl.DataFrame)
        tables[key] = Table(str(table.id), wire.frame_bytes(rows.clear()))
    order = Order(
        call,
        place_in_the_program(),
        state=ProcessState.current() if plans.encoded else None,
        import_path=[os.path.abspath(each) for each in sys.path],
        plans=plans.encoded,
        optimizations=flags_of(optimizations),
        relative_paths=plans.relative_paths,
        functions=_pickled(plans.functions),
        sources=[key for key in plans.functions if key in plans.sources],
        tables=tables,
        callbacks=plans.roles,
    )
    return Package(order, frames, held, plans.callbacks, not all(plans.sinks))


def _pickled(functions: dict[bytes, Any]) -> bytes:
    try:
        return bytes(import_ray().cloudpickle.dumps(functions)) if functions else b""
    except SPMDError:
        raise
    except Exception as error:
        raise SPMDError(
            f"a function or Python source in this query cannot be sent to the actors ({error}); "
            "create what cannot be pickled, such as a lock or a connection, inside the function"
        ) from error
