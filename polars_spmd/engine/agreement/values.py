"""Hashes Python values, also functions and sets, with the same result in every process."""

import copyreg
import hashlib
import pickle
import threading
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import polars as pl

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.streaming.dsl.value_hash import hash_values
from polars_spmd.streaming.udfs.packages import is_in_library, is_users_function

# Their state comes and goes, and says nothing about rows.
_LOCKS = (threading.Event, threading.Semaphore)


def hash_of(value: Any) -> str:
    """Raises for a value that holds a communicator, since that tells the ranks apart."""
    hashed = hashlib.blake2b(digest_size=16)
    _HashingPickler(SimpleNamespace(write=hashed.update), pickle.HIGHEST_PROTOCOL).dump(value)
    return hashed.hexdigest()


def hash_rows(frame: pl.DataFrame, *, in_order: bool) -> tuple[str, str]:
    hashes = hash_values(frame)
    return str(frame.schema), hashes.in_order if in_order else hashes.any_order


class _HashingPickler(pickle.Pickler):
    def __init__(self, file: Any, protocol: int) -> None:
        super().__init__(file, protocol)
        self.fast = True  # Or equal values would differ by which of their parts are one object.
        self._seen: dict[FunctionType | type, int] = {}

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, set | frozenset):
            return sorted(map(hash_of, value))
        if isinstance(value, pl.DataFrame | pl.Series):
            return hash_rows(pl.DataFrame(value), in_order=True)
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, _LOCKS):
            return "lock"
        if isinstance(value, FunctionType | type):
            if value in self._seen:
                return self._seen[value]
            self._seen[value] = len(self._seen)
            methods = filter(is_users_function, vars(value).values())
            parts = methods if isinstance(value, type) else _captured(value)
            return value.__module__, value.__qualname__, list(parts)
        if isinstance(value, Communicator) or type(value).__module__.startswith("mpi4py"):
            raise pickle.PicklingError("it has the same name on all ranks, but not the same value")
        return None

    def reducer_override(self, value: Any) -> Any:
        """What cannot be pickled, such as a lock or a connection, counts as equal."""
        if type(value) in copyreg.dispatch_table or isinstance(value, type | FunctionType):
            return NotImplemented
        try:
            return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except (TypeError, pickle.PicklingError):
            return str, (type(value).__qualname__,)


def _captured(function: FunctionType) -> list[Any]:
    """Its code, and the variables that it reads. A library's globals are left out."""
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    if not is_in_library(function):
        names = sorted(set(_names(function.__code__)))
        values += [function.__globals__[name] for name in names if name in function.__globals__]
        for module in [each for each in values if isinstance(each, ModuleType)]:
            values += [vars(module)[name] for name in names if name in vars(module)]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, values]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
