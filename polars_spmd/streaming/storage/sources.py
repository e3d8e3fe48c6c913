"""Lists what a scan reads or a sink may change, together with the commits that overlap it."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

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
    known = [
        each if each.pattern or each.path in found.files else replace(each, pattern=EVERYTHING)
        for each in sources
    ]

    def list_folder(folder: tuple[str, Pattern]) -> Listing:
        with suppress(PermissionError):  # Then Polars cannot list it either.
            return store.list_folder(*folder, stamps=stamps)
        return Listing()

    for listing in (map if store == LOCAL else in_parallel)(list_folder, _folders(known)):
        found.add(listing)
    found.add(store.commits_at(_slots(store, [*sources, *known])))
    return found, known


def list_at_once(store: Store, sources: Sequence[ListedSource]) -> Listing | None:
    """`list_sources` in one round trip. `None` if a source without a pattern is not a file.

    It can miss a commit that begins meanwhile, so it only serves to recognise an earlier listing.
    """
    named = [each.path for each in sources if each.pattern is None]
    requests: list[Callable[[], Listing]] = [
        lambda: Listing({**store.stamps(named)}),
        lambda: store.commits_at(_slots(store, sources)),
        *(functools.partial(store.list_folder, *each, stamps=True) for each in _folders(sources)),
    ]
    found = Listing()
    for listing in in_parallel(lambda request: request(), requests):
        found.add(listing)
    return found if all(path in found.files for path in named) else None


def _folders(sources: Iterable[ListedSource]) -> list[tuple[str, Pattern]]:
    return list(dict.fromkeys((each.path, each.pattern) for each in sources if each.pattern))


def _slots(store: Store, sources: Iterable[ListedSource]) -> dict[str, set[str]]:
    """By folder, those that a commit to any of the sources would have."""
    slots: defaultdict[str, set[str]] = defaultdict(set)
    resolve = resolver(store)
    for path, is_file in {(each.path, each.pattern is None) for each in sources}:
        real = resolve(path)
        if is_file:
            slots[os.path.dirname(real)].add(paths.slot_of(os.path.basename(real)))
        else:
            slots[real].add(FOLDER)
    for folder in {above for each in list(slots) for above in paths.upwards(each)}:
        slots[folder].add(FOLDER)
    return slots


def resolver(store: Store) -> Callable[[str], str]:
    """`store.resolve` for many files, which looks at each folder only once."""
    resolve_folder = functools.cache(store.resolve)

    def resolve(path: str) -> str:
        if store != LOCAL or os.path.islink(path):
            return store.resolve(path)
        folder, name = os.path.split(path)
        return os.path.join(resolve_folder(folder), name)

    return resolve
