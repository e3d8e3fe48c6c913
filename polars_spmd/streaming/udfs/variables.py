"""The variables that a function captures, and the values that its code reaches through them."""

import argparse
import dataclasses
import functools
import importlib.util
import inspect
import sys
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, cast

from polars_spmd.streaming.udfs.packages import is_in_library, is_installed

UNKNOWN: Any = object()
NAMESPACES = (SimpleNamespace, argparse.Namespace)

# A loop such as `node = node.next` would go on for ever.
_LONGEST_PATH = 8
_DEEPEST_ELEMENT = 5
# Of more elements than this, or in a longer tuple, only the types are told apart.
_FEW, _SHORT = 1000, 8
_RANK = {"comm": "comm", "rank": "rank", "Get_rank": "rank"}
_HAVE_RANKS = ("polars_spmd.", "mpi4py.")
# Descriptors that are safe to bind, as are callable ones. Any other may compute its value.
_METHODS = (classmethod, functools.partialmethod, functools.singledispatchmethod)
_SLOTS = ("member_descriptor", "_tuplegetter")


@dataclass(frozen=True)
class Variable:
    """A captured or global variable, an attribute of one, or any of its elements."""

    # The slots and objects on the way to it. State overlaps where one path holds the other's end.
    path: tuple[Hashable, ...]
    name: str = field(compare=False)
    # For an element, one that stands for all of its type.
    value: Any = field(compare=False)
    parent: "Variable | None" = field(default=None, compare=False)
    # Whether it lies inside an object that ranks do not compare as a whole.
    is_hidden: bool = field(default=False, compare=False)
    # For an element: how deep it lies, its last step and its type. Not the whole way, since the
    # ways through a tree multiply.
    place: tuple[int, str, Hashable] | None = None

    @staticmethod
    def in_slot(slot: Hashable, name: str, value: Any) -> "Variable":
        return Variable((slot, id(value)) if value is not UNKNOWN else (slot, slot), name, value)

    @staticmethod
    def of_class(kind: type) -> "Variable":
        return Variable.in_slot(id(kind), kind.__name__, kind)

    @property
    def is_element(self) -> bool:
        return self.place is not None

    @property
    def slot(self) -> "Variable":
        """What an assignment to it changes."""
        return self if self.is_element else Variable(self.path[:-1], self.name, UNKNOWN)

    @property
    def whole(self) -> "Variable":
        """The container, for an element or a method of one."""
        is_method = inspect.isroutine(self.value) and hasattr(self.value, "__self__")
        if self.parent is None:
            return self
        is_inside = self.is_element or (is_method and not _is_namespace(self.parent.value))
        return self.parent.whole if is_inside else self

    @property
    def is_in_library_object(self) -> bool:
        """Whether the way to it leads through an object or module of another package."""
        if self.parent is None:
            return False
        owner = self.parent.value
        is_open = type(owner) is dict or _is_namespace(owner) or is_record(owner)
        return self.parent.is_in_library_object or (not is_open and is_in_library(type(owner)))

    def overlaps(self, other: "Variable") -> bool:
        return self.path[-1] in other.path or other.path[-1] in self.path

    def attribute(self, name: str) -> "Variable":
        value, label = _attribute(self.value, name), f"{self.name}.{name}"
        is_value = isinstance(self.value, dict | Enum) or hasattr(type(self.value), "__array__")
        is_opaque = value is UNKNOWN and (is_value or own_attributes(self.value) is None)
        if self.is_element or is_opaque or len(self.path) >= _LONGEST_PATH:
            return self.part(name, label, value)
        is_shown = _is_namespace(self.value) or is_record(self.value) or _on_class(self.value, name)
        return self._member(name, label, value, self.is_hidden or not is_shown)

    def methods(self) -> list["Variable"]:
        """The user's own, but for the special ones."""
        classes = (each for each in type(self.value).__mro__ if not is_in_library(each))
        members = (item for each in classes for item in vars(each).items())
        names = (name for name, member in members if isinstance(member, FunctionType))
        return [self.attribute(name) for name in names if not name.startswith("__")]

    def entry(self, key: object) -> "Variable | None":
        """A dictionary's value for a constant key, which is as separate as an attribute is."""
        if self.is_element or type(self.value) is not dict or len(self.path) >= _LONGEST_PATH:
            return None
        if not isinstance(key, str) or key not in self.value:
            return None
        return self._member(f"[{key}]", f"{self.name}[{key!r}]", self.value[key], self.is_hidden)

    def elements(self) -> list["Variable"]:
        """One for each type."""
        values: Collection[Any] = ()
        if isinstance(self.value, dict | list | tuple):
            values = self.value.values() if isinstance(self.value, dict) else self.value
        kinds = map(_kind if len(values) <= _FEW else type, values)
        by_type = dict(zip(kinds, values, strict=False))
        return [self.part("[]", self.name, each) for each in by_type.values() or [UNKNOWN]]

    def part(self, step: str, name: str, value: Any) -> "Variable":
        """Something inside it, whose changes count as its own."""
        depth = min(self.place[0] + 1, _DEEPEST_ELEMENT) if self.place else 0
        return Variable(self.path, name, value, self, self.is_hidden, (depth, step, _kind(value)))

    def _member(self, step: str, name: str, value: Any, is_hidden: bool) -> "Variable":
        slot = self.path[-1], step
        # A bound method is a new object each time.
        is_bound = inspect.isroutine(value) and hasattr(value, "__self__")
        end = slot if value is UNKNOWN or is_bound else id(value)
        return Variable((*self.path, slot, end), name, value, self, is_hidden)


