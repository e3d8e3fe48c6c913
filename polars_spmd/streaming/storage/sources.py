"""Lists what a scan reads or a sink may change, together with the commits that overlap it."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from polars_spmd.streaming.storage.credentials import CloudOptions
from polars_spmd.streaming.storage.local import LOCAL
from polars_spmd.streaming.storage.objects import ObjectStore
from polars_spmd.streaming.storage.paths import FOLDER, local_path, slot_of, upwards
from polars_spmd.streaming.storage.patterns import EVERYTHING, Pattern, split_glob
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
        if (path := local_path(url)) is not None:
            store: Store = LOCAL
            glob = glob and not os.path.isdir(path)
        elif found := ObjectStore.of(url, options):
            store, path = found
        else:
            return None
        path, pattern = (glob and split_glob(path)) or (path, None)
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
    resolve = Resolver(store)
    for at, source in enumerate(sources):
        real = resolve(source.path)
        if source.pattern is None:
            slots[os.path.dirname(real)].add(slot_of(os.path.basename(real)))
        if source.pattern is not None or source.path not in found.files:
            sources[at] = ListedSource(store, source.path, pattern := source.pattern or EVERYTHING)
            slots[real].add(FOLDER)
            with suppress(PermissionError):  # Then Polars cannot list it either.
                found.add(store.list_folder(source.path, pattern, stamps=stamps))
    for folder in {above for each in list(slots) for above in upwards(each)}:
        slots[folder].add(FOLDER)
    found.add(store.commits_at(slots))
    return found, sources


class Resolver:
    """`Store.resolve` for many files, which looks at each folder only once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._folders: dict[str, str] = {}

    def __call__(self, path: str) -> str:
        if self._store != LOCAL or os.path.islink(path):
            return self._store.resolve(path)
        folder, name = os.path.split(path)
        if folder not in self._folders:
            self._folders[folder] = self._store.resolve(folder)
        return os.path.join(self._folders[folder], name)
