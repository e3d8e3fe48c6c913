"""Makes an engine Polars' default, and separates queries from a rank's local work.

Polars sends every `collect()` to its default engine, also those that only one rank makes. That is
so under `pl.Config.set_engine_affinity`, which is for the process, and under `as_default`.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.common.patches import Patch
from polars_spmd.streaming.udfs.loader_thread import LoaderThread

_EngineT = TypeVar("_EngineT", bound=pl.Engine)


@dataclass
class _Block:
    """One `with engine.as_default()`. Copies of its context share it, and so see it end."""

    # `None` once the block is left.
    engine: pl.Engine | None
    process: int
    callback_depth: int


# Outermost first.
_blocks: ContextVar[tuple[_Block, ...]] = ContextVar("polars_spmd_default_engines", default=())
_is_inside_query = ContextVar("polars_spmd_is_inside_query", default=False)


@contextlib.contextmanager
def as_default(engine: _EngineT) -> Iterator[_EngineT]:
    """Calls without `engine=` get `engine`, in this context and in those copied from it."""
    block = _Block(engine, os.getpid(), polars_compat.callback_depth())
    with _selection_patch("select_engine"), _selection_patch("select_engine_in_methods"):
        _blocks.set((*_blocks.get(), block))
        try:
            yield engine
        finally:
            # Not by a token: a generator or a fixture may leave out of order, or in another task.
            block.engine = None
            _blocks.set(tuple(each for each in _blocks.get() if each.engine is not None))


def default_engine() -> pl.Engine | None:
    """That of the caller's innermost `as_default` block, unless the call is local work."""
    for block in reversed(_blocks.get()):
        if (engine := block.engine) is not None and block.process == os.getpid():
            is_callback = polars_compat.callback_depth() > block.callback_depth
            return None if is_callback or polars_compat.is_inside_eager_method() else engine
    return None


@functools.cache
def _selection_patch(name: str) -> Patch:
    def select_engine(engine: Any) -> Any:
        default = default_engine() if isinstance(engine, str) and engine == "auto" else None
        return patch.original(engine if default is None else default)

    patch = Patch(*polars_compat.owner_and_name(name), select_engine)
    return patch


@contextlib.contextmanager
def inside_query() -> Iterator[None]:
    """Marks the engine's own work, in which Polars may call the user's functions."""
    token, blocks = _is_inside_query.set(True), _blocks.set(())
    try:
        yield
    finally:
        _blocks.reset(blocks)
        _is_inside_query.reset(token)


def is_inside_query() -> bool:
    return _is_inside_query.get()


def is_local_work(engine: pl.Engine, optimizations: pl.QueryOptFlags) -> bool:
    """Whether the call comes from an eager method, or from a UDF or source that Polars runs."""
    if polars_compat.is_eager(optimizations):
        return True
    return polars_compat.get_engine_affinity_override() is engine and is_called_by_polars()


def is_called_by_polars() -> bool:
    # Python did not start the threads on which Polars calls UDFs and sources.
    thread = threading.current_thread()
    if isinstance(thread, threading._DummyThread | LoaderThread) or _is_inside_query.get():
        return True
    return polars_compat.is_inside_eager_method() or polars_compat.callback_depth() > 0
