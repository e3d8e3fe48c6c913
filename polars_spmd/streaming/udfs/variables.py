"""The variables that a function captures, and the values that its code reaches through them."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from polars_spmd.streaming.udfs.packages import is_in_library

UNKNOWN: Any = object()

# A loop such as `node = node.next` would go on for ever.
_LONGEST_PATH = 12
_SLOTS = ("member_descriptor", "_tuplegetter")


@dataclass(frozen=True)
class Variable:
    """A captured or global variable, an attribute of one, or any of its elements."""

    # The slots and objects on the way to it. State overlaps where one path holds the other's end.
    path: tuple[Hashable, ...]
    name: str = field(compare=False)
    # For an element, the container's first one, which stands for their type.
    value: Any = field(compare=False)
    parent: "Variable | None" = field(default=None, compare=False)
    is_element: bool = False
    # Whether it lies inside an object that ranks do not compare.
    is_hidden: bool = field(default=False, compare=False)

    @staticmethod
    def in_slot(slot: Hashable, name: str, value: Any) -> "Variable":
        return Variable((slot, id(value)) if value is not UNKNOWN else (slot, slot), name, value)

    @property
    def slot(self) -> "Variable":
        """What an assignment to it changes."""
        return self if self.is_element else Variable(self.path[:-1], self.name, UNKNOWN)

    @property
    def whole(self) -> "Variable":
        """The container, for an element or a method of one."""
        is_method = inspect.isroutine(self.value) and hasattr(self.value, "__self__")
        if self.parent and (
            self.is_element or (is_method and not _is_namespace(self.parent.value))
        ):
            return self.parent.whole
        return self

    def overlaps(self, other: "Variable") -> bool:
        return self.path[-1] in other.path or other.path[-1] in self.path

    def attribute(self, name: str) -> "Variable":
        if len(self.path) >= _LONGEST_PATH:
            return self
        value = _attribute(self.value, name)
        if self.is_element or (value is UNKNOWN and not hasattr(self.value, "__dict__")):
            path = (*self.path[:-1], name, self.path[-1])
            return Variable(path, f"{self.name}.{name}", value, self, True, self.is_hidden)
        slot = id(self.value), name
        # A bound method is a new object each time.
        end = slot if value is UNKNOWN or inspect.isroutine(value) else id(value)
        is_hidden = self.is_hidden or not (_is_namespace(self.value) or is_record(self.value))
        return Variable(
            (*self.path, slot, end), f"{self.name}.{name}", value, self, False, is_hidden
        )

    def element(self) -> "Variable":
        if len(self.path) >= _LONGEST_PATH:
            return self
        first = UNKNOWN
        if isinstance(self.value, dict | list | tuple):
            values = self.value.values() if isinstance(self.value, dict) else self.value
            first = next(iter(values), UNKNOWN)
        path = (*self.path[:-1], "[]", self.path[-1])
        return Variable(path, self.name, first, self, True, self.is_hidden)


def _attribute(owner: Any, name: str) -> Any:
    """Without running the user's code: a property gives its function, bound."""
    if owner is UNKNOWN:
        return UNKNOWN
    if name == "rank" and type(owner).__module__.startswith(("polars_spmd.", "mpi4py.")):
        return getattr(owner, name, UNKNOWN)
    found = inspect.getattr_static(owner, name, UNKNOWN)
    if isinstance(owner, ModuleType) or found is getattr(owner, "__dict__", {}).get(name, None):
        return getattr(owner, name) if isinstance(found, staticmethod | classmethod) else found
    if isinstance(found, property | functools.cached_property) and not isinstance(owner, type):
        getter = found.fget if isinstance(found, property) else found.func
        return getter.__get__(owner) if isinstance(getter, FunctionType) else UNKNOWN
    if inspect.isroutine(found) or type(found).__name__ in _SLOTS:
        with suppress(AttributeError):
            return found.__get__(None, owner) if isinstance(owner, type) else getattr(owner, name)
        return UNKNOWN
    return UNKNOWN if inspect.isdatadescriptor(found) else found


def global_variable(function: FunctionType, name: str) -> Variable:
    builtins: Mapping[str, Any] = function.__builtins__
    value = function.__globals__.get(name, builtins.get(name, UNKNOWN))
    # The same slot as the attribute of its module.
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    owner = module if getattr(module, "__dict__", None) is function.__globals__ else None
    return Variable.in_slot((id(owner or function.__globals__), name), name, value)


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
    return is_named_tuple or isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value)


def _is_namespace(value: Any) -> bool:
    return isinstance(value, ModuleType | type | FunctionType) and not is_in_library(value)
