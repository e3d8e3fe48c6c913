"""Hashes all that a UDF can reach, so that its results are reused only while that is the same.

Ranks compare less: they start from one script, and may each hold a model of their own.
"""

import copyreg
import dis
import functools
import inspect
import sys
from collections.abc import Collection, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from polars_spmd.common.text import escaped
from polars_spmd.streaming.udfs.item_loader import ItemLoader
from polars_spmd.streaming.udfs.once_per_rank import factory_of
from polars_spmd.streaming.udfs.packages import is_in_library
from polars_spmd.streaming.udfs.plain_values import Hasher, functions_in_plan, is_plain
from polars_spmd.streaming.udfs.rank_local import is_rank_local
from polars_spmd.streaming.udfs.state import is_immutable
from polars_spmd.streaming.udfs.summary import UdfSummary
from polars_spmd.streaming.udfs.variables import (
    Variable,
    captured_variables,
    getter_of,
    global_variable,
    is_record,
    own_attributes,
)

# Their objects belong to one process, and say nothing about rows.
_OF_THE_PROCESS = {
    *("_io", "_queue", "_thread", "asyncio", "concurrent", "io", "logging", "mmap", "mpi4py"),
    *("multiprocessing", "os", "polars_spmd", "queue", "tempfile", "threading", "tqdm"),
}
# The generators behind `random.random` and its kin start from another state in every process.
_DRAWING = ("random", "numpy.random")
_SEARCHES = {"__import__", "eval", "exec", "globals"}
_LOADS_OF_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOADS_OF_CELLS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")

# Keys of a dictionary, which are marked `True`, or names of attributes.
_Members = list[tuple[bool, Any]]


class UnknownIdentity(Exception):
    """Two runs cannot tell whether they have the same function. The text says why."""


class UdfIdentity(NamedTuple):
    """Hashes of all that a UDF reaches, and of the user's code among that."""

    whole: bytes
    code: bytes


def identity_of(udf: UdfSummary) -> UdfIdentity:
    try:
        if udf.is_too_large:
            raise UnknownIdentity("reaches too much code and data to be compared")
        if udf.state is not None:
            raise UnknownIdentity(f"changes the variable `{udf.state}` and reads it again")
        hasher = _ReachableHasher(udf.changed_variables)
        whole = hasher.hash(udf.target)
        if hasher.has_users_module and "getattr" in hasher.names:
            raise UnknownIdentity("may look up a module's attribute by a name that it computes")
        # What ranks compare has the environment variables too.
        compared = [UdfSummary(each, is_source=False).hashes(()) for each in hasher.factories]
        seed = hash("seed") if udf.hash_seed_use else None
        whole = Hasher().hash([whole, udf.hashes(()), compared, seed])
        return UdfIdentity(whole, Hasher().hash(hasher.codes))
    except UnknownIdentity as reason:
        raise UnknownIdentity(f"the function {udf.name} {reason}") from None
    except RecursionError:
        raise UnknownIdentity(f"the function {udf.name} holds deeply nested values") from None


