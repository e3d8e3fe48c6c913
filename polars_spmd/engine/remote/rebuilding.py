"""On a worker: the functions that the pickles of `pickling` call."""

import enum
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import Any

from polars_spmd.streaming.udfs.packages import is_in_library

# By the driver's token. Objects that have no weak references stay.
_known: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_kept: dict[int, Any] = {}
_attributes: "weakref.WeakKeyDictionary[type, set[str]]" = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def module_named(name: str) -> ModuleType:
    return sys.modules[name]


def globals_of(name: str) -> dict[str, Any]:
    return vars(sys.modules[name])


def plan_at(position: int) -> Any:
    """Stands for a LazyFrame among the arguments of `run`, whose unpickler replaces it."""
    raise NotImplementedError


def interned(token: int, make: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """One object for one of the driver's, in however many pickles it comes. Its state follows."""
    with _lock:
        value = _kept.get(token, _known.get(token))
        if value is None:
            value = make(*arguments)
            (_known if type(value).__weakrefoffset__ else _kept)[token] = value
        elif isinstance(value, FunctionType):  # IPython's autoreload replaces it in place.
            value.__code__ = arguments[0]
        return value


def set_attributes(instance: Any, state: Any) -> None:
    """As `pickle` does, but it also removes those that the driver has deleted."""
    own, slots = state if isinstance(state, tuple) else (state, None)
    variables = getattr(instance, "__dict__", {})
    variables.update(own or {})
    for name in variables.keys() - (own or {}).keys():
        variables.pop(name, None)
    for name, value in (slots or {}).items():
        object.__setattr__(instance, name, value)


def make_class(make: Callable[..., type], arguments: Sequence[Any], bases: Sequence[type]) -> type:
    """Without the user's `__init_subclass__`, whose effects on the driver are sent as well."""
    with _lock, ExitStack() as stack:
        for base in {each for direct in bases for each in direct.__mro__}:
            if "__init_subclass__" in vars(base) and not is_in_library(base):
                stack.callback(setattr, base, "__init_subclass__", vars(base)["__init_subclass__"])
                base.__init_subclass__ = classmethod(lambda *_, **__: None)  # type: ignore[assignment, method-assign]
        return make(*arguments)


def set_class_state(kind: type, state: tuple[Any, Any, Mapping[str, Any]]) -> None:
    """cloudpickle's, and what that leaves out: deleted attributes, and those of enums' members."""
    set_state, own, members = state
    set_state(kind, own)
    for name in _attributes.get(kind, set()) - own[0].keys():
        if name in vars(kind):
            delattr(kind, name)
    _attributes[kind] = set(own[0])
    if issubclass(kind, enum.Enum):
        for name, attributes in members.items():
            vars(kind[name]).update(attributes)


def cached(
    function: Callable[..., Any], parameters: Mapping[str, Any], held: Sequence[Any]
) -> Callable[..., Any]:
    """`held` has the driver's cached result of a function without arguments, if there is one."""
    source = functools.wraps(function)(lambda: held[0]) if held else function
    return functools.lru_cache(**parameters)(source)  # type: ignore[no-any-return]


def cached_property(function: Callable[[Any], Any], name: str) -> Any:
    descriptor = functools.cached_property(function)
    descriptor.attrname = name
    return descriptor


def dispatching(registry: Mapping[type, Callable[..., Any]]) -> Callable[..., Any]:
    dispatcher = functools.singledispatch(registry[object])
    for kind, function in registry.items():
        dispatcher.register(kind, function)
    return dispatcher
