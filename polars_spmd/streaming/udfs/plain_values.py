"""Hashes plain data alike in every process. Any other object is not looked into."""

import array
import dataclasses
import datetime as dt
import gc
import hashlib
import inspect
import numbers
import operator
import pickle
import re
from collections import ChainMap, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterator, KeysView, ValuesView
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any
from uuid import UUID

import numpy as np
import polars as pl
import pyarrow as pa

from polars_spmd.common.graph import inputs_first
from polars_spmd.streaming.dsl.fingerprint import describe, functions_of
from polars_spmd.streaming.dsl.references import is_polars_own
from polars_spmd.streaming.dsl.steps import Step, StepReader
from polars_spmd.streaming.dsl.value_hash import hash_exactly
from polars_spmd.streaming.udfs import libraries, variables
from polars_spmd.streaming.udfs.packages import is_in_library, is_users_function
from polars_spmd.streaming.udfs.rank_local import is_rank_local
from polars_spmd.streaming.udfs.state import constant_default
from polars_spmd.streaming.udfs.variables import UNKNOWN, is_record

MAX_DEPTH = 200

_ATOMS = frozenset({bool, bytes, float, int, str, type(None)})
_SHOWN_EXACTLY = (
    *(numbers.Number, str, bytes, bytearray, range, slice, PurePath, UUID, np.generic, np.dtype),
    *(dt.date, dt.time, dt.timedelta, pl.DataType, pa.DataType, pa.Scalar, pa.Schema),
)
_SEQUENCES = (list, tuple, deque, UserList, KeysView, ValuesView)
_MAPPINGS = (dict, ChainMap, MappingProxyType, UserDict)
_PLANS = (pl.LazyFrame, pl.Expr)
_PLAIN = (
    *(*_SHOWN_EXACTLY, *_SEQUENCES, *_MAPPINGS, set, frozenset, Enum, dt.tzinfo, np.ndarray),
    *(array.array, memoryview, pl.DataFrame, pl.Series, re.Pattern, type(None), *_PLANS),
)
_GETTERS = (operator.attrgetter, operator.itemgetter, operator.methodcaller)


def _parts(value: Any) -> list[Any] | None:
    """The values inside it, if it is a container, a record, or a wrapper around a function."""
    if isinstance(value, _MAPPINGS):
        items = list(value.items())
        if isinstance(value, defaultdict) and (default := constant_default(value)) is not UNKNOWN:
            # A lookup adds such entries on one rank alone.
            shown = type(default), repr(default)
            items = [(k, v) for k, v in items if type(v) is not shown[0] or repr(v) != shown[1]]
            items.append((None, default))
        return [*map(operator.itemgetter(0), items), *map(operator.itemgetter(1), items)]
    if isinstance(value, (*_SEQUENCES, set, frozenset)):
        return list(value)
    if isinstance(value, np.ndarray):
        return [value.shape, *value.flat] if value.dtype.hasobject else None
    if (parts := libraries.parts_of(value)) is not None:
        return parts
    if isinstance(value, variables.NAMESPACES):
        return [vars(value)]
    if is_record(value):
        return [getattr(value, each.name, None) for each in dataclasses.fields(value)]
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, _GETTERS):
        return list(value.__reduce__()[1])
    return _parts_of_callable(value) if callable(value) else None


def _parts_of_callable(value: Any) -> list[Any] | None:
    if is_rank_local(value) or is_users_function(value) or isinstance(value, type):
        return None
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords] if not _is_followed(value) else None
    if isinstance(value, FunctionType):
        # Another library's closure may hold its caches.
        kept = [each.value for each in variables.captured_variables(value)]
        if hasattr(value, "dispatch"):  # Of `functools.singledispatch`.
            kept += vars(value).get("registry", {}).values()
        return [v for v in kept if is_polars_own(value) or callable(v) or type(v) in _ATOMS]
    if isinstance(value, np.ufunc):  # `np.frompyfunc` shows its function in no other way.
        return [each for each in gc.get_referents(value) if isinstance(each, FunctionType)]
    # The dataflow finds what a method does with its object.
    if inspect.ismethod(value) or not is_in_library(type(value)):
        return None
    held = getattr(value, "__dict__", {})
    # The names are those of `functools.cache` and `np.vectorize`.
    return [v for k, v in held.items() if is_polars_own(value) or k in ("__wrapped__", "pyfunc")]


def _is_followed(value: Any) -> bool:
    """Whether it is the user's own code, so that the dataflow finds what it uses."""
    while isinstance(value, partial):
        value = value.func
    if not inspect.isroutine(value) and not isinstance(value, type):
        value = inspect.getattr_static(type(value), "__call__", None)
    value = value.__func__ if inspect.ismethod(value) else value
    return isinstance(value, FunctionType | type) and not is_in_library(value)


def callables_in(value: Any) -> Iterator[Any]:
    """The value, if it can be called, and all such values inside it."""
    seen, pending = {}, [value]
    while pending:
        value = pending.pop()
        if id(value) in seen or is_rank_local(value):
            continue
        seen[id(value)] = value
        if callable(value):
            yield value
        parts = functions_in_plan(value) or _parts(value) or []
        if not _ATOMS.issuperset(map(type, parts)):
            pending += [each for each in parts if type(each) not in _ATOMS]


