"""Wraps Polars' functions that can run a sink, so that each claims its writes first.

They stay wrapped while an engine of several ranks is open in this process.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import polars as pl

from polars_spmd.collectives.api.communicator import Communicator, endpoint_of
from polars_spmd.common import polars_compat
from polars_spmd.common.patches import Patch
from polars_spmd.engine.base import handles
from polars_spmd.engine.base.affinity import default_engine, is_called_by_polars
from polars_spmd.engine.base.engine import DistributedEngine
from polars_spmd.engine.base.sinks import is_single_sink
from polars_spmd.engine.duplicate_sinks import keys
from polars_spmd.engine.duplicate_sinks.claims import SinkClaims
from polars_spmd.engine.host.threads import start_query_thread

_AnyFunction = Callable[..., Any]
_HeldClaims = contextlib.AbstractContextManager[None]

_SINKS = ("parquet", "ipc", "csv", "ndjson", "delta", "iceberg")
# The attribute in which the result of `collect_all(lazy=True)` keeps its sinks.
_PARTS = "_spmd_sinks"

_lock = threading.Lock()
_open: dict[Communicator, SinkClaims] = {}
# The owner and name of each wrapped function, its wrapper, and the function.
_wrapped: list[tuple[object, str, Any, Any]] = []
# For what `as_default` replaces too, since its block may begin or end while an engine is open.
_patches = contextlib.ExitStack()
# Tells apart the ranks that are threads of one process.
_opened_here: ContextVar[tuple[Communicator, ...]] = ContextVar("polars_spmd_opened", default=())

os.register_at_fork(after_in_child=_open.clear)


def start(comm: Communicator) -> None:
    """Call it before a collective, so that all ranks answer by the time that one asks."""
    if comm.size == 1:
        return
    with _lock:
        _open[comm] = SinkClaims(comm)
        _opened_here.set((*filter(_open.__contains__, _opened_here.get()), comm))
        if _wrapped:
            return
        _patches.enter_context(_selection_patch())
        for owner, name, wrapper in _replacements():
            _wrapped.append((owner, name, wrapper, getattr(owner, name)))
            setattr(owner, name, wrapper)


def stop(comm: Communicator) -> None:
    with _lock:
        for each in list(_open):
            # Also engines that were never closed, on ranks that have ended.
            if each is comm or endpoint_of(each).progress.join(0):
                del _open[each]
        _opened_here.set(tuple(filter(_open.__contains__, _opened_here.get())))
        if _open:
            return
        _patches.close()
        while _wrapped:
            owner, name, wrapper, original = _wrapped.pop()
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)


def _callers_claims() -> SinkClaims | None:
    """Those of the rank that calls, or `None` if the call is not to be checked."""
    if (
        isinstance(polars_compat.get_engine_affinity_override(), DistributedEngine)
        or default_engine() is not None
        or is_called_by_polars()
    ):
        return None
    engines = _open.copy()
    own = [comm for comm in _opened_here.get() if comm in engines]
    own = own or [comm for comm in engines if not _is_thread_rank(comm)]
    # Of several engines, ranks must choose the same: the oldest that works, of the most ranks.
    chosen = max(own, key=_preference, default=None)
    return None if chosen is None else engines[chosen]


def _is_thread_rank(comm: Communicator) -> bool:
    return endpoint_of(comm).progress.first_channel.link.name == "threads"


def _preference(comm: Communicator) -> tuple[bool, int]:
    return endpoint_of(comm).channel.broken is None, comm.size


def _replacements() -> Iterator[tuple[object, str, _AnyFunction]]:
    """The owner and name of each function, and what takes its place."""
    wrappers: list[tuple[object, str, _AnyFunction]] = [
        *((pl.LazyFrame, f"sink_{each}", _sink) for each in _SINKS),
        *((pl.LazyFrame, name, _collect) for name in ("collect", "execute", "profile")),
        (pl.LazyFrame, "collect_async", _collect_async),
        (pl, "collect_all", _collect_all),
    ]
    for owner, name, replacement in wrappers:
        if original := vars(owner).get(name):
            yield owner, name, _wrapper(original, replacement)
    yield *polars_compat.owner_and_name("find_stacklevel"), _find_stacklevel


def _wrapper(original: _AnyFunction, replacement: _AnyFunction) -> _AnyFunction:
    """A function, since a `partial` does not bind as a method."""
    return wraps(original)(lambda *args, **options: replacement(original, *args, **options))


def _find_stacklevel() -> int:
    """Like Polars' own, but a warning does not point at a wrapper either."""
    level, frame = 1, sys._getframe(1)
    own = ("polars.", f"{__package__}.")
    while frame.f_back and (
        frame.f_globals.get("__name__", "").startswith(own)
        or frame.f_code.co_qualname.startswith("singledispatch.")
    ):
        level, frame = level + 1, frame.f_back
    return level


