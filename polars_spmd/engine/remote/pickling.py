"""On the driver: pickles the user's functions as they are now, also those of the user's modules.

cloudpickle would refer to these by name. Here they go by value, and each global that they use goes
in a pickle of its own, for `mirrors` to set.
"""

import copyreg
import enum
import functools
import hashlib
import inspect
import io
import itertools
import marshal
import os
import pkgutil
import struct
import sys
import threading
import typing
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

import polars as pl

from polars_spmd.common.caching import cached_property
from polars_spmd.common.errors import SPMDError, UnportableError
from polars_spmd.engine.remote import mirrors, rebuilding
from polars_spmd.engine.remote.mirrors import Global, ModuleOutline, UserModules
from polars_spmd.engine.remote.user_modules import (
    SIMPLE_VALUES,
    globals_by_id,
    is_installed,
    is_shown,
    is_users,
    names_in,
)
from polars_spmd.streaming.udfs.packages import is_in_library
from polars_spmd.streaming.udfs.plain_values import is_plain

# A larger global is sent only to the workers that do not have it yet.
_INLINE_BYTES = 1 << 16
# The last that gives the same bytes each time.
_MARSHAL_VERSION = 2
_CACHED: Any = type(functools.cache(len))
_PER_PROCESS: dict[type, Any] = {
    type(make()): make for make in (threading.Lock, threading.RLock, threading.local)
}
_TYPING: Any = (typing.NewType, typing.ParamSpec, typing.TypeVar, typing.TypeVarTuple)
# The packages whose metaclasses make classes that cloudpickle can rebuild.
_METACLASSES = ("abc", "builtins", "enum", "polars", "pydantic", "torch", "typing")
_EXTENSIBLE = (pl.Expr, pl.Series, pl.DataFrame, pl.LazyFrame)
# Code that has one of these names may use any attribute of a module.
_INTROSPECTION = frozenset(["__dict__", "dir", "getattr", "getmembers", "vars"])
# And code with one of these may use any of the user's classes, by a name in a pickle or a hint.
_LOADING = frozenset(["cloudpickle", "dill", "get_type_hints", "joblib", "pickle"])

# By `id`: a number for each object in a module's global whose identity code can tell. With it is
# the object, if no weak reference can say when its `id` is free again.
_tokens: dict[int, tuple[int, object]] = {}
_numbers = itertools.count()