def _kind(value: Any) -> Any:
    """Elements of one kind lead to the same code."""
    if isinstance(value, tuple) and len(value) <= _SHORT:
        return tuple(type(each) if isinstance(each, tuple) else _kind(each) for each in value)
    value = value.__func__ if inspect.ismethod(value) else value
    return value if isinstance(value, FunctionType | type) else type(value)


def own_attributes(owner: Any) -> Any:
    """Without asking its `__getattr__`."""
    with suppress(AttributeError):
        return object.__getattribute__(owner, "__dict__")
    return None


def _on_class(instance: Any, name: str) -> bool:
    """Whether it is a class's variable, of the user's, that is read through an instance."""
    kind = type(instance)
    if name in (own_attributes(instance) or ()) or is_in_library(kind):
        return False
    found = inspect.getattr_static(kind, name, UNKNOWN)
    return found is not UNKNOWN and not hasattr(found, "__get__")


def _attribute(owner: Any, name: str) -> Any:
    """Without running the user's code: a property gives its function, bound."""
    if owner is UNKNOWN:
        return UNKNOWN
    if name in _RANK and type(owner).__module__.startswith(_HAVE_RANKS):
        return getattr(owner, _RANK[name], UNKNOWN)
    if not isinstance(owner, type) and (getter := property_getter(owner, name)):
        return getter.__get__(owner)
    found = inspect.getattr_static(owner, name, UNKNOWN)
    if isinstance(owner, ModuleType) or found is (own_attributes(owner) or {}).get(name):
        return getattr(owner, name) if isinstance(found, staticmethod | classmethod) else found
    if (bind := getattr(type(found), "__get__", None)) is None:
        return found
    if callable(found) or isinstance(found, _METHODS) or type(found).__name__ in _SLOTS:
        with suppress(AttributeError):
            is_class = isinstance(owner, type)
            return bind(found, None, owner) if is_class else bind(found, owner, type(owner))
    return UNKNOWN


def getter_of(member: Any) -> FunctionType | None:
    """The Python function behind a property."""
    getter = member.fget if isinstance(member, property) else None
    getter = member.func if isinstance(member, functools.cached_property) else getter
    return getter if isinstance(getter, FunctionType) else None


def property_getter(owner: Any, name: str) -> FunctionType | None:
    """Also where its value is cached, which it may be on some ranks only."""
    if name in _RANK and type(owner).__module__.startswith(_HAVE_RANKS):
        return None
    return getter_of(inspect.getattr_static(type(owner), name, None))


def global_variable(function: FunctionType, name: str) -> Variable:
    builtins = cast(Any, function).__builtins__  # mypy loses this attribute in its cache.
    value = function.__globals__.get(name, builtins.get(name, UNKNOWN))
    # The same slot as the attribute of its module.
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    owner = module if getattr(module, "__dict__", None) is function.__globals__ else None
    return Variable.in_slot((id(owner or function.__globals__), name), name, value)


def imported_module(function: FunctionType, name: str, members: Sequence[str] | None) -> Any:
    """What an `import` inside it gives, if that is Python's, NumPy's or the user's own.

    The user's is imported now, since whether it is loaded yet may differ by rank.
    """
    # The function will meet the same error, if it gets that far.
    with suppress(Exception):
        name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
        package = name.partition(".")[0]
        is_own = package not in sys.stdlib_module_names and package != "numpy"
        if is_own and package != function.__module__.partition(".")[0] and is_installed(package):
            return None
        if is_own and name not in sys.modules:
            importlib.import_module(name)
        return sys.modules.get(name if members else package)
    return None


def captured_variables(function: FunctionType) -> Collection[Variable]:
    """Its closure, and the default values of its parameters."""
    code, found = function.__code__, []
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        value = UNKNOWN
        with suppress(ValueError):  # It has not been assigned yet.
            value = cell.cell_contents
        found.append(Variable.in_slot(id(cell), name, value))
    names = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(names, reversed(function.__defaults__ or ()), strict=False))
    defaults |= function.__kwdefaults__ or {}
    return found + [Variable.in_slot((id(function), k), k, v) for k, v in defaults.items()]


def is_record(value: Any) -> bool:
    """Whether it is plain data in named fields."""
    if isinstance(value, type):
        return False
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_fields")
    return is_named_tuple or isinstance(value, NAMESPACES) or dataclasses.is_dataclass(value)


def _is_namespace(value: Any) -> bool:
    return isinstance(value, ModuleType | type | FunctionType) and not is_in_library(value)
