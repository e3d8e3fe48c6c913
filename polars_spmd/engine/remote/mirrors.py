"""On a worker: keeps copies of the user's modules equal to the driver's.

An import would run a module's top level again, and give what is on disk now rather than what the
driver has loaded and changed since. So a mirror starts empty, and is sent the globals that a query
uses. It asks the driver for any other.
"""

import importlib
import importlib.util
import pkgutil
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from polars_spmd.common.errors import UnportableError
from polars_spmd.engine.remote import rebuilding
from polars_spmd.streaming.udfs.packages import is_in_library
from polars_spmd.streaming.udfs.plain_values import Hasher

MAKE_IT_THERE = "create it inside the function, or in one under polars_spmd.once_per_rank"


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
    # Why it cannot be pickled, where a worker has its own. Then `digest` is its `outline_digest`.
    obstacle: str = ""
    # Of the objects in it that are one on a worker, whichever pickles hold them.
    tokens: frozenset[int] = frozenset()
    # Whether code names it, so that a failure to load it is the query's.
    is_needed: bool = True


class UserModules(NamedTuple):
    """The modules that a query's functions reach, parents first, and the globals that they use."""

    outlines: Sequence[ModuleOutline]
    globals: Sequence[Global]


def outline_digest(value: Any) -> bytes:
    """Of its type and the plain values in it, which is all that two processes can compare."""
    with suppress(RecursionError):
        is_own = not is_in_library(value if isinstance(value, type) else type(value))
        attributes = dict(getattr(value, "__dict__", {})) if is_own else None
        return Hasher().hash([type(value).__qualname__, value, attributes])
    return b""


class Mirrors:
    """`ask` gets a module's global from the driver, with all that it needs."""

    def __init__(self, ask: Callable[[str, str], UserModules]) -> None:
        self._ask = ask
        self._lock = threading.RLock()
        # The digest of the driver's value that each global was last given.
        self._applied: dict[tuple[str, str], bytes] = {}
        self._tokens: dict[tuple[str, str], frozenset[int]] = {}
        # For each mirror, the names that the driver's module has.
        self._names: dict[str, frozenset[str]] = {}
        self._asking: set[tuple[str, str]] = set()

    def update(
        self, modules: UserModules, fetch: Callable[[int], bytes], *, is_stale: bool
    ) -> None:
        """A global that is the same on the driver as before keeps what this rank has done to it.

        `fetch` gets one that was withheld. A query `is_stale` if a later one came first.
        """
        with self._lock:
            for outline in modules.outlines:
                self._create(outline)
                if not is_stale:
                    self._remove_deleted(outline)
            # Each stands after those that it refers to.
            for position, each in enumerate(modules.globals):
                key = each.owner, each.name
                if key in self._applied and (is_stale or self._applied[key] == each.digest):
                    continue
                with nullcontext() if each.is_needed else suppress(Exception):
                    self._apply(each, fetch(position) if each.pickled is None else each.pickled)
                    self._forget_sharers(each.tokens, modules)
                    self._applied[key], self._tokens[key] = each.digest, each.tokens

    def _apply(self, variable: Global, pickled: bytes) -> None:
        if variable.obstacle:
            _compare_own(variable)
        else:
            setattr(_owner(variable), variable.name, rebuilding.load(pickled))

    def _forget_sharers(self, tokens: frozenset[int], sent: UserModules) -> None:
        """Other globals that hold these objects may no longer be what their digests say."""
        if tokens:
            current = {(each.owner, each.name) for each in sent.globals}
            for key in self._tokens.keys() - current:
                if key in self._applied and not tokens.isdisjoint(self._tokens[key]):
                    self._applied[key] = b""

    def _create(self, outline: ModuleOutline) -> None:
        name = outline.name
        if outline.is_imported and name not in sys.modules:
            with suppress(ImportError):  # What is sent may be all that is needed.
                importlib.import_module(name)
        is_new = name not in sys.modules
        if is_new:
            sys.modules[name] = module = _empty_module(outline)
            parent, _, child = name.rpartition(".")
            if parent in sys.modules:
                vars(sys.modules[parent]).setdefault(child, module)
        if is_new or name in self._names or name == "__main__":
            vars(sys.modules[name]).setdefault("__getattr__", partial(self._missing, name))
            self._names[name] = outline.names

    def _remove_deleted(self, outline: ModuleOutline) -> None:
        variables = vars(sys.modules[outline.name])
        for name in variables.keys() - outline.names:
            if self._applied.pop((outline.name, name), None) is not None:
                del variables[name]

    def _missing(self, module: str, name: str) -> Any:
        """For a name that no code shows, as that of a class in a pickled model."""
        if name not in self._names.get(module, ()):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        with self._lock:
            if (module, name) in self._asking:
                raise UnportableError(f"`{name}` of {module} pickles only by name; {MAKE_IT_THERE}")
            self._asking.add((module, name))
            try:
                self.update(self._ask(module, name), lambda _: b"", is_stale=False)
            finally:
                self._asking.remove((module, name))
        if name not in vars(sys.modules[module]):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return vars(sys.modules[module])[name]


def _empty_module(outline: ModuleOutline) -> ModuleType:
    if outline.file is None:
        module = ModuleType(outline.name)
        module.__path__ = outline.path or []
        return module
    spec = importlib.util.spec_from_file_location(
        outline.name, outline.file, submodule_search_locations=outline.path
    )
    return ModuleType(outline.name) if spec is None else importlib.util.module_from_spec(spec)


def _compare_own(wanted: Global) -> None:
    if outline_digest(vars(_owner(wanted)).get(wanted.name)) != wanted.digest:
        raise UnportableError(
            f"the variable `{wanted.name}` of {wanted.owner} cannot be pickled "
            f"({wanted.obstacle}), and the one that the module has made on the ranks is not the "
            f"driver's; {MAKE_IT_THERE}. If the module was edited, reload it and restart the "
            "ranks with a new engine"
        )


def _owner(variable: Global) -> Any:
    return sys.modules.get(variable.owner) or pkgutil.resolve_name(variable.owner)
