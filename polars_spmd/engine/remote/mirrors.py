"""On a worker: keeps copies of the user's modules equal to the driver's.

An import would run a module's top level again, and give what is on disk now rather than what the
driver has loaded and changed since. So a mirror starts empty, and is sent the globals that a query
uses. Its file is run only for one that cannot be pickled.
"""

import importlib
import importlib.util
import pickle
import pkgutil
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from polars_spmd.common.errors import UnportableError
from polars_spmd.streaming.udfs.packages import is_in_library
from polars_spmd.streaming.udfs.plain_values import Hasher

# What a module prints as it loads, the driver has printed already.
is_loading: ContextVar[bool] = ContextVar("polars_spmd_is_loading", default=False)


class ModuleOutline(NamedTuple):
    """What a worker needs to make a mirror."""

    name: str
    file: str | None
    # Of a package.
    path: list[str] | None
    names: frozenset[str]
    is_imported: bool


class Global(NamedTuple):
    """An attribute of a module, or a namespace that the user has added to a class of Polars."""

    # For `pkgutil.resolve_name`.
    owner: str
    name: str
    digest: bytes
    # `None` if it is large, and so sent only to a worker that asks.
    pickled: bytes | None
    # Why it cannot be pickled. Then `digest` is its `outline_digest`.
    obstacle: str = ""


class UserModules(NamedTuple):
    """The modules that a query's functions reach, parents first, and the globals that they use."""

    outlines: Sequence[ModuleOutline]
    globals: Sequence[Global]


def outline_digest(value: Any) -> bytes:
    """Of its type and the plain values in it, which is all that two processes can compare."""
    with suppress(RecursionError):
        attributes = getattr(value, "__dict__", None) if is_users_object(value) else None
        return Hasher().hash([type(value).__qualname__, value, attributes])
    return b""


def is_users_object(value: Any) -> bool:
    return not isinstance(value, type) and not is_in_library(type(value))


class Mirrors:
    """Only one thread at a time may call `update`."""

    def __init__(self) -> None:
        # The digest of the driver's value that each global was last given.
        self._applied: dict[tuple[str, str], bytes] = {}
        self._not_run: dict[str, frozenset[str]] = {}
        self._running = threading.RLock()

    def update(self, modules: UserModules, fetch: Callable[[int], bytes], is_stale: bool) -> None:
        """A global that is the same on the driver as before keeps what this rank has done to it.

        `fetch` gets one that was withheld. A query `is_stale` if a later one came first.
        """
        for outline in modules.outlines:
            self._create(outline)
        # Loading one may need those that it uses, which were found after it.
        for position, each in reversed([*enumerate(modules.globals)]):
            applied = self._applied.get((each.owner, each.name))
            if applied == each.digest or (is_stale and applied is not None):
                continue
            if each.obstacle:
                self._use_own(each)
            else:
                value = pickle.loads(fetch(position) if each.pickled is None else each.pickled)
                setattr(_owner(each), each.name, value)
            self._applied[each.owner, each.name] = each.digest

    def _create(self, outline: ModuleOutline) -> None:
        name = outline.name
        if outline.is_imported and name not in sys.modules:
            with suppress(ImportError):  # What is sent may be all that is needed.
                _quietly(partial(importlib.import_module, name))
        if name in self._not_run:
            self._not_run[name] = outline.names
        if name in sys.modules:
            return
        search = outline.path
        if outline.file is None:
            module = ModuleType(name)
            module.__path__ = search or []
        else:
            spec = importlib.util.spec_from_file_location(
                name, outline.file, submodule_search_locations=search
            )
            assert spec is not None
            module = importlib.util.module_from_spec(spec)
            vars(module)["__getattr__"] = partial(self._missing, module)
            self._not_run[name] = outline.names
        sys.modules[name] = module
        parent, _, child = name.rpartition(".")
        if parent in sys.modules:
            vars(sys.modules[parent]).setdefault(child, module)

    def _missing(self, module: ModuleType, name: str) -> Any:
        """For a name that the code has computed, or that another module imports as it runs."""
        names = self._not_run.get(module.__name__, ())
        if name in names or name == "__all__" or "__getattr__" in names:
            self._run(module)
            return getattr(module, name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    def _run(self, module: ModuleType) -> None:
        with self._running:
            if module.__name__ not in self._not_run:
                return
            variables, spec = vars(module), module.__spec__
            assert spec is not None
            assert spec.loader is not None
            hook, names = variables.pop("__getattr__"), self._not_run.pop(module.__name__)
            sent = {k: v for k, v in variables.items() if (module.__name__, k) in self._applied}
            try:
                _quietly(partial(spec.loader.exec_module, module))
            except BaseException:
                variables["__getattr__"], self._not_run[module.__name__] = hook, names
                raise
            finally:
                variables.update(sent)

    def _use_own(self, wanted: Global) -> None:
        cause = f"the variable `{wanted.name}` of {wanted.owner} cannot be pickled"
        remedy = "Create it inside the function, or in one under polars_spmd.once_per_rank"
        owner = _owner(wanted)
        self._applied.pop((wanted.owner, wanted.name), None)
        try:
            if isinstance(owner, ModuleType):
                self._run(owner)
        except OSError as error:
            raise UnportableError(
                f"{cause}, and ranks cannot load it ({error}). {remedy}"
            ) from None
        if outline_digest(vars(owner).get(wanted.name)) != wanted.digest:
            raise UnportableError(
                f"{cause} ({wanted.obstacle}), and the one that the module makes on the ranks is "
                f"not the driver's. {remedy}. If the module was edited, reload it and restart the "
                "ranks with a new engine"
            )


def _owner(variable: Global) -> Any:
    return sys.modules.get(variable.owner) or pkgutil.resolve_name(variable.owner)


def _quietly(load: Callable[[], object]) -> None:
    token = is_loading.set(True)
    try:
        load()
    finally:
        is_loading.reset(token)


# The driver's pickles call the functions below.

_sentinels: dict[int, Any] = {}


def module_named(name: str) -> ModuleType:
    return sys.modules[name]


def globals_of(name: str) -> dict[str, Any]:
    return vars(sys.modules[name])


def sentinel(kind: type[Any], identity: int) -> Any:
    """An object without state, whose identity is all that code can test."""
    return _sentinels.setdefault(identity, object.__new__(kind))


def plan_at(position: int) -> Any:
    """Stands for a LazyFrame among the arguments of `run`, whose unpickler replaces it."""
    raise NotImplementedError
