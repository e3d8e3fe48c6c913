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
import sys
import threading
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import polars as pl

from polars_spmd.common.errors import SPMDError, UnportableError
from polars_spmd.engine.remote import mirrors, rebuilding
from polars_spmd.engine.remote.mirrors import Global, ModuleOutline, UserModules
from polars_spmd.engine.remote.user_modules import is_installed, is_users, names_in
from polars_spmd.streaming.udfs.packages import is_in_library
from polars_spmd.streaming.udfs.plain_values import is_plain

# A larger global is sent only to the workers that do not have it yet.
_INLINE_BYTES = 1 << 16
# The last that gives the same bytes each time.
_MARSHAL_VERSION = 2
_CACHED: Any = type(functools.cache(len))
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
_EXTENSIBLE = (pl.Expr, pl.Series, pl.DataFrame, pl.LazyFrame)
# Code that has one of these names may use any attribute of a module.
_INTROSPECTION = frozenset(["__dict__", "dir", "getattr", "getmembers", "vars"])
# And code with one of these may use any of the user's classes, by its name in a pickle.
_LOADING = frozenset(["cloudpickle", "dill", "joblib", "pickle"])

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
        self._classes: set[type] = set()
        # The module whose global is being pickled.
        self._inside = ""
        self._frames: list[pl.LazyFrame] | None = None
        self._has_cache = False
        # Then what was pickled before may have an object without its token, and must be again.
        self.has_new_tokens = False
        # The large globals, by position.
        self.withheld: dict[int, bytes] = {}

    def dumps(
        self, value: object, frames: list[pl.LazyFrame] | None = None, inside: str = ""
    ) -> bytes:
        """With `frames`, the LazyFrames in `value` are added to that list instead."""
        file, outer = io.BytesIO(), (self._frames, self._inside)
        pickler, self._frames, self._inside = self._pickler(file), frames, inside
        pickler.reduce_first = self._reduce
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
        done: dict[tuple[str, str], Global | None] = {}
        self._pickle_wanted(done, is_needed=True)
        self._want_unnamed(asked)
        self._pickle_wanted(done, is_needed=False)
        found = [each for each in done.values() if each is not None]
        for at, each in enumerate(found):
            if withholds and each.pickled is not None and len(each.pickled) > _INLINE_BYTES:
                self.withheld[at], found[at] = each.pickled, each._replace(pickled=None)
        return UserModules([self._outline(name) for name in sorted(self._modules)], found)

    def _outline(self, name: str) -> ModuleOutline:
        variables = vars(self._modules[name]).copy()
        file, path = variables.get("__file__"), variables.get("__path__")
        is_imported = self._imports_modules or is_installed(name)
        path = None if path is None else [*path]
        names = frozenset(e for e in variables if not e.startswith("__") or e == "__all__")
        return ModuleOutline(name, file, path, names, is_imported)

    def _pickle_wanted(self, done: dict[tuple[str, str], Global | None], is_needed: bool) -> None:
        """With those that they name in turn."""
        while True:
            self._want_attributes()
            if not (pending := [key for key in self._wanted if key not in done]):
                return
            done |= {key: self._global(*key, self._wanted[key], is_needed) for key in pending}

    def _want_unnamed(self, asked: Collection[tuple[str, str]]) -> None:
        """What the code may reach without naming it. A worker could have an old value of that."""
        loads = not self._names.isdisjoint(_LOADING)
        searched = set() if self._names.isdisjoint(_INTROSPECTION) else set(self._held)
        searched |= {name for name, each in self._modules.items() if loads and is_users(each)}
        for module in sorted(searched):
            for name in sorted(vars(self._modules[module]).copy()):
                if not name.startswith("__"):
                    self.want(module, name)
        for module, name in asked:
            if loads or module in self._modules:
                self.want(module, name)

    def _want_attributes(self) -> None:
        for module in sorted(self._held):
            for name in sorted(self._names & vars(self._modules[module]).copy().keys()):
                if not name.startswith("__"):
                    self.want(module, name)
        for kind in _EXTENSIBLE:
            for name in sorted(self._names & vars(kind).keys()):
                if type(vars(kind)[name]).__module__ == pl.api.__name__:
                    self._wanted[f"polars:{kind.__name__}", name] = vars(kind)[name]

    def _global(self, owner: str, name: str, value: Any, is_needed: bool) -> Global | None:
        """An installed program's objects are left to it, but for settings such as numbers."""
        if is_installed(owner) and not (
            is_plain(value) or isinstance(value, FunctionType | ModuleType)
        ):
            return None
        self._has_cache = False
        try:
            pickled = self.dumps(value, inside=owner)
        except Exception as error:
            # Workers that need one which no code names will ask for it.
            if is_installed(owner) or not is_needed:
                return None
            if isinstance(error, SPMDError):
                raise
            if self._imports_modules:
                return Global(owner, name, mirrors.outline_digest(value), b"", str(error) or "?")
            raise _unpicklable(owner, name, error) from error
        # Nothing shows whether the driver has cleared a cache, so each query gets a new one.
        digest = os.urandom(16) if self._has_cache else hashlib.sha256(pickled).digest()
        return Global(owner, name, digest, pickled)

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
            self._has_cache = True
            return rebuilding.cached, (
                value.__wrapped__,
                value.cache_parameters(),
                self._held_by(value),
            )
        if type(value) is functools.cached_property:  # It has a lock before Python 3.12.
            return rebuilding.cached_property, (value.func, value.attrname)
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
        if kind in _LOCKS:  # Each rank has its own, as if it had imported the module.
            return rebuilding.interned, (self._token(value), _LOCKS[kind], ())
        is_ordinary = (
            all(getattr(kind, e) is getattr(object, e) for e in ("__reduce__", "__reduce_ex__"))
            and not hasattr(kind, "__setstate__")
            and kind.__new__ is object.__new__
        )
        if not is_ordinary or kind.__eq__ is not object.__eq__:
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
        return _tokens[key][0]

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
        is_named = "<" not in kind.__qualname__
        if module is None or (is_installed(kind.__module__) and kind.__module__ != "__main__"):
            return None
        if is_users(module) and is_named and outermost in vars(module):
            self.want(kind.__module__, outermost)
            if kind not in self._classes:  # So that its locks have their tokens.
                self._classes.add(kind)
                self.dumps(kind, inside=kind.__module__)
        elif kind.__module__ != "__main__" and not is_users(module):
            return None
        make, arguments, state, _, _, setter = self._cloudpickle._dynamic_class_reduce(kind)
        members = kind.__members__ if issubclass(kind, enum.Enum) else {}
        own = {
            name: {k: v for k, v in vars(each).items() if k[0] != "_" or k[-1] != "_"}
            for name, each in members.items()
        }
        made = rebuilding.make_class, (make, arguments, kind.__bases__)
        return *made, (setter, state, own), None, None, rebuilding.set_class_state

    def _add(self, module: ModuleType) -> str:
        name = parent = module.__name__
        self._modules[name] = module
        while parent := parent.rpartition(".")[0]:
            self._modules.setdefault(parent, sys.modules.get(parent) or ModuleType(parent))
        return name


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

        def reducer_override(self, value: Any) -> Any:
            return self.reduce_first(self, value) or super().reducer_override(value)

    return _Pickler
