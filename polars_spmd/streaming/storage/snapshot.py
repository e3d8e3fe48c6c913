"""Detects changes to a query's input files between its planning and its end."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import obstore
from obstore.exceptions import BaseError
from polars.exceptions import PolarsError

from polars_spmd.common.errors import SPMDError
from polars_spmd.common.secrets import redacted
from polars_spmd.streaming.storage.credentials import CloudOptions
from polars_spmd.streaming.storage.leases import Check, polling
from polars_spmd.streaming.storage.objects import ObjectStore, in_parallel, is_object_url
from polars_spmd.streaming.storage.participant import holders_in_the_way
from polars_spmd.streaming.storage.recovery import Recovery
from polars_spmd.streaming.storage.scan_sources import (
    format_of,
    grouped,
    options_of,
    sources_by_store,
    urls_of,
)
from polars_spmd.streaming.storage.sources import ListedSource, list_at_once, list_sources
from polars_spmd.streaming.storage.store import Listing, Stamp, Store, is_unchanged

T = TypeVar("T")

_WEB = ("http://", "https://")
_WEB_RETRY = {"max_retries": 2, "retry_timeout": timedelta(seconds=5)}
# From a web server text is fetched whole, with one request.
_READ_IN_RANGES = ("Parquet", "Ipc")
_ATTEMPTS = 50
_ATTEMPTS_WITHOUT_COMMIT = 3


@dataclass(frozen=True, eq=False)
class WebServers:
    """Gives the sizes and ETags of files on HTTP servers. Its paths are URLs."""

    options: CloudOptions

    def url(self, path: str) -> str:
        return path

    def stamps(self, paths: Collection[str]) -> dict[str, Stamp]:
        return {url: stamp for url, stamp in in_parallel(self._stamp, paths) if stamp}

    def _stamp(self, url: str) -> tuple[str, Stamp | None]:
        with suppress(BaseError, OSError, ValueError):  # Polars reports what stops a read.
            client = {"allow_http": "true", "default_headers": self.options.headers}
            arguments: dict[str, Any] = {"client_options": client, "retry_config": _WEB_RETRY}
            meta = obstore.head(obstore.store.HTTPStore.from_url(url, **arguments), "")
            return url, Stamp(meta["size"], meta["e_tag"] or str(meta["last_modified"]))
        return url, None


class InputFile(NamedTuple):
    """A file that a query reads, with the version that it had when it was listed."""

    store: Store | WebServers
    path: str
    # `None` for one that was missing.
    stamp: Stamp | None
    # Polars' name for it, such as "Parquet".
    format: str
    # Whether another rank, which uses the same server, checks it for this one.
    is_delegated: bool = False

    @property
    def url(self) -> str:
        return self.store.url(self.path)


class Snapshot:
    """The versions of a query's input files, once no commit to them is under way.

    Take it before Polars looks at the files, ask `is_final` after, and `changed` at the end.
    """

    def __init__(self, check: Check = lambda: None) -> None:
        self._check = check
        self._files: dict[tuple[Store, str], InputFile] = {}
        self._on_web: dict[str, InputFile] = {}
        # For each group of scans: where they look, and what was there.
        self._listings: list[tuple[Store, list[ListedSource], Listing]] = []
        self._is_steady = True
        self._seen: set[str] = set()
        self._error: Exception | None = None
        self._has_staging = False

    def add_scan(self, scan: Mapping[str, Any]) -> None:
        self.add_scans([scan])

    def add_scans(self, scans: Iterable[Mapping[str, Any]]) -> None:
        """Wait for, or recover, the commits to the files of serialised scans, and note those.

        An error waits for `raise_error`, since the query may not have its ID yet.
        """
        if self._error:
            return
        try:
            new = [scan for scan in scans if self._is_new(scan)]
            for scan in new:
                self._add_web(scan)
            groups = grouped(new)
            settled = in_parallel(lambda key: self._settled(key[0], groups[key]), groups)
        except Exception as error:
            self._error = error
            return
        for (store, kind, _), (listing, known) in zip(groups, settled, strict=True):
            self._has_staging |= bool(listing.staging_areas)
            for path, stamp in listing.files.items():
                self._files.setdefault((store, path), InputFile(store, path, stamp, kind))
            self._listings.append((store, known, listing))

    def _is_new(self, scan: Mapping[str, Any]) -> bool:
        shared, kind = scan["unified_scan_args"], format_of(scan)
        key = repr((urls_of(scan), shared["glob"], shared["cloud_options"], kind))
        is_new = key not in self._seen and kind != "PythonDataset"
        self._seen.add(key)
        return is_new

    def _add_web(self, scan: Mapping[str, Any]) -> None:
        urls = [url for url in urls_of(scan) if url.startswith(_WEB) and not is_object_url(url)]
        if urls and (kind := format_of(scan)) in _READ_IN_RANGES:
            servers = WebServers(options_of(scan))
            for url, stamp in servers.stamps(urls).items():
                self._on_web.setdefault(url, InputFile(servers, url, stamp, kind))

    def _settled(
        self, store: Store, sources: list[ListedSource]
    ) -> tuple[Listing, list[ListedSource]]:
        recovery = Recovery(self._check)
        for _ in polling(self._check, store.url(sources[0].path)):
            listing, known = list_sources(store, sources, stamps=True)
            if not recovery.settle(listing.targets, holders_in_the_way):
                break
        recovery.recover_dead(listing.targets)
        recovery.sweep(listing)
        return listing, known

    def adopt(self, files: Iterable[InputFile]) -> None:
        """Note objects that another snapshot has listed, perhaps on another rank."""
        for file in files:
            assert isinstance(file.store, Store)
            self._files[file.store, file.path] = file

    def raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    def is_final(self, attempt: int, *, has_failed: bool = False) -> bool:
        """Whether what Polars has listed since is one version. If not, take a new snapshot.

        After `has_failed`, whether the cause is other than a change to the folders.
        """
        for store, sources, first in self._listings:
            if all(each.pattern is None for each in sources):
                continue
            listing, _ = list_sources(store, sources)
            self._is_steady &= listing == first
            if any(map(holders_in_the_way, listing.targets)):
                if attempt < _ATTEMPTS:
                    return False
                raise SPMDError(
                    f"another job was committing to {store.url(sources[0].path)} while its files "
                    "were listed, so they may be of two versions. Run the query again"
                )
            # Other programs may add files all the time, and staged ones come and go.
            has_staging = has_failed and bool(listing.staging_areas or self._has_staging)
            may_have_changed = has_staging or listing.files.keys() != first.files.keys()
            if may_have_changed and attempt < _ATTEMPTS_WITHOUT_COMMIT:
                return False
        return True

    @property
    def version(self) -> bytes | None:
        """Of objects, once it `is_final`: what `current_version` gives while they stay the same."""
        listings = [(store, listing) for store, _, listing in self._listings]
        return _version_of(listings) if self._is_steady else None

    @property
    def files(self) -> list[InputFile]:
        return [*self._files.values(), *self._on_web.values()]

    def named_by(self, scan: Mapping[str, Any]) -> list[InputFile]:
        """The files of a scan that names each of them, and finds them all. Of another, none."""
        shared, options = scan["unified_scan_args"], options_of(scan)
        found = []
        for url in urls_of(scan):
            source = ListedSource.of(url, options, glob=shared["glob"])
            if source is None or source.pattern or (source.store, source.path) not in self._files:
                return []
            found.append(self._files[source.store, source.path])
        return found

    def files_of(self, scan: Mapping[str, Any], urls: Sequence[str]) -> list[InputFile]:
        """Those that Polars has found for the scan."""
        kind, options = format_of(scan), options_of(scan)
        found = [self._on_web[url] for url in urls if url in self._on_web]
        for store, sources in sources_by_store(urls, options, glob=False).items():
            paths = [each.path for each in sources]
            late = store.stamps([path for path in paths if (store, path) not in self._files])
            for path in paths:
                file = self._files.get((store, path)) or InputFile(
                    store, path, late.get(path), kind
                )
                found.append(file._replace(store=store, format=kind))
        return found


def on_one_version(resolve: Callable[[Snapshot], T], take: Callable[[], Snapshot]) -> T:
    """What `resolve` gives for a new snapshot, in a time in which its folders have not changed."""
    attempt = 0
    while True:
        snapshot, attempt = take(), attempt + 1
        try:
            resolved = resolve(snapshot)
        except (OSError, PolarsError):
            snapshot.raise_error()
            if snapshot.is_final(attempt, has_failed=True):
                raise
        else:
            if snapshot.is_final(attempt):
                return resolved


def current_version(scans: Iterable[Mapping[str, Any]]) -> bytes | None:
    """Of the objects that serialised scans may read, in one round trip. `None` during a commit."""
    groups = grouped(scans)
    with suppress(OSError):  # A snapshot reports it.
        found = in_parallel(lambda key: (key[0], list_at_once(key[0], groups[key])), groups)
        return _version_of(found)
    return None


def _version_of(listings: Iterable[tuple[Store, Listing | None]]) -> bytes | None:
    objects = set()
    for store, listing in listings:
        if listing is None or listing.targets or not isinstance(store, ObjectStore):
            return None
        place = store.root, store.server
        objects |= {(place, *each) for each in (listing.files | listing.others).items()}
    return hashlib.blake2b(ascii(sorted(objects)).encode()).digest()


def changed(files: Iterable[InputFile]) -> InputFile | None:
    """One that is no longer as it was listed, so that its rows may be of two versions."""
    by_store = defaultdict(list)
    for file in files:
        # Credentials may cover only the files of their own scan.
        by_store[file.store, _access_to(file.store)].append(file)

    def first_in(own: list[InputFile]) -> InputFile | None:
        stamps = own[0].store.stamps({file.path for file in own})
        return next((e for e in own if not is_unchanged(e.stamp, stamps.get(e.path))), None)

    return next(filter(None, in_parallel(first_in, by_store.values())), None)


def changed_error(url: str) -> SPMDError:
    return SPMDError(
        f"the file {redacted(url)} was changed, replaced or removed while the query read it, "
        "so its rows may be of two versions. Run the query again"
    )


def _access_to(store: Store | WebServers) -> CloudOptions | None:
    return store.options if isinstance(store, ObjectStore) else None
