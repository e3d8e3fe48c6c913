"""Hashes all that a UDF can reach, so that its results are reused only while that is the same.

Ranks compare less: they start from one script, and may each hold a model of their own.
"""

import copyreg
import dis
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from polars_spmd.common.text import escaped
from polars_spmd.streaming.udfs.item_loader import ItemLoader
from polars_spmd.streaming.udfs.once_per_rank import factory_of
from polars_spmd.streaming.udfs.packages import is_in_library
from polars_spmd.streaming.udfs.plain_values import Hasher, functions_in_plan, is_plain
from polars_spmd.streaming.udfs.rank_local import is_rank_local
from polars_spmd.streaming.udfs.state import is_immutable
from polars_spmd.streaming.udfs.summary import UdfSummary
from polars_spmd.streaming.udfs.variables import captured_variables, getter_of, global_variable

# Their objects belong to one process, and say nothing about rows.
_OF_THE_PROCESS = {
    *("_io", "_queue", "_thread", "asyncio", "concurrent", "io", "logging", "mmap", "mpi4py"),
    *("multiprocessing", "os", "polars_spmd", "queue", "tempfile", "threading", "tqdm"),
}
# The generators behind `random.random` and its kin start from another state in every process.
_DRAWING = ("random", "numpy.random")


class UnknownIdentity(Exception):
    """Two runs cannot tell whether they have the same function. The text says why."""


def identity_of(udf: UdfSummary) -> bytes:
    try:
        if udf.is_too_large:
            raise UnknownIdentity("reaches too much code and data to be compared")
        if udf.state is not None:
            raise UnknownIdentity(f"changes the variable `{udf.state}` and reads it again")
        hasher = _ReachableHasher(udf.changed_values)
        seed = hash("seed") if udf.hash_seed_use else None
        return hasher.hash([udf.hashes(()), seed, udf.target, *hasher.factories(udf.target)])
    except UnknownIdentity as reason:
        raise UnknownIdentity(f"the function {udf.name} {reason}") from None
    except RecursionError:
        raise UnknownIdentity(f"the function {udf.name} holds deeply nested values") from None


class _ReachableHasher(Hasher):
    """Also looks into objects, classes and modules of the user's, and whatever can be pickled."""

    def __init__(self, logs: Iterable[Any]) -> None:
        """`logs` are the values that the function only adds to."""
        super().__init__()
        self._logs = {id(each) for each in logs if not is_immutable(each)}
        self._factories: list[Any] = []

    def factories(self, target: Any) -> list[Any]:
        """What ranks would compare of its `once_per_rank` functions, such as their environment."""
        self.hash(target)
        return [UdfSummary(each, is_source=False).hashes(()) for each in self._factories.copy()]

    def hash(self, value: Any) -> bytes:
        if id(value) in self._logs:
            return b"a log"
        more = functions_in_plan(value)
        if is_plain(value) and not is_in_library(type(value)):  # Such as a dataclass with methods.
            more += [type(value), getattr(value, "__dict__", None)]
        return b"".join(map(super().hash, [value, *more]))

    def _parts(self, value: Any) -> list[Any] | None:
        if is_rank_local(value):
            raise UnknownIdentity("is marked rank_local")
        if factory := factory_of(value):
            self._factories.append(factory)
            return [factory]
        if isinstance(value, ItemLoader):
            return [value.__wrapped__, value.items]
        if isinstance(value, CodeType):
            names = value.co_names, value.co_varnames, value.co_argcount, value.co_kwonlyargcount
            return [value.co_code, value.co_consts, value.co_exceptiontable, *names]
        if isinstance(value, FunctionType):
            return _of_function(value)
        if isinstance(value, type):
            return _of_class(value)
        if isinstance(value, ModuleType):
            return [_version_of(value.__name__)]
        if is_plain(value) or isinstance(value, np.ufunc):
            return super()._parts(value)
        return _of_object(value)


def _version_of(module: object) -> str | None:
    package = sys.modules.get(str(module).partition(".")[0])
    version = getattr(package, "__dict__", {}).get("__version__")
    return version if isinstance(version, str) else None


def _of_function(function: FunctionType) -> list[Any]:
    values = [each.value for each in captured_variables(function)]
    common = [_version_of(function.__module__), vars(function).get("registry"), values]
    if is_in_library(function):
        return [function.__qualname__, vars(function).get("__wrapped__"), *common]
    codes = list(_nested(function.__code__))
    instructions = (each for code in codes for each in dis.get_instructions(code))
    loaded = {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    values += [global_variable(function, name).value for name in sorted(loaded)]
    names = sorted({name for code in codes for name in code.co_names})
    imported = [*filter(None, map(sys.modules.get, names))]
    return [function.__code__, *common, _module_attributes([*values, *imported], names)]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _module_attributes(values: list[Any], names: list[str]) -> list[Any]:
    """Those with these names, of the user's modules among the values and of modules in those."""
    found, seen = [], set()
    while values:
        module = values.pop()
        if isinstance(module, ModuleType) and module not in seen and not is_in_library(module):
            seen.add(module)
            attributes = [vars(module)[name] for name in names if name in vars(module)]
            found += attributes
            values += attributes
    return found


def _of_class(kind: type) -> list[Any]:
    if is_in_library(kind):
        return [_version_of(kind.__module__)]
    members = {
        name: member
        for name, member in vars(kind).items()
        if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
    }
    return [_version_of(kind.__module__), kind.__bases__, members]


def _of_object(value: Any) -> list[Any]:
    kind = type(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if getter := getter_of(value):
        return [getter]
    if inspect.ismethod(value) or inspect.isbuiltin(value):
        owner = value.__self__
        is_drawing = type(owner).__module__.startswith(_DRAWING)
        return [getattr(value, "__func__", None), None if is_drawing else owner]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if is_in_library(kind):
        if kind.__module__.partition(".")[0] in _OF_THE_PROCESS or kind is object:
            return [kind]
        if "__wrapped__" in getattr(value, "__dict__", ()):  # As of `functools.cache`.
            return [kind, value.__wrapped__]
        if inspect.isdatadescriptor(value) or inspect.ismethoddescriptor(value):
            return [kind, getattr(value, "__dict__", None)]
    return [kind, *_reduced(value)]


def _reduced(value: Any) -> list[Any]:
    """What `pickle` would store."""
    reduce = copyreg.dispatch_table.get(type(value), lambda each: each.__reduce_ex__(4))
    try:
        reduced = reduce(value)
        if isinstance(reduced, str):
            return [reduced]
        return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]
    except Exception:
        raise UnknownIdentity(
            f"uses a {escaped(type(value).__qualname__)}, which cannot be compared; make it "
            "under polars_spmd.once_per_rank"
        ) from None
