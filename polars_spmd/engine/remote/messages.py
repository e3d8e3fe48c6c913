"""The messages between the driver and a worker about one query.

The driver sends a `QuerySpec`. The worker answers with any number of `DriverRequest`s, each of
which gets a `DriverReply`, and then with its `WorkerOutcome`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import polars as pl

from polars_spmd.collectives.protocol.failure import Failure
from polars_spmd.collectives.serialization import wire
from polars_spmd.collectives.serialization.frame_encoding import read_frame
from polars_spmd.engine.base.query_options import NO_OPTIONS, QueryOptions
from polars_spmd.engine.remote.environment import DriverEnvironment
from polars_spmd.engine.remote.mirrors import UserModules
from polars_spmd.streaming.dsl.portable import Role
from polars_spmd.streaming.operators.cached import TableProperties
from polars_spmd.streaming.runtime.records import Profile

# A query waits while so many of its own or a higher priority run, or the most of any. Each that the
# ranks are given has a slot, whose number names its scope.
SLOTS = 32
MOST_SLOTS = 128
# The driver does not ask about the progress of a query that is younger.
SLOW_SECONDS = 1.0


@dataclass(frozen=True, eq=False)
class FrameInTransit:
    """Arrives as the frame itself. A backend may send it more directly than by pickling it."""

    rows: pl.DataFrame

    def __reduce__(self) -> tuple[Any, ...]:
        return read_frame, (wire.frame_bytes(self.rows),)


class TableRef(NamedTuple):
    """Names a frame of the driver's, or with `properties` a result of `execute`."""

    id: str
    # An encoded frame without rows.
    schema: bytes
    properties: TableProperties | None = None


@dataclass(frozen=True)
class QuerySpec:
    """The part of a query that is the same for all workers."""

    # The user's call, such as "collect" or "explain", and its file and line.
    call: str
    location: str
    # It rises in the order in which the driver has packed its queries.
    number: int
    # `None` for a call that has no plans.
    environment: DriverEnvironment | None
    import_path: list[str]
    # From `Backend.process_state`.
    process_state: Callable[[], None] | None
    plans: list[bytes]
    # The arguments of a `pl.QueryOptFlags`, which Polars cannot pickle.
    optimizations: dict[str, bool]
    relative_paths: list[str]
    # What the keys in the plans stand for. The functions are pickled together.
    functions: bytes
    # For `run`: the function and its arguments, whose LazyFrames are the plans.
    task: bytes
    modules: UserModules
    # The IDs of the driver's `once_per_rank` functions.
    factories: frozenset[str]
    # Those of the functions that are UDFs, and those that are Python sources.
    udfs: list[bytes]
    sources: list[bytes]
    tables: dict[bytes, TableRef]
    callbacks: dict[bytes, Role]
    # For `execute`: whether the result may have to be computed again, and compared.
    needs_checksum: bool = False
    # Set for each attempt: the ID that profiles show, and the options that workers heed.
    query: str = ""
    options: QueryOptions = NO_OPTIONS


@dataclass(frozen=True)
class AttemptID:
    """Identifies one attempt at a query: its communicator, its slot and a rising number."""

    connection: str
    slot: int
    number: int


@dataclass(frozen=True)
class DriverRequest:
    """A worker's request to run a callback or note an event. It waits for the reply."""

    # The key of a callback, or the name of an event.
    subject: bytes | str
    argument: bytes


@dataclass(frozen=True)
class DriverReply:
    """The driver's answer to a `DriverRequest`. A failure stops the query."""

    value: Any = None
    has_failed: bool = False


@dataclass(frozen=True)
class WorkerOutcome:
    """The value or failure with which a query has ended on one worker."""

    value: Any = None
    failure: Failure | None = None
    # An error whose class only cloudpickle can find, such as one from the driver's script.
    original: bytes = b""
    # The failure may be only a result of the communicator's end.
    is_disconnected: bool = False
    # Rank 0's, of a query that may have shown its progress.
    profile: Profile | None = None
    # Each one's text and class. The class is pickled apart, since the driver may lack it.
    warnings: Sequence[tuple[str, bytes]] = ()