def functions_in_plan(value: Any) -> list[Any]:
    """The UDFs of a LazyFrame or an expression."""
    steps = _steps(value) if isinstance(value, _PLANS) else ()
    return [each for step in steps for each in functions_of(step)]


def _steps(plan: pl.LazyFrame | pl.Expr) -> list[Step]:
    frame = plan if isinstance(plan, pl.LazyFrame) else pl.LazyFrame().select(plan)
    return inputs_first([StepReader().read(frame)])


class Hasher:
    """Hashes plain values. Raises `RecursionError` for nesting deeper than `MAX_DEPTH`."""

    def __init__(self) -> None:
        # With the value, so that its `id` stays its own.
        self._known: dict[int, tuple[Any, bytes]] = {}
        self._depth = 0
        self.zones: set[str] = set()

    def hash(self, value: Any) -> bytes:
        """The order of a set's or a dictionary's members does not count."""
        if type(value) in _ATOMS:
            return _digest(pickle.dumps(value))
        if id(value) not in self._known:
            if self._depth > MAX_DEPTH:
                raise RecursionError
            self._known[id(value)] = value, b"itself"
            self._depth += 1
            parts = self._parts(value)
            contents = self._leaf(value) if parts is None else self._container(value, parts)
            self._depth -= 1
            self._known[id(value)] = value, _digest(_name(value).encode(), contents)
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> list[Any] | None:
        return _parts(value)

    def _container(self, value: Any, parts: list[Any]) -> bytes:
        if isinstance(value, set | frozenset):
            parts.sort(key=self._sort_key(parts))
        elif isinstance(value, _MAPPINGS):
            keys, values = parts[: len(parts) // 2], parts[len(parts) // 2 :]
            by = keys if (key := self._sort_key(keys)) is None else list(map(key, keys))
            order = sorted(range(len(keys)), key=by.__getitem__)
            parts = [*map(keys.__getitem__, order), *map(values.__getitem__, order)]
        return self._hash_list(parts)

    def _sort_key(self, values: list[Any]) -> Callable[[Any], Any] | None:
        return None if set(map(type, values)) in ({str}, {int}) else self.hash

    def _hash_list(self, values: list[Any]) -> bytes:
        if not _ATOMS.issuperset(map(type, values)):
            return _digest(*map(self.hash, values))
        hashed = hashlib.sha256()
        pickler = pickle.Pickler(SimpleNamespace(write=hashed.update))
        pickler.fast = True  # Or equal lists would differ by which of their items are one object.
        pickler.dump(values)
        return hashed.digest()

    def _leaf(self, value: Any) -> bytes:
        zone = value if isinstance(value, dt.tzinfo) else None
        zone = value.tzinfo if isinstance(value, dt.datetime | dt.time) else zone
        if key := getattr(zone, "key", None):
            self.zones.add(key)
        if isinstance(value, Enum):
            return self.hash([value.name, value.value])
        if isinstance(value, _SHOWN_EXACTLY):
            return repr(value).encode(errors="surrogatepass")
        if isinstance(value, dt.tzinfo):
            return f"{key or value.tzname(None)} {value.utcoffset(None)}".encode()
        if isinstance(value, np.ndarray | array.array | memoryview):
            return _hash_array(np.asarray(value))
        if isinstance(value, pl.DataFrame | pl.Series):
            return self._hash_frame(pl.DataFrame(value))
        if isinstance(value, _PLANS):
            steps = _steps(value)
            frames = [step.frame for step in steps if step.frame is not None]
            return self.hash([describe(steps[-1:]), frames])
        if is_users_function(value):
            return self.hash(value.__code__)
        return b""

    def _hash_frame(self, frame: pl.DataFrame) -> bytes:
        objects = [series.to_list() for series in frame if series.dtype == pl.Object]
        others = frame[[name for name, dtype in frame.schema.items() if dtype != pl.Object]]
        return self.hash([str(frame.schema), hash_exactly(others).in_order, objects])


def _hash_array(values: np.ndarray[Any, Any]) -> bytes:
    if values.dtype.kind == "T" or values.dtype.names:  # Pointers, and padding.
        return repr(values.tolist()).encode()
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
    return _digest(f"{values.dtype} {values.shape}".encode(), data)


def _name(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, type) and issubclass(value, BaseException):
        return "an error"  # Whichever is raised, all ranks get it.
    if inspect.isroutine(value) or isinstance(value, type | np.ufunc):
        return f"{getattr(value, '__module__', '')} {getattr(value, '__name__', '')}"
    # An object that is not looked into may be a file on one rank and `None` on another.
    return type(value).__name__ if is_plain(value) else ""


def is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN) or is_record(value) or libraries.parts_of(value) is not None


def _digest(*parts: Any) -> bytes:
    hashed = hashlib.sha256()
    for each in parts:
        hashed.update(each)
    return hashed.digest()
