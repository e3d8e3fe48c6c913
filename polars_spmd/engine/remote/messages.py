"""The messages between the driver and a worker about one query.

The driver sends a `QuerySpec`. The worker answers with any number of `DriverRequest`s, each of
which gets a `DriverReply`, and then with its `WorkerOutcome`.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import polars as pl

from polars_spmd.collectives.protocol.failure import Failure
from polars_spmd.engine.remote.environment import DriverEnvironment
from polars_spmd.streaming.dsl.portable import Role
from polars_spmd.streaming.runtime.records import Profile

# Queries that the ranks are given at once. Each has a slot, whose number names its scope.
SLOTS = 32
# The driver does not ask about the progress of a query that is younger.
SLOW_SECONDS = 1.0


@dataclass(frozen=True)
class TableRef:
    """Names a table that the workers hold under its `id`, or whose rows come with the query."""

    id: str
    # A frame without rows, as on the wire.
    schema: bytes


@dataclass(frozen=True)
class QuerySpec:
    """The part of a query that is the same for all workers."""

    # The user's call, such as "collect" or "explain", and its file and line.
    call: str
    location: str
    # `None` for a call that has no plans.
    environment: DriverEnvironment | None
    import_path: list[str]
    plans: list[bytes] = field(default_factory=list)
    optimizations: dict[str, bool] = field(default_factory=dict)
    relative_paths: list[str] = field(default_factory=list)
    # What the keys in the plans stand for. The functions are pickled together.
    functions: bytes = b""
    # Those of the functions that are Python sources.
    sources: list[bytes] = field(default_factory=list)
    tables: dict[bytes, TableRef] = field(default_factory=dict)
    callbacks: dict[bytes, Role] = field(default_factory=dict)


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
class ForwardedWarning:
    """A warning. Its class is pickled apart, since the other side may lack it."""

    text: str
    pickled_category: bytes

    @classmethod
    def of(cls, category: type[Warning], text: str, dumps: Callable[[object], bytes]) -> Self:
        try:
            return cls(text, dumps(category))
        except Exception:
            return cls(text, b"")

    @property
    def category(self) -> type[Warning]:
        try:
            category: type[Warning] = pickle.loads(self.pickled_category)
        except Exception:
            return UserWarning
        return category


@dataclass(frozen=True)
class WorkerOutcome:
    """The value or failure with which a query has ended on one worker."""

    value: Any = None
    failure: Failure | None = None
    # An error whose class only cloudpickle can find, such as one from the driver's script.
    original: bytes | None = None
    # The failure may be only a result of the communicator's end.
    is_disconnected: bool = False
    # Rank 0's, of a query that may have shown its progress.
    profile: Profile | None = None
    warnings: list[ForwardedWarning] = field(default_factory=list)


def flags_of(optimizations: pl.QueryOptFlags) -> dict[str, bool]:
    """Polars cannot pickle them."""
    names = (name for name, each in vars(pl.QueryOptFlags).items() if isinstance(each, property))
    return {name: getattr(optimizations, name) for name in names}


def optimizations_from(flags: dict[str, bool]) -> pl.QueryOptFlags:
    optimizations = pl.QueryOptFlags()
    for name, value in flags.items():
        setattr(optimizations, name, value)
    return optimizations
