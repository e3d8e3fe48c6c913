"""Hands out IDs, and knows which ones this rank can still use."""

import threading
from dataclasses import dataclass, field

from polars_spmd.collectives.protocol.ids import IN_ORDER, IdPart, IdPath, show
from polars_spmd.common.errors import ScopeError


class _IndexSet:
    """A set of numbers at about one bit each: reserved IDs may stay unused for good."""

    _BLOCK = 1024

    def __init__(self) -> None:
        self._blocks: dict[int, int] = {}

    def __contains__(self, index: int) -> bool:
        block, bit = divmod(index, self._BLOCK)
        return bool(self._blocks.get(block, 0) >> bit & 1)

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def toggle(self, index: int) -> None:
        block, bit = divmod(index, self._BLOCK)
        if bits := self._blocks.pop(block, 0) ^ (1 << bit):
            self._blocks[block] = bits


@dataclass(eq=False, slots=True)
class Scope:
    """A namespace of operation IDs on one rank. Scopes nest, and each counts for itself."""

    path: IdPath
    parent: "Scope | None"
    # The next number for each label. Everything below it that is not live has ended.
    counters: dict[str, int] = field(default_factory=dict)
    # Child scopes, and operations (as `None`), that have an ID and have not ended.
    live: "dict[IdPart, Scope | None]" = field(default_factory=dict)
    reserved: _IndexSet = field(default_factory=_IndexSet)
    # A scope is closed the moment its user leaves. It is retired when the protocol has caught up
    # with all that the user did in it; only then may other ranks be told that nothing more comes.
    is_closed: bool = False
    is_retired: bool = False


class ScopeTree:
    """The live scopes and operations of one rank on one communicator.

    It takes no message to get an ID, and any thread may do so. Whether a thread is entitled to
    is not checked here.
    """

    def __init__(self) -> None:
        self.root = Scope((), None)
        # Reentrant, because the garbage collector can close a generator that is inside a scope.
        self._lock = threading.RLock()

    def take(self, scope: Scope, label: str = IN_ORDER) -> IdPath:
        """The ID of a new operation, which is live until it is released."""
        with self._lock:
            step = self._next_step(scope, label)
            scope.live[step] = None
        return (*scope.path, step)

    def reserve(self, scope: Scope) -> int:
        with self._lock:
            _, index = self._next_step(scope, IN_ORDER)
            scope.reserved.toggle(index)
        return index

    def has_reserved(self, scope: Scope) -> bool:
        """Whether `scope`, or one around it, has a reserved ID that is still unused."""
        return bool(scope.reserved) or (
            scope.parent is not None and self.has_reserved(scope.parent)
        )

    def claim(self, path: IdPath) -> bool:
        """Make a reserved ID live. False if it is used, or its scope closed."""
        with self._lock:
            scope, rest = self._descend(path)
            if len(rest) != 1 or scope.is_closed or rest[0][1] not in scope.reserved:
                return False
            scope.reserved.toggle(rest[0][1])
            scope.live[rest[0]] = None
            return True

    def release(self, path: IdPath) -> None:
        with self._lock:
            scope, _ = self._descend(path[:-1])
            scope.live.pop(path[-1], None)
            self._prune(scope)

    def open(self, parent: Scope, label: str = IN_ORDER) -> Scope:
        with self._lock:
            previous = parent.live.get((label, parent.counters.get(label, 0) - 1))
            if label != IN_ORDER and previous is not None and not previous.is_closed:
                raise ScopeError(
                    f"a scope named {label} is already open; "
                    "give scopes that run at the same time different names"
                )
            step = self._next_step(parent, label)
            scope = parent.live[step] = Scope((*parent.path, step), parent)
        return scope

    def close(self, scope: Scope) -> None:
        with self._lock:
            scope.is_closed = True

    def retire(self, scope: Scope) -> None:
        with self._lock:
            scope.is_closed = scope.is_retired = True
            self._prune(scope)

    def why_never(self, path: IdPath) -> str | None:
        """Why this rank will not enter the operation at `path`; `None` if it still can."""
        with self._lock:
            scope, rest = self._descend(path)
            if not rest:
                return "opened a scope in its place"
            step = label, number = rest[0]
            if step in scope.live:
                if len(rest) == 1:
                    return None
                return f"ran an operation in place of the scope {show((*scope.path, step))}"
            if scope.is_retired:
                if scope is self.root:
                    return "is closing the communicator"
                return f"has left the scope {show(scope.path)}"
            if number >= scope.counters.get(label, 0):
                return None
            if len(rest) == 1 and label == IN_ORDER and number in scope.reserved:
                return None
            return f"has already left {show((*scope.path, step))}"

    def is_past(self, scope_path: IdPath) -> bool:
        """Whether nothing more can happen on this rank in the scope at `scope_path`."""
        with self._lock:
            _, rest = self._descend(scope_path)
            return bool(rest) and self.why_never(scope_path) is not None

    def _next_step(self, scope: Scope, label: str) -> IdPart:
        if scope.is_closed:
            if scope is self.root:
                raise ScopeError("the communicator is closed")
            raise ScopeError(
                f"the scope {show(scope.path)} is closed; "
                "finish the work that runs in a scope before leaving it"
            )
        number = scope.counters.get(label, 0)
        scope.counters[label] = number + 1
        return label, number

    def _descend(self, path: IdPath) -> tuple[Scope, IdPath]:
        """The deepest live scope on `path`, and the steps that lie below it."""
        scope = self.root
        for depth, step in enumerate(path):
            child = scope.live.get(step)
            if child is None:
                return scope, path[depth:]
            scope = child
        return scope, ()

    def _prune(self, scope: Scope) -> None:
        while scope.parent is not None and scope.is_retired and not scope.live:
            scope.parent.live.pop(scope.path[-1], None)
            scope = scope.parent
