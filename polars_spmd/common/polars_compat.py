"""Holds everything that depends on Polars' version or on its private names.

Each name is looked up on first use, so a Polars that lacks one still lets this package be
imported. Write `polars_compat.name`: importing a name of `INTERNALS` would look it up at once.
"""

import functools
import inspect
import operator
import pickle
import pkgutil
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import cloudpickle
import polars as pl

from polars_spmd.common.errors import SPMDError
from polars_spmd.common.patches import Patch

if TYPE_CHECKING:
    from polars._utils.various import display_dot_graph as display_dot_graph
    from polars._utils.wrap import wrap_df as wrap_df
    from polars._utils.wrap import wrap_ldf as wrap_ldf
    from polars.io.partition import SinkedPath as SinkedPath
    from polars.lazyframe.query_result import QueryResult as QueryResult

try:  # A base class is needed at import, and this one serves only `isinstance`.
    from polars.lazyframe.in_process import InProcessQuery as InProcessQuery
except ImportError:
    InProcessQuery = object  # type: ignore[assignment, misc]

# Search for this name to find the workarounds for the faults of Polars 1.
IS_POLARS_1 = pl.__version__.startswith("1.")

# The attributes of this module that come from Polars' internal modules.
INTERNALS = {
    "AutoInit": "io.cloud.credential_provider._builder:AutoInit",
    "CredentialProviderBuilder": "io.cloud.credential_provider._builder:CredentialProviderBuilder",
    "DeltaDataset": "io.delta._dataset:DeltaDataset",
    "GeventDataFrameResult": "_utils.async_:_GeventDataFrameResult",
    "NoPickleOption": "io.cloud._utils:NoPickleOption",
    "PyDataFrame": "_plr:PyDataFrame",
    "PySeries": "_plr:PySeries",
    "SinkedPath": "io.partition:SinkedPath",
    "SinkedPathsCallbackArgs": "io.partition:SinkedPathsCallbackArgs",
    "display_dot_graph": "_utils.various:display_dot_graph",
    "exact_iceberg_filter": "io.iceberg._delete:_exact_filter",
    "extension_types": "datatypes.extension:_REGISTRY",
    "find_stacklevel": "_warnings:find_stacklevel",
    "get_engine_affinity_override": "lazyframe.engine_config:get_engine_affinity_override",
    "get_runtime_repr": "_cpu_check:get_runtime_repr",
    "iceberg_filter_as_expression": "io.iceberg._delete:_filter_predicate",
    "resolve_catalog": "io.iceberg._catalog_resolver:resolve_catalog",
    "row_encode": "functions:_row_encode",
    # Each of these modules has imported the function by name.
    "select_engine": "functions.lazy:_select_engine",
    "select_engine_in_methods": "lazyframe.frame:_select_engine",
    "storage_keys_of_polars": "io.cloud._utils:POLARS_STORAGE_CONFIG_KEYS",
    "wrap_df": "_utils.wrap:wrap_df",
    "wrap_ldf": "_utils.wrap:wrap_ldf",
    "wrap_s": "_utils.wrap:wrap_s",
}


def _missing(name: str) -> SPMDError:
    return SPMDError(
        f"polars_spmd needs {name}, which Polars {pl.__version__} does not have. "
        "Upgrade polars-spmd, or install a version of Polars that it was tested with"
    )


def __getattr__(name: str) -> Any:
    if name not in INTERNALS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    path = f"polars.{INTERNALS[name]}"
    try:
        return globals().setdefault(name, pkgutil.resolve_name(path))
    except (ImportError, AttributeError) as error:
        raise _missing(path) from error


def owner_and_name(name: str) -> tuple[object, str]:
    """The module and attribute to set, to replace one of `INTERNALS` inside Polars."""
    __getattr__(name)
    module, _, attribute = INTERNALS[name].partition(":")
    return pkgutil.resolve_name(f"polars.{module}"), attribute


def _attribute(owner: object, path: str) -> Any:
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError as error:
        raise _missing(f"{type(owner).__name__}.{path}") from error


def _getter(path: str) -> Callable[[Any], Any]:
    return lambda owner: _attribute(owner, path)


def _method(path: str) -> Callable[..., Any]:
    return lambda owner, *args: _attribute(owner, path)(*args)


unwrap_df = _getter("_df")
unwrap_ldf = _getter("_ldf")
unwrap_sql_context = _getter("_ctxt")
is_eager = _getter("_pyoptflags.eager")
partition_options = _getter("_pl_partition_by")
describe_plan = _method("_ldf.describe_plan")
serialize_binary = _method("_ldf.serialize_binary")
sink_batches = _method("_ldf.sink_batches")
murmur3 = _method("_mm3_hash")


def is_connection_factory(target: Any) -> bool:
    """Whether it is the function that a `pl.scan_database` connects with, as Polars wraps it."""
    return str(getattr(target, "__module__", "")).startswith("polars.io.database.")