class CodePickler:
    """Pickles all the Python objects of one query. `modules` then gives what they refer to."""

    def __init__(self, pickler: Any, imports_modules: bool) -> None:
        self._pickler = _with_reducer(pickler)
        self._cloudpickle = sys.modules[pickler.__module__]
        self._imports_modules = imports_modules
        self._modules: dict[str, ModuleType] = {}
        # Those that code has as objects, so that any name in it may be their attribute.
        self._held: set[str] = set()
        self._names: set[str] = set()
        self._wanted: dict[tuple[str, str], Any] = {}
        self._done: dict[tuple[str, str], Global | None] = {}
        self._simple: set[tuple[str, str]] = set()
        self._is_needed = True
        # Those whose only part in the query is that it holds one of their globals.
        self._only_referred: set[str] = set()
        self._contents = _GlobalContents(("", ""), None)
        self._classes: dict[type, bool] = {}
        # The module whose global is being pickled.
        self._inside = ""
        self._frames: list[pl.LazyFrame] | None = None
        # Then what was pickled before may have an object without its token, and must be again.
        self.has_new_tokens = False
        # The large globals, by position.
        self.withheld: dict[int, bytes] = {}

    @cached_property
    def _globals(self) -> dict[int, tuple[str, str]]:
        return globals_by_id()

    def dumps(
        self, value: object, frames: list[pl.LazyFrame] | None = None, inside: str = ""
    ) -> bytes:
        """With `frames`, the LazyFrames in `value` are added to that list instead."""
        file, outer = io.BytesIO(), (self._frames, self._inside)
        pickler, self._frames, self._inside = self._pickler(file), frames, inside
        pickler.reduce_first, pickler.refer = self._reduce, self._reference
        try:
            pickler.dump(value)
        finally:
            self._frames, self._inside = outer
        return file.getvalue()

    def want(self, module: str, name: str) -> None:
        """A global that no code names."""
        if name in vars(found := sys.modules.get(module) or ModuleType(module)):
            self._wanted[self._add(found), name] = vars(found)[name]

    def modules(self, asked: Collection[tuple[str, str]], *, withholds: bool = True) -> UserModules:
        """`asked` are the globals that workers have asked for, and so may still use."""
        self._add(sys.modules["__main__"])
        self._pickle_wanted()
        self._is_needed = False
        self._want_unnamed(asked)
        self._pickle_wanted()
        found = [each for each in self._done.values() if each is not None]
        # Loading an instance may run code that needs modules, constants and functions.
        found.sort(key=lambda each: (each.owner, each.name) not in self._simple)
        for at, each in enumerate(found):
            if withholds and each.pickled is not None and len(each.pickled) > _INLINE_BYTES:
                self.withheld[at], found[at] = each.pickled, each._replace(pickled=None)
        return UserModules([self._outline(name) for name in sorted(self._modules)], found)

    def _outline(self, name: str) -> ModuleOutline:
        variables = vars(self._modules[name]).copy()
        file, path = variables.get("__file__"), variables.get("__path__")
        path = None if path is None else [*path]
        names = frozenset(filter(is_shown, variables))
        return ModuleOutline(name, file, path, names, self._is_imported(name))

    def _pickle_wanted(self) -> None:
        """With those that they name in turn."""
        while True:
            self._want_attributes()
            if not (pending := [key for key in self._wanted if key not in self._done]):
                return
            for key in pending:
                self._global(key)

    def _want_unnamed(self, asked: Collection[tuple[str, str]]) -> None:
        """What the code may reach without naming it. A worker could have an old value of that."""
        loads = not self._names.isdisjoint(_LOADING)
        searched = set() if self._names.isdisjoint(_INTROSPECTION) else set(self._held)
        searched |= {name for name, each in self._modules.items() if loads and is_users(each)}
        for module in sorted(searched):
            for name in sorted(vars(self._modules[module]).copy()):
                if is_shown(name):
                    self.want(module, name)
        for module, name in asked:
            if loads or module in self._modules:
                self.want(module, name)

    def _want_attributes(self) -> None:
        for module in sorted(self._held):
            for name in sorted(self._names & vars(self._modules[module]).copy().keys()):
                if is_shown(name):
                    self.want(module, name)
        for kind in _EXTENSIBLE:
            for name in sorted(self._names & vars(kind).keys()):
                if type(vars(kind)[name]).__module__ == pl.api.__name__:
                    self._wanted[f"polars:{kind.__name__}", name] = vars(kind)[name]

    def _global(self, key: tuple[str, str]) -> Global | None:
        if key not in self._done:
            with self._contents_of(key) as contents:
                self._done[key] = self._pickled_global(*key, self._wanted[key], contents)
        return self._done[key]

    @contextmanager
    def _contents_of(self, key: tuple[str, str]) -> Iterator["_GlobalContents"]:
        outer, self._contents = self._contents, _GlobalContents(key, self._contents)
        try:
            yield self._contents
        finally:
            self._contents = outer

    def _pickled_global(
        self, owner: str, name: str, value: Any, contents: "_GlobalContents"
    ) -> Global | None:
        """An installed program's objects are left to it, but for settings such as numbers."""
        is_setting = is_plain(value) or isinstance(value, FunctionType | ModuleType)
        if is_installed(owner) and not is_setting:
            return None
        try:
            pickled = self.dumps(value, inside=owner)
        except Exception as error:
            # Workers that need one which no code names will ask for it.
            if is_installed(owner) or not self._is_needed:
                return None
            if self._is_imported(owner):
                return Global(owner, name, mirrors.outline_digest(value), b"", str(error) or "?")
            raise (
                error if isinstance(error, SPMDError) else _unpicklable(owner, name, error)
            ) from None
        if isinstance(value, SIMPLE_VALUES) and not contents.digests:
            self._simple.add((owner, name))
        digest = hashlib.sha256(pickled + b"".join(contents.digests)).digest()
        return Global(owner, name, digest, pickled, "", frozenset(contents.tokens), self._is_needed)

    def _reference(self, value: object) -> tuple[str, str] | None:
        """A module's global is pickled once, and all that hold it refer to it."""
        if (key := self._globals.get(id(value))) is None or self._contents.is_inside(key):
            return None
        if isinstance(value, pl.LazyFrame) and self._frames is not None:
            return None
        if key[0] not in self._modules:
            self._only_referred.add(self._add(sys.modules[key[0]]))
        self._wanted[key] = value
        if (found := self._global(key)) is None:
            return None
        self._contents.digests.append(found.digest)
        return key

    def one_global(self, module: str, name: str) -> UserModules:
        """For a worker that asks."""
        self.want(module, name)
        return self.modules((), withholds=False)

    def _reduce(self, pickler: Any, value: Any) -> Any:
        """`None` leaves it to cloudpickle."""
        if isinstance(value, FunctionType):
            return self._reduce_function(pickler, value)
        if isinstance(value, CodeType):  # cloudpickle drops its file, which tracebacks show.
            return marshal.loads, (marshal.dumps(value, _MARSHAL_VERSION),)
        if isinstance(value, type):
            return self._reduce_class(value)
        if isinstance(value, ModuleType):
            if not is_users(value):
                return None
            self._held.add(self._add(value))
            return rebuilding.module_named, (value.__name__,)
        if isinstance(value, _GlobalsOf):
            return rebuilding.globals_of, (value.name,)
        if isinstance(value, pl.LazyFrame) and self._frames is not None:
            self._frames.append(value)
            return rebuilding.plan_at, (len(self._frames) - 1,)
        if isinstance(value, _CACHED) and not _is_a_librarys_global(value):
            # Nothing shows whether the driver has cleared it, so each query gets a new one.
            self._contents.digests.append(os.urandom(16))
            return rebuilding.cached, (
                value.__wrapped__,
                value.cache_parameters(),
                self._held_by(value),
            )
        if type(value) is functools.cached_property:  # It has a lock before Python 3.12.
            return rebuilding.cached_property, (value.func, value.attrname)
        if type(value) is struct.Struct:
            return struct.Struct, (value.format,)
        if isinstance(value, _TYPING) and not is_in_library(sys.modules.get(value.__module__, sys)):
            return _reduce_typing(value)
        if type(value) in pickler.dispatch_table:
            return None
        return self._reduce_instance(value) if self._inside or id(value) in _tokens else None

    def _held_by(self, function: Any) -> list[Any]:
        """Such as the time or an ID, which a second call of the function itself would not give."""
        if function.cache_info().currsize and not inspect.signature(function).parameters:
            with suppress(Exception):
                self._cloudpickle.dumps(result := function())
                return [result]
        return []

    def _reduce_instance(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in _PER_PROCESS:  # Each rank has its own, as if it had imported the module.
            return rebuilding.interned, (self._token(value), _PER_PROCESS[kind], ())
        is_ordinary = (
            all(getattr(kind, e) is getattr(object, e) for e in ("__reduce__", "__reduce_ex__"))
            and not hasattr(kind, "__setstate__")
            and kind.__new__ is object.__new__
        )
        if not is_ordinary or kind.__eq__ is not object.__eq__:
            return None
        if kind is not object and is_in_library(kind):  # Such as `dataclasses.MISSING`.
            variables = getattr(sys.modules.get(kind.__module__), "__dict__", {}).copy()
            if name := next((name for name, each in variables.items() if each is value), None):
                return pkgutil.resolve_name, (f"{kind.__module__}:{name}",)
        if (
            kind is not object and not kind.__weakrefoffset__
        ):  # Nothing would tell when it is freed.
            return None
        arguments = self._token(value), copyreg.__newobj__, (kind,)  # type: ignore[attr-defined]
        state = value.__reduce_ex__(2)[2] or {}
        return rebuilding.interned, arguments, state, None, None, rebuilding.set_attributes

    def _token(self, value: object) -> int:
        if (key := id(value)) not in _tokens:
            self.has_new_tokens, is_weak = True, bool(type(value).__weakrefoffset__)
            entry = next(_numbers), None if is_weak else value
            if _tokens.setdefault(key, entry) is entry and is_weak:
                weakref.finalize(value, _tokens.pop, key).atexit = False
        self._contents.tokens.add(token := _tokens[key][0])
        return token

    def _reduce_function(self, pickler: Any, function: FunctionType) -> Any:
        if is_in_library(function):
            return self._reduce_wrapper(pickler, function)
        names, imported = names_in(function)
        self._names |= names
        self._held.update(map(self._add, imported))
        module = sys.modules.get(function.__globals__.get("__name__", ""))
        make, arguments, state, *setter = pickler._dynamic_function_reduce(function)
        is_attached = (
            module is not None and vars(module) is function.__globals__ and is_users(module)
        )
        # A lambda or an inner function needs no module, and takes its globals along.
        is_named = "<" not in function.__code__.co_qualname
        if module is not None and is_attached and (is_named or self._inside == module.__name__):
            used, state[1]["__globals__"] = state[1]["__globals__"], {}
            name = self._add(module)
            self._wanted |= {(name, each): used[each] for each in sorted(used)}
            arguments = (arguments[0], _GlobalsOf(name), *arguments[2:])
        if self._inside or id(function) in _tokens:
            return rebuilding.interned, (self._token(function), make, arguments), state, *setter
        return make, arguments, state, *setter

    def _reduce_wrapper(self, pickler: Any, function: FunctionType) -> Any:
        """A library's decorator has put it under the name of one of the user's functions."""
        inner = vars(function).get("__wrapped__")
        if not isinstance(inner, FunctionType) or is_in_library(inner):
            return None
        if {"dispatch", "registry"} <= vars(function).keys():
            return rebuilding.dispatching, (dict(vars(function)["registry"]),)
        return pickler._dynamic_function_reduce(function)

    def _reduce_class(self, kind: type) -> Any:
        module, outermost = sys.modules.get(kind.__module__), kind.__qualname__.partition(".")[0]
        is_scripts = kind.__module__ == "__main__"
        if module is None or not (
            is_scripts or (is_users(module) and not is_installed(kind.__module__))
        ):
            return None
        if not is_scripts and "<" not in kind.__qualname__ and outermost in vars(module):
            if not self._can_be_rebuilt(kind):
                self._add(module)
                return None
            self.want(kind.__module__, outermost)
        make, arguments, state, _, _, setter = self._cloudpickle._dynamic_class_reduce(kind)
        members = kind.__members__ if issubclass(kind, enum.Enum) else {}
        own = {
            name: (each.value, {k: v for k, v in vars(each).items() if k[0] != "_" or k[-1] != "_"})
            for name, each in members.items()
        }
        identity = self._cloudpickle.__name__, self._cloudpickle._get_or_create_tracker_id(kind)
        made = rebuilding.make_class, (make, arguments, type(kind), kind.__bases__, identity)
        state = setter, state, kind.__qualname__, own
        return *made, state, None, None, rebuilding.set_class_state

    def _can_be_rebuilt(self, kind: type) -> bool:
        """If not, a worker that imports its module has its own. For any other it is an error."""
        if kind not in self._classes:
            self._classes[kind] = True
            try:
                metaclass = type(kind)
                if is_in_library(metaclass) and not metaclass.__module__.startswith(_METACLASSES):
                    raise UnportableError(
                        f"the class {kind.__qualname__} of {kind.__module__} cannot be sent to the "
                        f"ranks, since {metaclass.__module__} has made it; {mirrors.MAKE_IT_THERE}"
                    )
                with self._contents_of(("", "")):  # A trial, which gives its locks their tokens.
                    self.dumps(kind, inside=kind.__module__)
            except Exception:
                self._classes[kind] = False
                if not self._imports_modules:
                    del self._classes[kind]
                    raise
        return self._classes[kind]

    def _is_imported(self, module: str) -> bool:
        return is_installed(module) or (self._imports_modules and module not in self._only_referred)

    def _add(self, module: ModuleType) -> str:
        name = parent = module.__name__
        self._modules[name] = module
        self._only_referred.discard(name)
        while parent := parent.rpartition(".")[0]:
            self._modules.setdefault(parent, sys.modules.get(parent) or ModuleType(parent))
        return name


@dataclass
class _GlobalContents:
    """What the pickle of one global depends on, besides its bytes."""

    key: tuple[str, str]
    # Of the global that refers to it, and whose pickling waits for it.
    outer: "_GlobalContents | None"
    digests: list[bytes] = field(default_factory=list)
    tokens: set[int] = field(default_factory=set)

    def is_inside(self, key: tuple[str, str]) -> bool:
        return key == self.key or (self.outer is not None and self.outer.is_inside(key))


def _reduce_typing(value: Any) -> Any:
    """These pickle by name."""
    if isinstance(value, typing.NewType):
        return type(value), (value.__name__, value.__supertype__)
    names = ("bound", "covariant", "contravariant") if isinstance(value, typing.TypeVar) else ()
    kind: Any = type(value)
    make = functools.partial(kind, **{each: getattr(value, f"__{each}__") for each in names})
    return make, (value.__name__, *getattr(value, "__constraints__", ()))


class _GlobalsOf:
    def __init__(self, name: str) -> None:
        self.name = name


def _is_a_librarys_global(cached: Any) -> bool:
    module = sys.modules.get(getattr(cached, "__module__", ""))
    is_named = getattr(module, getattr(cached, "__qualname__", ""), None) is cached
    return is_named and module is not None and is_in_library(module)


def _unpicklable(owner: str, name: str, error: Exception) -> UnportableError:
    cause = f"the variable `{name}` of {owner} cannot be sent to the ranks ({error})"
    return UnportableError(f"{cause}; {mirrors.MAKE_IT_THERE}")


@functools.cache
def _with_reducer(base: Any) -> Any:
    class _Pickler(base):  # type: ignore[misc]
        reduce_first: Callable[[Any, Any], Any]

        refer: Callable[[Any], Any]

        def persistent_id(self, value: Any) -> Any:
            return self.refer(value)

        def reducer_override(self, value: Any) -> Any:
            return self.reduce_first(self, value) or super().reducer_override(value)

    return _Pickler
