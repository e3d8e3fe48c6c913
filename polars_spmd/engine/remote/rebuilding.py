"""On a worker: the functions that the pickles of `pickling` call."""

import enum
import functools
import io
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import Any

from polars_spmd.streaming.udfs.packages import is_in_library

# By the driver's token. A bare `object()` has no weak references, and stays.
_known: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_kept: dict[int, Any] = {}
_attributes: "weakref.WeakKeyDictionary[type, set[str]]" = weakref.WeakKeyDictionary()
_identities: "weakref.WeakKeyDictionary[type, tuple[str, str]]" = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def load(pickled: bytes, plans: Sequence[Any] = ()) -> Any:
    """What `CodePickler.dumps` has made. `plans` are the LazyFrames that it has set apart."""

    class _CodeUnpickler(pickle.Unpickler):
        def persistent_load(self, key: tuple[str, str]) -> Any:
            return getattr(sys.modules[key[0]], key[1])

        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return plans.__getitem__ if found is plan_at else found

    return _CodeUnpickler(io.BytesIO(pickled)).load()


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


def make_class(
    make: Callable[..., type],
    arguments: Sequence[Any],
    metaclass: type,
    bases: Sequence[type],
    identity: tuple[str, str],
) -> type:
    """Without the user's hooks, whose effects on the driver are sent as well."""
    hooks = {(each, "__init_subclass__") for base in bases for each in base.__mro__}
    hooks |= {(each, name) for each in metaclass.__mro__ for name in ("__new__", "__init__")}
    with _lock, ExitStack() as stack:
        for owner, name in hooks:
            if name in vars(owner) and not is_in_library(owner):
                stack.callback(setattr, owner, name, vars(owner)[name])
                delattr(owner, name)
        kind = make(*arguments)
    _identities[kind] = identity
    return kind


def set_class_state(kind: type, state: tuple[Any, Any, str, Mapping[str, Any]]) -> None:
    """cloudpickle's, and what that leaves out: deleted attributes, and much of enums' members."""
    set_state, own, kind.__qualname__, members = state
    if issubclass(kind, enum.Enum):
        for name, (value, attributes) in members.items():
            vars(member := kind(value)).update(attributes)
            own[0].pop(name, None)
            if name not in kind.__members__:  # An alias.
                type.__setattr__(kind, name, member)
                kind._member_map_[name] = member
    set_state(kind, own)
    for name in _attributes.get(kind, set()) - own[0].keys():
        if name in vars(kind):
            delattr(kind, name)
    _attributes[kind] = set(own[0])


def dumps_for_driver(pickler: Any, value: object) -> bytes:
    """The driver's classes go back by ID. Loading a copy would replace the original's methods."""

    class _ReturningPickler(pickler):  # type: ignore[misc]
        def reducer_override(self, each: Any) -> Any:
            if isinstance(each, type) and each in _identities:
                return _drivers_class, _identities[each]
            return super().reducer_override(each)

    file = io.BytesIO()
    _ReturningPickler(file).dump(value)
    return file.getvalue()


def _drivers_class(cloudpickle: str, tracking_id: str) -> Any:
    return vars(sys.modules[cloudpickle])["_DYNAMIC_CLASS_TRACKER_BY_ID"][tracking_id]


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
