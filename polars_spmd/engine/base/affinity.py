"""Under `pl.Config.set_engine_affinity(engine)`, tells queries from one rank's own work.

Polars then sends every `collect()` to the engine, also those that only one rank makes.
"""

import contextlib
import inspect
import threading
from collections.abc import Iterator
from contextvars import ContextVar

import polars as pl
from polars.lazyframe.engine_config import get_engine_affinity_override

_EAGER_MODULES = ("polars.dataframe.", "polars.series.")

_is_inside_query = ContextVar("polars_spmd_is_inside_query", default=False)


@contextlib.contextmanager
def inside_query() -> Iterator[None]:
    """Marks the engine's own work, in which Polars may call the user's functions."""
    token = _is_inside_query.set(True)
    try:
        yield
    finally:
        _is_inside_query.reset(token)


def is_local_work(engine: pl.Engine, optimizations: pl.QueryOptFlags) -> bool:
    """Whether the call comes from an eager method, or from a UDF or source that Polars runs."""
    if optimizations._pyoptflags.eager:
        return True
    return get_engine_affinity_override() is engine and is_called_by_polars()


def is_called_by_polars() -> bool:
    # Python did not start the threads on which Polars calls UDFs and sources.
    is_on_polars_thread = isinstance(threading.current_thread(), threading._DummyThread)
    return is_on_polars_thread or _is_inside_query.get() or _is_inside_eager_method()


def _is_inside_eager_method() -> bool:
    """A few, such as `describe` and `sql`, collect without the flag that marks eager work."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_EAGER_MODULES):
            return True
        if not module.startswith(("polars.", "polars_spmd.")):
            return False
        frame = frame.f_back
    return False
