"""Lists what a scan reads or a sink may change, together with the commits that overlap it."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from polars_spmd.streaming.storage import paths
from polars_spmd.streaming.storage.credentials import CloudOptions
from polars_spmd.streaming.storage.local import LOCAL
from polars_spmd.streaming.storage.objects import ObjectStore, in_parallel
from polars_spmd.streaming.storage.paths import EVERYTHING, FOLDER, Pattern
from polars_spmd.streaming.storage.store import Listing, Store


@dataclass(frozen=True)
class ListedSource:
    """A file, a folder or a glob in a store."""

    store: Store
    path: str
    # What counts under `path`, if that is known to be a folder.
    pattern: Pattern | None = None

    @classmethod
    def of(cls, url: str, options: CloudOptions, *, glob: bool = False) -> "ListedSource | None":
        """`None` for a URL that no store stands for."""
        if (path := paths.local_path(url)) is not None:
            store: Store = LOCAL
            glob = glob and not os.path.isdir(path)
        elif found := ObjectStore.of(url, options):
            store, path = found
        else:
            return None
        is_prefix = store != LOCAL and url.endswith("/")
        plain = path, EVERYTHING if is_prefix else None
        path, pattern = (glob and paths.split_glob(path)) or plain
        return cls(store, _absolute(path) if store == LOCAL else store.resolve(path), pattern)


def _absolute(path: str) -> str:
    """Links stay, since pointing one elsewhere is a change to what is read."""
    return os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)


def list_sources(
    store: Store, sources: Iterable[ListedSource], *, stamps: bool = False
) -> tuple[Listing, list[ListedSource]]:
    """Also gives the sources, with a pattern for each that has turned out to be no file."""
    sources = list(sources)
    found = Listing({**store.stamps([each.path for each in sources if each.pattern is None])})
    slots: defaultdict[str, set[str]] = defaultdict(set)
    resolve = resolver(store)
    folders: list[tuple[str, Pattern]] = []
    for at, source in enumerate(sources):
        real = resolve(source.path)
        if source.pattern is None:
            slots[os.path.dirname(real)].add(paths.slot_of(os.path.basename(real)))
        if source.pattern is not None or source.path not in found.files:
            sources[at] = ListedSource(store, source.path, pattern := source.pattern or EVERYTHING)
            slots[real].add(FOLDER)
            folders.append((source.path, pattern))

    def list_folder(folder: tuple[str, Pattern]) -> Listing:
        with suppress(PermissionError):  # Then Polars cannot list it either.
            return store.list_folder(*folder, stamps=stamps)
        return Listing()

    for listing in (map if store == LOCAL else in_parallel)(list_folder, dict.fromkeys(folders)):
        found.add(listing)
    for folder in {above for each in list(slots) for above in paths.upwards(each)}:
        slots[folder].add(FOLDER)
    found.add(store.commits_at(slots))
    return found, sources


def resolver(store: Store) -> Callable[[str], str]:
    """`store.resolve` for many files, which looks at each folder only once."""
    resolve_folder = functools.cache(store.resolve)

    def resolve(path: str) -> str:
        if store != LOCAL or os.path.islink(path):
            return store.resolve(path)
        folder, name = os.path.split(path)
        return os.path.join(resolve_folder(folder), name)

    return resolve
