"""Keeps the Python objects in a plan out of its serialised form.

Polars pickles every UDF and Python source when it serialises a plan. A copy would lose the
UDF's side effects, duplicate whatever it holds, and fail on a lock or a connection. The plan
never leaves this process, so each object is written as a short key instead.
"""

import itertools
import pickle
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cloudpickle
import polars as pl

# ASCII has the same MessagePack encoding as bytes and as a list of integers, the two ways in
# which Polars stores a pickle, so this pattern finds a key in either.
KEY_PATTERN = re.compile(rb"polars-spmd-object-[0-9a-f]{16}")


@dataclass(eq=False)
class _Reference:
    key: str
    target: Any


_live: weakref.WeakValueDictionary[str, _Reference] = weakref.WeakValueDictionary()
_serials = itertools.count()


def _look_up(key: str) -> Any:
    return _live[key].target


class _PickledAsKey:
    def __init__(self, key: str) -> None:
        self._key = key

    def __reduce__(self) -> tuple[Callable[[str], Any], tuple[str]]:
        return _look_up, (self._key,)


class _Interception:
    """Replaces a module's `dumps`, which Polars looks up on each use, for chosen threads."""

    def __init__(self, module: Any, applies_to: Callable[[Any], bool]) -> None:
        self._module = module
        self._applies_to = applies_to
        self._lock = threading.Lock()
        self._by_thread: dict[int, Callable[[Any], bytes]] = {}
        self._original = module.dumps

    def _dumps(self, obj: Any, *args: Any, **kwargs: Any) -> Any:
        dumps = self._by_thread.get(threading.get_ident())
        if dumps is not None and self._applies_to(obj):
            return dumps(obj)
        return self._original(obj, *args, **kwargs)

    @contextmanager
    def on_this_thread(self, dumps: Callable[[Any], bytes]) -> Iterator[None]:
        with self._lock:
            if not self._by_thread:
                self._original, self._module.dumps = self._module.dumps, self._dumps
            self._by_thread[threading.get_ident()] = dumps
        try:
            yield
        finally:
            with self._lock:
                del self._by_thread[threading.get_ident()]
                if not self._by_thread:
                    self._module.dumps = self._original


_cloudpickle = _Interception(cloudpickle, lambda _: True)
# Polars tries this one first, and it succeeds for a function that is defined in a module.
_pickle = _Interception(
    pickle, lambda target: callable(target) and not all(map(is_polars_own, wrapped(target)))
)


class References:
    """The objects that one query's plans refer to. Their keys work while this is alive."""

    def __init__(self) -> None:
        self._by_identity: dict[int, _Reference] = {}

    def serialize(self, frame: pl.LazyFrame) -> bytes:
        with self.instead_of_pickles():
            return frame.serialize()

    @contextmanager
    def instead_of_pickles(self) -> Iterator[None]:
        with _cloudpickle.on_this_thread(self._dumps), _pickle.on_this_thread(self._dumps):
            yield

    def key_of(self, target: Any) -> str:
        reference = self._by_identity.get(id(target))
        if reference is None:
            reference = _Reference(f"polars-spmd-object-{next(_serials):016x}", target)
            self._by_identity[id(target)] = _live[reference.key] = reference
        return reference.key

    def _dumps(self, target: Any) -> bytes:
        return pickle.dumps(_PickledAsKey(self.key_of(target)))


def referenced(encoded: bytes) -> dict[bytes, Any]:
    """The objects that a piece of a serialised plan refers to, by key."""
    return {key: _look_up(key.decode()) for key in KEY_PATTERN.findall(encoded)}


def wrapped(target: Any) -> Iterator[Any]:
    """`target`, and the user's callables inside the layers that Polars wraps them in."""
    seen = set()
    pending = [target]
    while pending:
        layer = pending.pop()
        if id(layer) in seen:
            continue
        seen.add(id(layer))
        yield layer
        if is_polars_own(layer):
            pending.extend(inner for inner in _contents(layer) if callable(inner))


def is_polars_own(target: Any) -> bool:
    return str(getattr(target, "__module__", "")).partition(".")[0] == "polars"


def _contents(wrapper: Any) -> Iterator[Any]:
    yield from getattr(wrapper, "__dict__", {}).values()
    for cell in getattr(wrapper, "__closure__", None) or ():
        try:
            yield cell.cell_contents
        except ValueError:  # A variable that was never assigned.
            continue
