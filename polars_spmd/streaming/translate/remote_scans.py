"""Lists a query's scans of object storage on one rank, and checks that others see the same."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from polars_spmd.common import polars_compat
from polars_spmd.common.dtypes import has_categories
from polars_spmd.common.errors import CollectiveMismatchError
from polars_spmd.common.secrets import redacted
from polars_spmd.common.text import escaped
from polars_spmd.streaming.dsl.references import referenced
from polars_spmd.streaming.dsl.steps import Step
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.scans.files import File
from polars_spmd.streaming.scans.listing import ListedScan
from polars_spmd.streaming.scans.metadata_cache import keep_listing, last_listing
from polars_spmd.streaming.storage.credentials import CloudOptions
from polars_spmd.streaming.storage.leases import Check
from polars_spmd.streaming.storage.objects import (
    ObjectStore,
    in_background,
    in_parallel,
    is_object_url,
)
from polars_spmd.streaming.storage.scan_sources import format_of, options_of
from polars_spmd.streaming.storage.snapshot import (
    InputFile,
    Snapshot,
    changed,
    current_version,
    on_one_version,
)
from polars_spmd.streaming.translate import scan_options, scans
from polars_spmd.streaming.translate.scan_frames import scan_of

_BYTES_PER_OBJECT = 512


def is_remote(scan: Mapping[str, Any]) -> bool:
    """Whether a serialised scan reads only files in object storage, by URLs without secrets."""
    urls = scan_options.named_paths(scan)
    is_table = format_of(scan) == "PythonDataset"
    return bool(urls) and not is_table and all(is_object_url(e) and redacted(e) == e for e in urls)


def is_remote_step(step: Step) -> bool:
    return step.known and step.kind == "Scan" and is_remote(step.fields)


class Guess(NamedTuple):
    """What an earlier query with the same scans has found, while one listing checks it."""

    listed: list[ListedScan]
    is_current: Future[bool]


def guess(steps: Sequence[Step]) -> Guess | None:
    if not (question := _question(steps)) or not (last := last_listing(question)):
        return None
    version, listed = last

    def is_current() -> bool:
        if current_version([step.fields for step in steps]) == version:
            return True
        keep_listing(question, None, 0)
        return False

    return Guess(list(listed), in_background(is_current))


def resolve(steps: Sequence[Step], check: Check) -> list[ListedScan]:
    """All at once, since each takes several round trips."""
    if (earlier := guess(steps)) and earlier.is_current.result():
        return earlier.listed

    def list_all(snapshot: Snapshot) -> tuple[Snapshot, list[ListedScan]]:
        snapshot.add_scans([step.fields for step in steps])
        snapshot.raise_error()
        return snapshot, in_parallel(lambda step: _listed(step, snapshot), steps)

    snapshot, found = on_one_version(list_all, lambda: Snapshot(check))
    # A Categorical type keeps all the categories that the process has seen.
    is_plain = not any(has_categories(dtype) for each in found for dtype in each.schema.values())
    if is_plain and (question := _question(steps)) and (version := snapshot.version):
        size = _BYTES_PER_OBJECT * sum(len(each.urls) for each in found)
        keep_listing(question, (version, [replace(each, scan=None) for each in found]), size)
    return found


def _question(steps: Sequence[Step]) -> object:
    """What decides the scans' files and schemas, beside the objects. `None` if a function does."""
    scans = [step.fields | {"unified_scan_args": _without_access(step)} for step in steps]
    encoded = msgspec.msgpack.encode(scans)
    return None if referenced(encoded) else (encoded, polars_compat.extension_types)


def _without_access(step: Step) -> dict[str, Any]:
    return {**step.fields["unified_scan_args"], "cloud_options": None}


def _listed(step: Step, snapshot: Snapshot) -> ListedScan:
    """Polars says which of the snapshot's objects the scan reads, and in which order."""
    options = options_of(step.fields)
    named = snapshot.named_by(step.fields)
    with scans.explaining_errors(step):
        scan = scan_of(step, [File.listed(e.url, e.stamp, options) for e in named])
        try:
            table = scans.table_of(step, lambda: scan)
        except Unsupported:
            return ListedScan()
    urls = [file.path for file in table.files()]
    found = {(each.store, each.path): each.stamp for each in snapshot.files_of(step.fields, urls)}
    places = _locations(urls, options)
    stamps = [found[place] for place in places]
    servers = {store.root: store.server for store in {store for store, _ in places}}
    hive_values = table.hive_table if table.hive_table.width else None
    return ListedScan(urls, stamps, table.schema, hive_values, servers, scan)


def input_files(step: Step, *, is_adopted: bool) -> list[InputFile]:
    """Those of a listed scan, with this rank's credentials.

    If the listing `is_adopted` from rank 0, that checks the objects on its own server.
    """
    listed: ListedScan = step.resolution
    places = _locations(listed.urls, options_of(step.fields))
    stores = {store for store, _ in places} if is_adopted else ()
    shared = {store for store in stores if store.server == listed.servers[store.root]}
    kind = format_of(step.fields)
    return [
        InputFile(store, path, stamp, kind, is_delegated=store in shared)
        for (store, path), stamp in zip(places, listed.stamps, strict=True)
    ]


def require_same_objects(files: Sequence[InputFile], rank: int) -> None:
    """A rank's options may name another server, with other objects under the same URLs."""
    if file := changed(each for each in files if not each.is_delegated):
        raise CollectiveMismatchError(
            f"the object {escaped(file.url)} is missing or has another ETag on rank {rank} than "
            "on rank 0. All ranks must use the same store"
        )


def _locations(urls: Sequence[str], options: CloudOptions) -> list[tuple[ObjectStore, str]]:
    return list(filter(None, (ObjectStore.of(url, options) for url in urls)))
