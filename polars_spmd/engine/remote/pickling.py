"""On the driver: pickles the user's functions as they are now, also those of the user's modules.

cloudpickle would refer to these by name. Here they go by value, and the globals that they use go
beside them, for `mirrors` to set.
"""

import dis
import functools
import hashlib
import importlib.util
import io
import marshal
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import polars as pl

from polars_spmd.common.errors import SPMDError
from polars_spmd.engine.remote import mirrors
from polars_spmd.engine.remote.mirrors import Global, ModuleOutline, UserModules
from polars_spmd.streaming.udfs.packages import is_in_library, is_installed_file
from polars_spmd.streaming.udfs.plain_values import is_plain

# A larger global is sent only to the workers that do not have it yet.
_INLINE_BYTES = 1 << 16
# The last that gives the same bytes each time.
_MARSHAL_VERSION = 2
_CACHED: Any = type(functools.cache(len))
_EXTENSIBLE = (pl.Expr, pl.Series, pl.DataFrame, pl.LazyFrame)

# Kept, so that no other object gets the same `id`.
_sentinels: dict[int, object] = {}


class CodePickler:
    """Pickles all the Python objects of one query. `modules` then gives what they refer to."""

    def __init__(self, pickler: Any, imports_modules: bool) -> None:
        self._pickler = _with_reducer(pickler)
        self._imports_modules = imports_modules
        self._modules: dict[str, ModuleType] = {}
        # Those that code has as objects, so that any name in it may be their attribute.
        self._held: set[str] = set()
        self._names: set[str] = set()
        self._wanted: dict[tuple[str, str], Any] = {}
        self._by_value: dict[type, bool] = {}
        # The module whose global is being pickled.
        self._inside = ""
        self._frames: list[pl.LazyFrame] | None = None
        # The large globals, by position.
        self.withheld: dict[int, bytes] = {}

    def dumps(self, value: object, frames: list[pl.LazyFrame] | None = None) -> bytes:
        """With `frames`, the LazyFrames in `value` are added to that list instead."""
        file, outer = io.BytesIO(), self._frames
        pickler, self._frames = self._pickler(file), frames
        pickler.reduce_first = self._reduce
        try:
            pickler.dump(value)
        finally:
            self._frames = outer
        return file.getvalue()

    def modules(self) -> UserModules:
        done: dict[tuple[str, str], Global | None] = {}
        while True:
            self._want_attributes()
            if not (pending := [key for key in self._wanted if key not in done]):
                break
            for key in pending:
                self._inside = key[0]
                done[key] = self._global(*key, self._wanted[key])
        found = [each for each in done.values() if each is not None]
        for at, each in enumerate(found):
            if each.pickled is not None and len(each.pickled) > _INLINE_BYTES:
                self.withheld[at], found[at] = each.pickled, each._replace(pickled=None)
        return UserModules([self._outline(name) for name in sorted(self._modules)], found)

    def _outline(self, name: str) -> ModuleOutline:
        variables = vars(self._modules[name])
        file, path = variables.get("__file__"), variables.get("__path__")
        is_imported = self._imports_modules or _is_installed(name)
        path = None if path is None else [*path]
        return ModuleOutline(name, file, path, frozenset(variables.copy()), is_imported)

    def _want_attributes(self) -> None:
        for module in self._held:
            variables = vars(self._modules[module]).copy()
            for name in sorted(self._names & variables.keys()):
                if not name.startswith("__"):
                    self._wanted[module, name] = variables[name]
        for kind in _EXTENSIBLE:
            for name in sorted(self._names & vars(kind).keys()):
                if type(vars(kind)[name]).__module__ == pl.api.__name__:
                    self._wanted[f"polars:{kind.__name__}", name] = vars(kind)[name]

    def _global(self, owner: str, name: str, value: Any) -> Global | None:
        """An installed program's objects are left to it, but for settings such as numbers."""
        is_installed = _is_installed(owner)
        if is_installed and not (is_plain(value) or isinstance(value, FunctionType | ModuleType)):
            return None
        try:
            pickled = self.dumps(value)
        except SPMDError:
            raise
        except Exception as error:
            if is_installed:
                return None
            return Global(owner, name, mirrors.outline_digest(value), b"", str(error) or "?")
        return Global(owner, name, hashlib.sha256(pickled).digest(), pickled)

    def _reduce(self, pickler: Any, value: Any) -> Any:
        """`None` leaves it to cloudpickle."""
        if isinstance(value, FunctionType):
            return self._reduce_function(pickler, value)
        if isinstance(value, CodeType):  # cloudpickle drops its file, which tracebacks show.
            return marshal.loads, (marshal.dumps(value, _MARSHAL_VERSION),)
        if isinstance(value, type):
            return self._reduce_class(value)
        if isinstance(value, ModuleType) and _is_users(value):
            self._held.add(self._add(value))
            return mirrors.module_named, (value.__name__,)
        if isinstance(value, _GlobalsOf):
            return mirrors.globals_of, (value.name,)
        if isinstance(value, pl.LazyFrame) and self._frames is not None:
            self._frames.append(value)
            return mirrors.plan_at, (len(self._frames) - 1,)
        if isinstance(value, _CACHED) and not is_in_library(value.__wrapped__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if _is_sentinel(value):
            _sentinels[id(value)] = value
            return mirrors.sentinel, (type(value), id(value))
        return None

    def _reduce_function(self, pickler: Any, function: FunctionType) -> Any:
        if is_in_library(function):
            return None
        for code in _nested(function.__code__):
            self._names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
            for name in _imports(code, function.__globals__.get("__package__")):
                if (imported := sys.modules.get(name)) is not None and _is_users(imported):
                    self._held.add(self._add(imported))
        module = sys.modules.get(function.__globals__.get("__name__", ""))
        if module is None or vars(module) is not function.__globals__ or not _is_users(module):
            return None
        # Such a function needs no module, and takes its globals along.
        if "<" in function.__code__.co_qualname and self._inside != module.__name__:
            return None
        make, (code, _, *rest), state, *setter = pickler._dynamic_function_reduce(function)
        used, state[1]["__globals__"] = state[1]["__globals__"], {}
        name = self._add(module)
        self._wanted |= {(name, each): used[each] for each in sorted(used)}
        return make, (code, _GlobalsOf(name), *rest), state, *setter

    def _reduce_class(self, kind: type) -> Any:
        module, outermost = sys.modules.get(kind.__module__), kind.__qualname__.partition(".")[0]
        if module is None or not _is_users(module) or _is_installed(module.__name__):
            return None
        if "<" in kind.__qualname__ or outermost not in vars(module):
            return None
        self._wanted[self._add(module), outermost] = vars(module)[outermost]
        if kind not in self._by_value:
            self._by_value[kind] = True
            try:
                self.dumps(kind)
            except Exception:  # It holds a lock, say. Then the module's file has to make it.
                self._by_value[kind] = False
                self.dumps([e for e in vars(kind).values() if isinstance(e, FunctionType)])
        return cloudpickle.cloudpickle._dynamic_class_reduce(kind) if self._by_value[kind] else None

    def _add(self, module: ModuleType) -> str:
        name = parent = module.__name__
        self._modules[name] = module
        while parent := parent.rpartition(".")[0]:
            self._modules.setdefault(parent, sys.modules.get(parent) or ModuleType(parent))
        return name


class _GlobalsOf:
    def __init__(self, name: str) -> None:
        self.name = name


@functools.cache
def _with_reducer(base: Any) -> Any:
    class _Pickler(base):  # type: ignore[misc]
        reduce_first: Callable[[Any, Any], Any]

        def reducer_override(self, value: Any) -> Any:
            return self.reduce_first(self, value) or super().reducer_override(value)

    return _Pickler


def _is_users(module: ModuleType) -> bool:
    """Not the script, which cloudpickle sends by value itself."""
    name, file = module.__name__, vars(module).get("__file__")
    is_loaded = name != "__main__" and sys.modules.get(name) is module
    is_source = file.endswith(".py") if file else "__path__" in vars(module)
    return (
        is_loaded and is_source and not is_in_library(module) and not _is_installed_namespace(name)
    )


def _is_installed_namespace(name: str) -> bool:
    variables = vars(sys.modules[name])
    return not variables.get("__file__") and any(map(is_installed_file, variables["__path__"]))


def _is_installed(name: str) -> bool:
    return is_installed_file(getattr(sys.modules.get(name), "__file__", None) or "")


def _is_sentinel(value: Any) -> bool:
    kind = type(value)
    is_bare = kind.__bases__ == (object,) and mirrors.is_users_object(value)
    has_own_way = any(name in vars(kind) for name in ("__slots__", "__reduce__", "__getstate__"))
    return kind is object or (
        is_bare and not has_own_way and getattr(value, "__dict__", None) == {} and not _acts(kind)
    )


def _acts(kind: type) -> bool:
    return any(
        callable(member) and name not in ("__repr__", "__bool__")
        for name, member in vars(kind).items()
    )


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    cached: Callable[..., Any] = functools.lru_cache(**parameters)(function)
    return cached


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.lru_cache(4096)
def _imports(code: CodeType, package: str | None) -> list[str]:
    """The names that its `import` statements give, some of which are modules."""
    names, instructions = [], [e for e in dis.get_instructions(code) if e.opname != "EXTENDED_ARG"]
    for at, each in enumerate(instructions):
        if each.opname == "IMPORT_NAME":
            level, members = instructions[at - 2].argval, instructions[at - 1].argval
            with suppress(ImportError):
                name = importlib.util.resolve_name("." * level + each.argval, package)
                names += [name, name.partition(".")[0], *(f"{name}.{m}" for m in members or ())]
    return names
