"""Finds in a serialised scan where its files are, and the credentials for them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from polars_spmd.common.polars_compat import variant
from polars_spmd.streaming.storage.credentials import CloudOptions
from polars_spmd.streaming.storage.paths import as_scanned
from polars_spmd.streaming.storage.sources import ListedSource
from polars_spmd.streaming.storage.store import Store

# Scans of one store and format, with the same credentials, share the search for commits.
_Groups = dict[tuple[Store, str, str], list[ListedSource]]


def grouped(scans: Iterable[Mapping[str, Any]]) -> _Groups:
    groups: _Groups = defaultdict(list)
    for scan in scans:
        shared = scan["unified_scan_args"]
        by_store = sources_by_store(urls_of(scan), options_of(scan), glob=shared["glob"])
        for store, sources in by_store.items():
            groups[store, format_of(scan), repr(shared["cloud_options"])] += sources
    return groups


def format_of(scan: Mapping[str, Any]) -> str:
    return variant(scan["scan_type"])[0]


def options_of(scan: Mapping[str, Any]) -> CloudOptions:
    return CloudOptions.from_polars(scan["unified_scan_args"]["cloud_options"])


def urls_of(scan: Mapping[str, Any]) -> list[str]:
    return [as_scanned(each["inner"]) for each in scan["sources"].get("Paths", ())]


def sources_by_store(
    urls: Iterable[str], options: CloudOptions, *, glob: bool
) -> dict[Store, list[ListedSource]]:
    found = defaultdict(list)
    for source in filter(None, (ListedSource.of(url, options, glob=glob) for url in urls)):
        found[source.store].append(source)
    return found
