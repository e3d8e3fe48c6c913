"""Tells from an object's type which calls change it."""

import array
import dis
import inspect
import io
import queue
import random
import sys
from collections import defaultdict
from collections.abc import Iterator, MutableMapping, MutableSequence, MutableSet
from enum import Enum
from numbers import Number
from types import FunctionType
from typing import Any

import numpy as np

from polars_spmd.streaming.udfs.variables import UNKNOWN

_CONTAINERS = (
    *(MutableSequence, MutableMapping, MutableSet),
    *(array.array, np.ndarray, queue.Queue, queue.SimpleQueue),
)

# Methods of containers that return nothing.
WRITES = {
    *("add", "append", "appendleft", "clear", "difference_update", "discard", "extend", "fill"),
    *("extendleft", "insert", "intersection_update", "move_to_end", "put", "put_nowait", "remove"),
    *("reverse", "rotate", "sort", "subtract", "update", "__delitem__", "__setitem__"),
    *("write", "writelines"),
}
_ONLY_LOADS = ("BUILD_", "COPY_FREE_VARS", "LOAD_", "RESUME", "RETURN_")
_LOG_LEVELS = ("critical", "debug", "error", "exception", "info", "log", "warning")
CHANGES = {*WRITES, "pop", "popitem", "popleft", "setdefault"}
# Functions of the standard library that change their first argument.
_CHANGING = (
    *("heappop", "heappush", "heappushpop", "heapreplace", "insort_left", "insort_right"),
    "setattr",
)


def is_logging(function: Any) -> bool:
    """Whether it only prints or logs its arguments, and returns `None`."""
    is_of_logging = inspect.isroutine(function) and getattr(function, "__module__", "") == "logging"
    return function is print or (is_of_logging and function.__name__ in _LOG_LEVELS)


def is_immutable(value: Any) -> bool:
    is_marker = value is None or type(value).__module__ == "dataclasses"
    return is_marker or isinstance(value, str | bytes | Number | Enum | tuple | frozenset)


def is_container(value: Any) -> bool:
    return isinstance(value, _CONTAINERS)


def method_changes(value: Any, method: str) -> bool:
    if isinstance(value, io.IOBase):
        is_buffer = isinstance(value, io.BytesIO | io.StringIO)
        return method.startswith("read") or (is_buffer and method.startswith("write"))
    if hasattr(type(value), "hexdigest"):
        return method == "update"
    if isinstance(value, queue.Queue | queue.SimpleQueue) and method.startswith("get"):
        return True
    if method == "__getitem__":
        return lookup_changes(value)
    return (value is UNKNOWN or is_container(value)) and method in CHANGES


def changes_first_argument(function: Any, argument: Any) -> bool:
    if function is next:
        return isinstance(argument, Iterator)
    is_standard = getattr(function, "__module__", None) in ("builtins", "_heapq", "_bisect")
    return is_standard and function.__name__ in _CHANGING


def any_use_changes(value: Any) -> bool:
    """Whether it is an iterator or a random number generator."""
    if isinstance(value, random.SystemRandom | io.IOBase):
        return False
    # NumPy loads its `random` on first use.
    of_numpy = (np.random.Generator, np.random.RandomState) if "numpy.random" in sys.modules else ()
    return isinstance(value, (random.Random, *of_numpy)) or hasattr(type(value), "__next__")


def lookup_changes(value: Any) -> bool:
    """Whether looking up a new key adds an entry that depends on the keys before it."""
    is_filled = isinstance(value, defaultdict) and value.default_factory is not None
    return is_filled and constant_default(value) is UNKNOWN


def constant_default(value: defaultdict[Any, Any]) -> Any:
    factory = value.default_factory
    if isinstance(factory, FunctionType):
        is_constant = all(
            each.opname.startswith(_ONLY_LOADS) for each in dis.get_instructions(factory)
        )
    else:
        is_constant = factory in (bool, dict, float, int, list, set, str, tuple)
    return factory() if factory and is_constant else UNKNOWN
