"""Detects changes to a query's input files between its planning and its end."""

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
from polars_spmd.common.polars_compat import variant
from polars_spmd.common.secrets import redacted
from polars_spmd.streaming.storage.credentials import CloudOptions
from polars_spmd.streaming.storage.leases import Check, polling
from polars_spmd.streaming.storage.objects import in_parallel
from polars_spmd.streaming.storage.participant import holders_in_the_way
from polars_spmd.streaming.storage.paths import as_scanned
from polars_spmd.streaming.storage.recovery import Recovery
from polars_spmd.streaming.storage.sources import ListedSource, list_sources
from polars_spmd.streaming.storage.store import Stamp, Store, is_unchanged

T = TypeVar("T")

_WEB = ("http://", "https://")
_WEB_RETRY = {"max_retries": 2, "retry_timeout": timedelta(seconds=5)}
# Text is fetched whole, with one request.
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

    @property
    def url(self) -> str:
        return self.store.url(self.path)


class Snapshot:
    """The versions of a query's input files, once no commit to them is under way.

    Take it before Polars looks at the files, ask `is_final` after, and `verify` at the end.
    """

    def __init__(self, check: Check = lambda: None) -> None:
        self._check = check
        self._files: dict[tuple[Store, str], InputFile] = {}
        self._on_web: dict[str, InputFile] = {}
        # For each scan of folders or globs: where it looks, and the paths that were there.
        self._listings: list[tuple[Store, list[ListedSource], set[str]]] = []
        self._seen: set[str] = set()
        self._error: Exception | None = None
        self._has_staging = False

    def add_scan(self, scan: Mapping[str, Any]) -> None:
        """Wait for, or recover, the commits to the files of a serialised scan, and note those.

        An error waits for `raise_error`, since the query may not have its ID yet.
        """
        urls = [as_scanned(each["inner"]) for each in scan["sources"].get("Paths", ())]
        shared, kind = scan["unified_scan_args"], variant(scan["scan_type"])[0]
        key = repr((urls, shared["glob"], shared["cloud_options"], kind))
        if key in self._seen or kind == "PythonDataset" or self._error:
            return
        self._seen.add(key)
        try:
            options = CloudOptions.from_polars(shared["cloud_options"])
            for store, sources in _by_store(urls, options, glob=shared["glob"]).items():
                self._add(store, sources, kind)
            if kind in _READ_IN_RANGES:
                servers = WebServers(options)
                on_web = [e for e in urls if e.startswith(_WEB) and not ListedSource.of(e, options)]
                for url, stamp in servers.stamps(on_web).items():
                    self._on_web.setdefault(url, InputFile(servers, url, stamp, kind))
        except Exception as error:
            self._error = error

    def _add(self, store: Store, sources: list[ListedSource], kind: str) -> None:
        recovery = Recovery(self._check)
        for _ in polling(self._check, store.url(sources[0].path)):
            listing, known = list_sources(store, sources, stamps=True)
            if not recovery.settle(listing.targets, holders_in_the_way):
                break
        recovery.recover_dead(listing.targets)
        recovery.sweep(listing)
        self._has_staging |= bool(listing.staging_areas)
        for path, stamp in listing.files.items():
            self._files.setdefault((store, path), InputFile(store, path, stamp, kind))
        if any(each.pattern is not None for each in known):
            self._listings.append((store, known, set(listing.files)))

    def raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    def is_final(self, attempt: int, *, has_failed: bool = False) -> bool:
        """Whether what Polars has listed since is one version. If not, take a new snapshot.

        After `has_failed`, whether the cause is other than a change to the folders.
        """
        for store, sources, paths in self._listings:
            listing, _ = list_sources(store, sources)
            if any(map(holders_in_the_way, listing.targets)):
                if attempt < _ATTEMPTS:
                    return False
                raise SPMDError(
                    f"another job was committing to {store.url(sources[0].path)} while its files "
                    "were listed, so they may be of two versions. Run the query again"
                )
            # Other programs may add files all the time, and staged ones come and go.
            has_staging = has_failed and bool(listing.staging_areas or self._has_staging)
            may_have_changed = has_staging or listing.files.keys() != paths
            if may_have_changed and attempt < _ATTEMPTS_WITHOUT_COMMIT:
                return False
        return True

    @property
    def files(self) -> list[InputFile]:
        return [*self._files.values(), *self._on_web.values()]

    def files_of(self, scan: Mapping[str, Any], urls: Sequence[str]) -> list[InputFile]:
        """Those that Polars has found for the scan."""
        kind = variant(scan["scan_type"])[0]
        options = CloudOptions.from_polars(scan["unified_scan_args"]["cloud_options"])
        found = [self._on_web[url] for url in urls if url in self._on_web]
        for store, sources in _by_store(urls, options, glob=False).items():
            paths = [each.path for each in sources]
            late = store.stamps([path for path in paths if (store, path) not in self._files])
            for path in paths:
                known = self._files.get((store, path))
                found.append(InputFile(store, path, known.stamp if known else late.get(path), kind))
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


def verify(files: Iterable[InputFile]) -> None:
    """Raise if any has changed, since the rows that were read may then be of two versions."""
    by_store = defaultdict(list)
    for file in files:
        by_store[file.store].append(file)
    for store, own in by_store.items():
        stamps = store.stamps({file.path for file in own})
        for file in own:
            if not is_unchanged(file.stamp, stamps.get(file.path)):
                raise SPMDError(
                    f"the file {redacted(file.url)} was changed, replaced or removed while the "
                    "query read it, so its rows may be of two versions. Run the query again"
                )


def _by_store(
    urls: Iterable[str], options: CloudOptions, *, glob: bool
) -> dict[Store, list[ListedSource]]:
    found = defaultdict(list)
    for source in filter(None, (ListedSource.of(url, options, glob=glob) for url in urls)):
        found[source.store].append(source)
    return found