def visit(frame: pl.LazyFrame, optimizations: pl.QueryOptFlags | None = None) -> Any:
    """Polars' `NodeTraverser` of the optimised plan, which is not run.

    Polars' own `visit` keeps the GIL, and so deadlocks when its threads call Python, as for a Delta
    table or a credential provider. `collect` releases it, and shows the plan before it runs it.
    """
    plan, shown = unwrap_ldf(frame), []
    if optimizations is not None:
        plan = _attribute(plan, "with_optimizations")(_attribute(optimizations, "_pyoptflags"))

    def take(traverser: Any, *_: object) -> None:
        shown.append(traverser)
        raise InterruptedError

    try:
        plan.collect("in-memory", take)
    except pl.exceptions.ComputeError:
        if not shown:
            raise
    return shown.pop()


@functools.wraps(pl.LazyFrame.collect_schema)
def _collect_schema(self: pl.LazyFrame) -> pl.Schema:
    clone = self.clone()
    schema: pl.Schema = schemas_from_clones.original(clone)
    self._ldf = clone._ldf  # It holds the resolved plan, which makes the next call quick.
    return schema


# Only `collect_schema` takes a LazyFrame's write lock. Other methods wait for that lock without
# releasing the GIL, which its holder needs to call a plan's Python functions or to serialise it.
# So threads that share a LazyFrame can deadlock, unless the lock is that of a private clone.
schemas_from_clones = Patch(pl.LazyFrame, "collect_schema", _collect_schema)


def set_gevent_result(result: object, value: pl.DataFrame | list[pl.DataFrame] | Exception) -> None:
    """Complete a `GeventDataFrameResult`, from any thread."""
    if isinstance(value, list):
        _attribute(result, "_callback_all")(list(map(unwrap_df, value)))
    else:
        unwrapped = unwrap_df(value) if isinstance(value, pl.DataFrame) else value
        _attribute(result, "_callback")(unwrapped)


def provider_settings(provider: object) -> tuple[dict[str, str], bool]:
    """The storage options of a credential provider's AWS profile, and whether it can be called."""
    if not isinstance(provider, pl.CredentialProviderAWS):
        return {}, True
    options = _attribute(provider, "_storage_update_options")()
    return options, _attribute(provider, "_can_use_as_provider")()


_CALLS_BACK = re.compile(
    r"\.lazyframe\.engine:|\.io\.plugins:|[:.](map_|collect_schema|pipe_with_schema|profile)"
)


def _callers() -> Iterator[tuple[str, str]]:
    """The module and qualified name of each function on the stack, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_qualname
        frame = frame.f_back


def is_inside_sink_delta() -> bool:
    return (pl.LazyFrame.__module__, "LazyFrame.sink_delta") in _callers()


def is_inside_describe() -> bool:
    return (pl.LazyFrame.__module__, "LazyFrame.describe") in _callers()


def is_inside_eager_method() -> bool:
    """A few, such as `describe` and `sql`, collect without the flag that marks eager work."""
    for module, _ in _callers():
        if module.startswith(("polars.dataframe.", "polars.series.", "polars.io.csv.")):
            return True
        if not module.startswith(("polars.", "polars_spmd.")):
            break
    return False


def callback_depth() -> int:
    """Rises when Polars calls a UDF or a source on this thread.

    It does not for `pipe`, or for an argument that Polars iterates over.
    """
    return sum(
        module.startswith("polars.") and _CALLS_BACK.search(f"{module}:{name}") is not None
        for module, name in _callers()
    )


class _DumpsPatch:
    """Replaces a module's `dumps`, which Polars looks up on each use, for chosen threads."""

    def __init__(self, module: object) -> None:
        self._patch = Patch(module, "dumps", self._dumps)
        self._by_thread: dict[int, tuple[Callable[[Any], bytes], Callable[[Any], bool]]] = {}

    def _dumps(self, obj: Any, *args: Any, **kwargs: Any) -> Any:
        if patch := self._by_thread.get(threading.get_ident()):
            dumps, applies_to = patch
            if applies_to(obj):
                return dumps(obj)
        return self._patch.original(obj, *args, **kwargs)

    @contextmanager
    def on_this_thread(
        self, dumps: Callable[[Any], bytes], applies_to: Callable[[Any], bool] = lambda _: True
    ) -> Iterator[None]:
        self._by_thread[threading.get_ident()] = dumps, applies_to
        try:
            with self._patch:
                yield
        finally:
            del self._by_thread[threading.get_ident()]


# Polars has no hook for how it pickles a plan's objects. It tries `pickle`, then `cloudpickle`.
patch_pickle = _DumpsPatch(pickle).on_this_thread
patch_cloudpickle = _DumpsPatch(cloudpickle).on_this_thread


def variant(value: Any) -> tuple[str, Any]:
    """The name and contents of a serialised Rust enum."""
    if isinstance(value, str):
        return value, None
    ((name, contents),) = value.items()
    return name, contents
