"""Makes a key for each write, equal on ranks that would write the same rows to one target."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.common.polars_compat import variant
from polars_spmd.common.secrets import redacted
from polars_spmd.engine.agreement.values import hash_of
from polars_spmd.engine.duplicate_sinks.claims import Writes
from polars_spmd.engine.duplicate_sinks.locations import locate, state_of_source
from polars_spmd.engine.duplicate_sinks.plans import PlanContents, read_plan
from polars_spmd.streaming.dsl.references import referenced
from polars_spmd.streaming.storage.paths import is_stream, local_path


@dataclass(frozen=True)
class _WriteTarget:
    path: str
    # What else picks the files: the format, the server, or a function that names parts.
    details: object
    name: str = ""


def _tolerant() -> AbstractContextManager[None]:
    """What cannot be compared counts as different. If the call is wrong, Polars will say so."""
    return suppress(Exception, pl.exceptions.PanicException)


def of_call(method: str, frame: pl.LazyFrame, args: Sequence[Any], options: Any) -> Writes:
    """For a call of one of LazyFrame's `sink_` methods."""
    with _tolerant():
        if (target := _given_target(method, args, options)) and (contents := read_plan(frame)):
            return _keys([(contents, target)])
    return {}


def of_lazy_sinks(frames: Sequence[pl.LazyFrame]) -> Writes:
    sinks = []
    for frame in frames:
        with _tolerant():
            if (contents := read_plan(frame)) and (target := _lazy_target(contents.sink)):
                sinks.append((contents, target))
    return _keys(sinks)


def _keys(sinks: Sequence[tuple[PlanContents, _WriteTarget]]) -> Writes:
    """Only these hashes are sent, so no credentials are."""
    writes, written = {}, []
    with _tolerant():
        written = [locate(target.path) for _, target in sinks]
    for (contents, target), location in zip(sinks, written, strict=False):
        with _tolerant():
            if (path := local_path(target.path)) is None or not is_stream(path):
                sources = [state_of_source(each, written) for each in contents.sources]
                key = hash_of([location, target.details, contents.rows, sources])
                writes[key] = target.name or redacted(target.path)
    return writes


def _given_target(method: str, args: Sequence[Any], options: Any) -> _WriteTarget | None:
    given = args[0] if args else options.get("path", options.get("target"))
    if method == "sink_iceberg":
        return _iceberg_table(given, options.get("catalog"))
    naming, storage = None, options.get("storage_options")
    if isinstance(given, pl.PartitionBy):
        parts = polars_compat.partition_options(given)
        given, naming = parts.base_path, parts.file_path_provider
    elif hasattr(given, "table_uri"):
        given, storage = given.table_uri, given._storage_options
    if not isinstance(given, str | os.PathLike):
        return None
    return _WriteTarget(os.fspath(given), [method, _servers((storage or {}).items()), naming])


def _lazy_target(payload: Any) -> _WriteTarget | None:
    kind, options = variant(payload)
    if kind not in ("File", "Partitioned"):
        return None
    cloud = options["unified_sink_args"]["cloud_options"] or {}
    _, settings = variant(cloud.get("config") or "")
    _, naming = variant(options.get("file_path_provider") or "")
    details = [
        variant(options["file_format"])[0],
        _servers(settings if isinstance(settings, list) else ()),
        [*referenced(bytes(naming)).values()] if isinstance(naming, bytes | list) else naming,
    ]
    return _WriteTarget(options["target" if kind == "File" else "base_path"]["inner"], details)


def _iceberg_table(table: Any, catalog: Any) -> _WriteTarget:
    if not isinstance(table, str):
        return _WriteTarget(table.location(), "sink_iceberg")
    properties: Mapping[str, str] = getattr(catalog, "properties", {})
    warehouse = properties.get("warehouse", "")
    # A warehouse that is only a name is the same on every host.
    path = warehouse if "/" in warehouse else f"iceberg://{warehouse}"
    server = redacted(properties.get("uri", ""))
    return _WriteTarget(path, [getattr(catalog, "name", catalog), server, table], name=table)


def _servers(storage_options: Iterable[tuple[str, Any]]) -> list[Any]:
    """One URL can name different objects on different servers."""
    return sorted(
        value
        for name, value in storage_options
        if "endpoint" in name.lower() or name.lower().replace("_", "").endswith("accountname")
    )