def _sink(original: _AnyFunction, self: pl.LazyFrame, *args: Any, **options: Any) -> Any:
    claims = None if "engine" in options or options.get("lazy") else _callers_claims()
    if not claims or not (writes := keys.of_call(original.__name__, self, args, options)):
        return original(self, *args, **options)
    if options.get("mode") == "merge":  # It writes only when the merger is executed.
        merger = original(self, *args, **options)
        merger.execute = claims.holding(writes)(merger.execute)
        return merger
    with claims.holding(writes):
        return original(self, *args, **options)


def _hold_for(frames: Sequence[pl.LazyFrame]) -> _HeldClaims | None:
    parts = [part for frame in frames for part in getattr(frame, "__dict__", {}).get(_PARTS, ())]
    sinks = [each for each in (*frames, *parts) if is_single_sink(each)]
    if sinks and (claims := _callers_claims()) and (writes := keys.of_lazy_sinks(sinks)):
        return claims.holding(writes)
    return None


def _collect(original: _AnyFunction, self: pl.LazyFrame, *args: Any, **options: Any) -> Any:
    if "engine" in options or not (hold := _hold_for([self])):
        return original(self, *args, **options)
    with contextlib.ExitStack() as held:
        held.enter_context(hold)
        result = original(self, *args, **options)
        if not options.get("background"):
            return result
        return handles.BackgroundQuery(_start(held, result.fetch_blocking, result.cancel))


def _collect_async(original: _AnyFunction, self: pl.LazyFrame, *args: Any, **options: Any) -> Any:
    if "engine" in options or args or not (hold := _hold_for([self])):
        return original(self, *args, **options)
    gevent = options.pop("gevent", False)
    return _later(hold, partial(self.collect, engine="auto", **options), gevent)


def _collect_all(original: _AnyFunction, lazy_frames: Any, *args: Any, **options: Any) -> Any:
    if not options.get("lazy"):
        return original(lazy_frames, *args, **options)
    sinks = [*lazy_frames]
    combined = original(sinks, *args, **options)
    setattr(combined, _PARTS, sinks)
    return combined


def _selection_patch() -> Patch:
    """Not of `collect_all` and `collect_all_async` themselves, which may be imported by name."""

    def select_engine(engine: Any) -> Any:
        selected = patch.original(engine)
        return _ClaimingEngine(selected) if engine == "auto" else selected

    patch = Patch(*polars_compat.owner_and_name("select_engine"), select_engine)
    return patch


class _ClaimingEngine:
    def __init__(self, engine: pl.Engine) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def collect_all(self, frames: Iterable[pl.LazyFrame], **options: Any) -> Any:
        frames = [*frames]
        with _hold_for(frames) or contextlib.nullcontext():
            return self._engine.collect_all(frames, **options)

    def collect_all_async(self, frames: Any, *, gevent: bool = False, **options: Any) -> Any:
        frames = [*frames]
        if hold := _hold_for(frames):
            return _later(hold, partial(self._engine.collect_all, frames, **options), gevent)
        return self._engine.collect_all_async(frames, gevent=gevent, **options)


def _later(hold: _HeldClaims, work: Callable[[], Any], gevent: bool) -> Any:
    """Polars' own result is set by the event loop, which need not run before the engine closes."""

    def start() -> handles.QueryHandle:
        with contextlib.ExitStack() as held:
            held.enter_context(hold)
            return _start(held, work, lambda: None)

    return handles.gevent_result(start) if gevent else handles.awaitable(start)


def _start(
    held: contextlib.ExitStack, work: Callable[[], Any], cancel: Callable[[], None]
) -> handles.QueryHandle:
    """Pass the claims to a thread, which gives them up when `work` ends."""
    outcome: Future[Any] = Future()
    passed = held.pop_all()

    def run() -> None:
        try:
            with passed:
                result = work()
            outcome.set_result(result)
        except BaseException as error:
            outcome.set_exception(error)

    try:
        start_query_thread(run, cancel, "local sink")
    except RuntimeError:  # The system has no more threads.
        held.push(passed)
        raise
    return handles.QueryHandle(outcome, cancel, cancel)
