"""Makes a key for each write, equal on ranks that would write the same rows to one target."""

import glob
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from polars_spmd.collectives.algorithms.places import this_host
from polars_spmd.common import polars_compat
from polars_spmd.common.polars_compat import variant
from polars_spmd.common.secrets import identity_of, redacted
from polars_spmd.engine.agreement.values import hash_of
from polars_spmd.engine.duplicate_sinks.claims import Writes
from polars_spmd.engine.duplicate_sinks.plans import PlanContents, read_plan
from polars_spmd.engine.host.mounts import file_system_of
from polars_spmd.streaming.dsl.references import referenced
from polars_spmd.streaming.storage.paths import is_stream, local_path

_HOST_FILE_SYSTEMS = (
    *("apfs", "bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "hfs"),
    *("overlay", "ramfs", "tmpfs", "xfs", "zfs"),
)
# By device, since a plan may have thousands of paths.
_file_systems: dict[int, str] = {}


class _FileLocation(NamedTuple):
    """A real path or a URL, equal on two ranks only if it names the same file."""

    path: str
    # The host and device, unless other hosts can see the path too.
    disk: tuple[bytes, int] | None = None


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
        written = [_locate(target.path) for _, target in sinks]
    for (contents, target), location in zip(sinks, written, strict=False):
        with _tolerant():
            if (path := local_path(target.path)) is None or not is_stream(path):
                sources = [_state_of_source(each, written) for each in contents.sources]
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


def _locate(path: str) -> _FileLocation:
    if (local := local_path(path)) is None:
        return _FileLocation(identity_of(path.rstrip("/")))
    real = Path(os.path.realpath(os.path.expanduser(local)))
    nearest = next(each for each in (real, *real.parents) if each.exists())
    disk = None if _is_shared(nearest) else (this_host(), nearest.stat().st_dev)
    return _FileLocation(str(real), disk)


def _is_shared(path: Path) -> bool:
    if (device := path.stat().st_dev) not in _file_systems:
        _file_systems[device] = file_system_of(path)
    return _file_systems[device] not in ("", *_HOST_FILE_SYSTEMS)


def _state_of_source(path: str, targets: Sequence[_FileLocation]) -> object:
    """Changes when its files do, apart from those that the same call writes."""
    location = _locate(path)
    if local_path(path) is None:
        return location
    folders = tuple(each.path + os.sep for each in targets)
    matches = [location.path] if os.path.exists(location.path) else _matches(location.path)
    files = [
        (file, os.stat(file))
        for file in matches
        if os.path.isfile(file) and not (file + os.sep).startswith(folders)
    ]
    return location, [(file, stat.st_size, stat.st_mtime_ns) for file, stat in files]


def _matches(pattern: str) -> list[str]:
    return sorted(map(os.path.realpath, glob.glob(pattern, recursive=True)))
