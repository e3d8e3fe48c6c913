"""Holds a communicator's state on one rank, and decides which ID a call gets."""

import asyncio
import sys
import threading
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from polars_spmd.collectives.progress.thread import ProgressThread
from polars_spmd.collectives.protocol.channel import Channel
from polars_spmd.collectives.protocol.failure import capture
from polars_spmd.collectives.protocol.ids import IdPath, OpID, path_of
from polars_spmd.collectives.protocol.scope_tree import Scope
from polars_spmd.common.errors import ScopeError


class Caller(NamedTuple):
    """Identifies a thread, task and greenlet: by objects, since their numbers are reused."""

    thread: threading.Thread
    task: "asyncio.Task[object] | None"
    greenlet: object


def current_caller() -> Caller:
    loop = asyncio._get_running_loop()
    task = asyncio.current_task(loop) if loop else None
    return Caller(threading.current_thread(), task, _current_greenlet())


def _current_greenlet() -> object:
    """`None` for a thread's main greenlet, so that importing gevent changes no owner."""
    getcurrent = getattr(sys.modules.get("greenlet"), "getcurrent", None)
    greenlet = getcurrent and getcurrent()
    return greenlet if greenlet is not None and greenlet.parent is not None else None


@dataclass(eq=False, slots=True)
class ScopeOwnership:
    """A scope and its owner. A copied context inherits both, so its task is not the owner."""

    scope: Scope
    owner: Caller
    outer: "ScopeOwnership | None" = None
    was_left_out_of_order: bool = False

    def is_callers(self) -> bool:
        return self.owner == current_caller()

    def kind_for_copy(self) -> type["ScopeOwnership"]:
        """For the root of an engine that the caller is making on this communicator."""
        return ScopeOwnership


_CURRENT: ContextVar[Mapping["Endpoint", ScopeOwnership]] = ContextVar(
    "polars_spmd_scopes", default=MappingProxyType({})
)


class Endpoint:
    """One rank's end of a communicator. Whoever creates it owns its root scope."""

    def __init__(self, progress: ProgressThread, channel: Channel | None = None) -> None:
        self.progress = progress
        self.channel = channel = channel or progress.first_channel
        self.tree = channel.tree
        self.name = channel.link.name
        self.rank = channel.link.rank
        self.size = channel.link.size
        self._root = ScopeOwnership(channel.tree.root, current_caller())
        self._closing = threading.Lock()
        # If someone keeps track: all that are made from this one, at any remove.
        self.derived: list[Endpoint] | None = None

    def own_root_as(self, kind: type[ScopeOwnership]) -> None:
        """Before any use. `kind` may let the root scope change hands."""
        self._root = kind(self.tree.root, current_caller())

    def owned_like(self, parent: "Endpoint", *, is_copy: bool = False) -> "Endpoint":
        self.own_root_as(parent._root.kind_for_copy() if is_copy else type(parent._root))
        return self

    def current(self) -> ScopeOwnership:
        return _CURRENT.get().get(self, self._root)

    def make_current(self, ownership: ScopeOwnership) -> None:
        current = {**_CURRENT.get(), self: ownership}
        if ownership is self._root:
            del current[self]
        _CURRENT.set(current)

    def owned_scope(self, action: str) -> Scope:
        ownership = self.current()
        # The root's being closed is the better report, and comes when an ID is taken.
        if not ownership.is_callers() and not (
            ownership is self._root and self.tree.root.is_closed
        ):
            raise not_the_owner(action)
        return ownership.scope

    def take(self, action: str, op_id: OpID | None = None) -> IdPath:
        """The key of a new operation: `op_id`, or the next one in the caller's own scope."""
        if op_id is None:
            return self.tree.take(self.owned_scope(action))
        if not isinstance(op_id, OpID):
            raise TypeError(f"op_id must come from reserve_op_id, not be {op_id!r}")
        if op_id.communicator != self.name:
            raise ScopeError(f"the ID {op_id} belongs to another communicator than {self.name}")
        key = path_of(op_id)
        if not self.tree.claim(key):
            raise ScopeError(
                f"the ID {op_id} is already used, or its scope is closed; "
                "reserve one ID for each collective, and use it while its scope is open"
            )
        return key

    def has_only_next_id(self) -> bool:
        """Whether the caller may take the next ID, and no reserved one is left to use instead."""
        ownership = self.current()
        is_open = ownership.is_callers() and not ownership.scope.is_closed
        return is_open and not self.tree.has_reserved(ownership.scope)

    def leave_scope(self, scope: Scope, error: BaseException | None) -> None:
        """Close `scope`. The other ranks' operations in it raise `error`, if that is a failure."""
        self.tree.close(scope)
        failure = None if isinstance(error, GeneratorExit | None) else capture(error, self.rank)
        self.progress.post(self.channel.leave_scope, scope, failure)

    def abandon(self, error: BaseException) -> None:
        self.begin_closing()
        self.tree.close(self.tree.root)
        self.progress.post(self.channel.abandon, capture(error, self.rank))

    def begin_closing(self) -> bool:
        """True for the first caller only."""
        return self._closing.acquire(blocking=False)


def not_the_owner(action: str, other_remedy: str = "") -> ScopeError:
    return ScopeError(
        f"{action} cannot take an ID here: this thread or task does not own the current scope, "
        "so ranks could number it differently. Name a scope around it, the same on every rank: "
        '`with polars_spmd.collective_id_scope(comm, name="..."):`'
        + (other_remedy and f". {other_remedy}")
    )
