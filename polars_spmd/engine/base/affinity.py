"""Under `pl.Config.set_engine_affinity(engine)`, separates queries from a rank's local work.

Polars then sends every `collect()` to the engine, also those that only one rank makes.
"""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar

import polars as pl

from polars_spmd.common import polars_compat

_is_inside_query = ContextVar("polars_spmd_is_inside_query", default=False)


@contextlib.contextmanager
def inside_query() -> Iterator[None]:
    """Marks the engine's own work, in which Polars may call the user's functions."""
    token = _is_inside_query.set(True)
    try:
        yield
    finally:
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
    is_on_polars_thread = isinstance(threading.current_thread(), threading._DummyThread)
    return is_on_polars_thread or _is_inside_query.get() or polars_compat.is_inside_eager_method()
