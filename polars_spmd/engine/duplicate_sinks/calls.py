"""Wraps Polars' functions that can run a sink, so that each claims its writes first."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial, wraps
from typing import Any

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.engine.base import handles
from polars_spmd.engine.base.lazy_sinks import is_single_sink
from polars_spmd.engine.duplicate_sinks import keys
from polars_spmd.engine.duplicate_sinks.claims import SinkClaims
from polars_spmd.engine.host.threads import start_query_thread

_AnyFunction = Callable[..., Any]
# Gives the claims of the rank that calls, or `None` if the call is not to be checked.
FindClaims = Callable[[], SinkClaims | None]
_HeldClaims = contextlib.AbstractContextManager[None]

_SINKS = ("parquet", "ipc", "csv", "ndjson", "delta", "iceberg")
# The attribute in which the result of `collect_all(lazy=True)` keeps its sinks.
_PARTS = "_spmd_sinks"


def replacements(find: FindClaims) -> Iterator[tuple[object, str, _AnyFunction]]:
    """The owner and name of each function, and what takes its place."""
    wrappers: list[tuple[object, str, _AnyFunction]] = [
        *((pl.LazyFrame, f"sink_{each}", _sink) for each in _SINKS),
        *((pl.LazyFrame, name, _collect) for name in ("collect", "execute", "profile")),
        (pl.LazyFrame, "collect_async", _collect_async),
        (pl, "collect_all", _collect_all),
        # Not `collect_all` and `collect_all_async` themselves, which may be imported by name.
        (*polars_compat.owner_and_name("select_engine"), _select_engine),
    ]
    for owner, name, wrap in wrappers:
        if original := vars(owner).get(name):
            yield owner, name, wraps(original)(wrap(original, find))
    yield *polars_compat.owner_and_name("find_stacklevel"), _find_stacklevel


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


def _sink(original: _AnyFunction, find: FindClaims) -> _AnyFunction:
    def sink(self: pl.LazyFrame, *args: Any, **options: Any) -> Any:
        claims = None if "engine" in options or options.get("lazy") else find()
        if not claims or not (writes := keys.of_call(original.__name__, self, args, options)):
            return original(self, *args, **options)
        if options.get("mode") == "merge":  # It writes only when the merger is executed.
            merger = original(self, *args, **options)
            merger.execute = claims.holding(writes)(merger.execute)
            return merger
        with claims.holding(writes):
            return original(self, *args, **options)

    return sink


def _hold_for(frames: Sequence[pl.LazyFrame], find: FindClaims) -> _HeldClaims | None:
    parts = [part for frame in frames for part in getattr(frame, "__dict__", {}).get(_PARTS, ())]
    sinks = [each for each in (*frames, *parts) if is_single_sink(each)]
    if sinks and (claims := find()) and (writes := keys.of_lazy_sinks(sinks)):
        return claims.holding(writes)
    return None


def _collect(original: _AnyFunction, find: FindClaims) -> _AnyFunction:
    def collect(self: pl.LazyFrame, *args: Any, **options: Any) -> Any:
        if "engine" in options or not (hold := _hold_for([self], find)):
            return original(self, *args, **options)
        with contextlib.ExitStack() as held:
            held.enter_context(hold)
            result = original(self, *args, **options)
            if not options.get("background"):
                return result
            return handles.BackgroundQuery(_start(held, result.fetch_blocking, result.cancel))

    return collect


def _collect_async(original: _AnyFunction, find: FindClaims) -> _AnyFunction:
    def collect_async(self: pl.LazyFrame, *args: Any, **options: Any) -> Any:
        if "engine" in options or args or not (hold := _hold_for([self], find)):
            return original(self, *args, **options)
        gevent = options.pop("gevent", False)
        return _later(hold, partial(self.collect, engine="auto", **options), gevent)

    return collect_async


def _collect_all(original: _AnyFunction, _: FindClaims) -> _AnyFunction:
    def collect_all(lazy_frames: Iterable[pl.LazyFrame], *args: Any, **options: Any) -> Any:
        if not options.get("lazy"):
            return original(lazy_frames, *args, **options)
        sinks = [*lazy_frames]
        combined = original(sinks, *args, **options)
        setattr(combined, _PARTS, sinks)
        return combined

    return collect_all


def _select_engine(original: _AnyFunction, find: FindClaims) -> _AnyFunction:
    def select(engine: Any) -> Any:
        return _ClaimingEngine(original(engine), find) if engine == "auto" else original(engine)

    return select


class _ClaimingEngine:
    def __init__(self, engine: pl.Engine, find: FindClaims) -> None:
        self._engine = engine
        self._find = find

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def collect_all(self, frames: Iterable[pl.LazyFrame], **options: Any) -> Any:
        frames = [*frames]
        with _hold_for(frames, self._find) or contextlib.nullcontext():
            return self._engine.collect_all(frames, **options)

    def collect_all_async(self, frames: Any, *, gevent: bool = False, **options: Any) -> Any:
        frames = [*frames]
        if hold := _hold_for(frames, self._find):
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
