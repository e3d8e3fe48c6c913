"""Keeps the Python objects in a plan out of its serialised form.

Polars pickles every UDF and Python source when it serialises a plan. A copy would lose the
UDF's side effects, duplicate whatever it holds, and fail on a lock or a connection. The plan
never leaves this process, so each object is written as a short key instead.
"""

import itertools
import pickle
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import polars as pl

from polars_spmd.common.polars_compat import patch_cloudpickle, patch_pickle
from polars_spmd.common.polars_tables import format_of

# ASCII has the same MessagePack encoding as bytes and as a list of integers, the two ways in
# which Polars stores a pickle, so this pattern finds a key in either.
KEY_PATTERN = re.compile(rb"polars-spmd-object-[0-9a-f]{16}")


@dataclass(eq=False)
class _Reference:
    key: str
    target: Any

    def __reduce__(self) -> tuple[Callable[[str], Any], tuple[str]]:
        return _look_up, (self.key,)


_live: weakref.WeakValueDictionary[str, _Reference] = weakref.WeakValueDictionary()
_serials = itertools.count()


def _look_up(key: str) -> Any:
    return _live[key].target


def _holds_users_callable(target: Any) -> bool:
    return callable(target) and not all(map(is_polars_own, wrapped(target)))


def _must_not_be_copied(target: Any) -> bool:
    """A copy of a table's handle would forget the version that it has loaded."""
    return _holds_users_callable(target) or format_of(target) is not None


class References:
    """The objects that one query's plans refer to. Their keys work while this is alive."""

    def __init__(self) -> None:
        self._by_identity: dict[int, _Reference] = {}

    def serialize(self, frame: pl.LazyFrame) -> bytes:
        with self.instead_of_pickles():
            return frame.serialize()

    @contextmanager
    def instead_of_pickles(self) -> Iterator[None]:
        # `pickle` would succeed for a function that is defined in a module.
        with patch_cloudpickle(self._dumps), patch_pickle(self._dumps, _must_not_be_copied):
            yield

    def key_of(self, target: Any) -> str:
        reference = self._by_identity.get(id(target))
        if reference is None:
            reference = _Reference(f"polars-spmd-object-{next(_serials):016x}", target)
            self._by_identity[id(target)] = _live[reference.key] = reference
        return reference.key

    def _dumps(self, target: Any) -> bytes:
        return pickle.dumps(_live[self.key_of(target)])


def referenced(encoded: bytes) -> dict[bytes, Any]:
    """The objects that a piece of a serialised plan refers to, by key."""
    return {key: _look_up(key.decode()) for key in KEY_PATTERN.findall(encoded)}


def in_each_place(encoded: bytes) -> list[Any]:
    """Those objects in order, each as often as it is referred to."""
    return [_look_up(key.decode()) for key in KEY_PATTERN.findall(encoded)]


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


def is_by_row(target: Any) -> bool:
    """Whether the user's function in it gets one value after another."""
    layers = filter(is_polars_own, wrapped(target))
    names = " ".join(getattr(each, "__qualname__", "") for each in layers)
    return "map_elements" in names and "threading" not in names


def is_polars_own(target: Any) -> bool:
    return str(getattr(target, "__module__", "")).partition(".")[0] == "polars"


def _contents(wrapper: Any) -> Iterator[Any]:
    yield from getattr(wrapper, "__dict__", {}).values()
    for cell in getattr(wrapper, "__closure__", None) or ():
        with suppress(ValueError):  # A variable that was never assigned.
            yield cell.cell_contents