class _ReachableHasher(Hasher):
    """Also looks into objects, classes and modules of the user's, and whatever can be pickled."""

    def __init__(self, written: Sequence[Variable]) -> None:
        """`written` are the variables that the function only adds to, such as logs and counters."""
        super().__init__()
        self._logs = {id(e.whole.value) for e in written if not is_immutable(e.whole.value)}
        self._counters = {step for each in written for step in each.path[-2:]}
        self.factories: list[Any] = []
        self.codes: set[CodeType] = set()
        # The globals and built-ins that the user's code names.
        self.names: set[str] = set()
        self.has_users_module = False

    def hash(self, value: Any) -> bytes:
        if id(value) in self._logs:
            return b"a log"
        more = functions_in_plan(value)
        if is_plain(value) and not is_in_library(type(value)):  # Such as a dataclass with methods.
            more += [type(value), getattr(value, "__dict__", None)]
        return b"".join(map(super().hash, [value, *more]))

    def _container(self, value: Any, parts: list[Any]) -> bytes:
        """A dictionary's order counts, as for rules of which the first that fits applies."""
        if isinstance(value, set | frozenset):
            return super()._container(value, parts)
        return self._hash_list(parts)

    def _parts(self, value: Any) -> list[Any] | None:
        if is_rank_local(value):
            raise UnknownIdentity("is marked rank_local")
        if factory := factory_of(value):
            self.factories.append(factory)
            return [factory]
        if isinstance(value, ItemLoader):
            return [value.__wrapped__, value.items]
        if isinstance(value, CodeType):
            names = value.co_names, value.co_varnames, value.co_argcount, value.co_kwonlyargcount
            return [value.co_code, value.co_consts, value.co_exceptiontable, *names]
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, type):
            return _of_class(value)
        if isinstance(value, ModuleType):
            self.has_users_module |= not is_in_library(value)
            return [_version_of(value.__name__)]
        if is_plain(value) or isinstance(value, np.ufunc):
            return super()._parts(value)
        return [self._without_counters(value, each) for each in _of_object(value)]

    def _without_counters(self, owner: Any, state: Any) -> Any:
        if type(state) is not dict:
            return state
        return {k: v for k, v in state.items() if (id(owner), k) not in self._counters}

    def _of_function(self, function: FunctionType) -> list[Any]:
        captured = captured_variables(function)
        common = [_version_of(function.__module__), vars(function).get("registry")]
        if is_in_library(function):
            values = [each.value for each in captured]
            return [function.__qualname__, vars(function).get("__wrapped__"), *common, values]
        self.codes.add(function.__code__)
        codes = list(_nested(function.__code__))
        global_reads, cell_reads = _reads(codes, _LOADS_OF_GLOBALS), _reads(codes, _LOADS_OF_CELLS)
        self.names.update(global_reads)
        if searches := sorted(_SEARCHES & global_reads.keys() - function.__globals__.keys()):
            raise UnknownIdentity(f"calls {searches[0]}(), which may find anything")
        cells = function.__code__.co_freevars
        reads = [
            (each, cell_reads.get(each.name) if each.name in cells else None) for each in captured
        ]
        reads += [(global_variable(function, name), how) for name, how in global_reads.items()]
        values = [_part_read(e.value, how) for e, how in reads if e.path[0] not in self._counters]
        names = sorted({name for code in codes for name in code.co_names})
        imported = [*filter(None, map(sys.modules.get, names))]
        arguments = sys.argv if "argv" in names or "parse_args" in names else None
        attributes = _module_attributes([*values, *imported], names)
        return [function.__code__, *common, values, attributes, arguments]


def _reads(codes: Sequence[CodeType], loads: Collection[str]) -> dict[str, _Members | None]:
    """For each variable that is loaded so: its members that are read, unless it is used whole."""
    found: dict[str, _Members | None] = {}
    for code in codes:
        instructions = [*dis.get_instructions(code), None, None]
        for load, step, last in zip(instructions, instructions[1:], instructions[2:], strict=False):
            if load is None or step is None or load.opname not in loads:
                continue
            is_entry = step.opname == "LOAD_CONST" and last and last.opname == "BINARY_SUBSCR"
            members = found.setdefault(load.argval, [])
            if members is not None and (is_entry or step.opname == "LOAD_ATTR"):
                members.append((bool(is_entry), step.argval))
            else:
                found[load.argval] = None
    return found


def _part_read(value: Any, members: _Members | None) -> Any:
    """Options such as a script's arguments often lie beside others that differ from run to run."""
    is_open = is_record(value) or not (callable(value) or is_in_library(type(value)))
    fields = value if type(value) is dict else own_attributes(value) if is_open else None
    is_dict = fields is value
    if members and fields and all(is_entry == is_dict and e in fields for is_entry, e in members):
        return [fields[each] for _, each in members]
    return value


def _version_of(module: object) -> str | None:
    package = sys.modules.get(str(module).partition(".")[0])
    version = getattr(package, "__dict__", {}).get("__version__")
    return version if isinstance(version, str) else None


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
