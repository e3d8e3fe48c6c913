"""Decides which of the files under a base path new parts replace, and when none may be written.

Paths are relative to the base path.
"""

import itertools
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from urllib.parse import unquote

from polars_spmd.common.text import escaped, listed
from polars_spmd.streaming.sinks.targets import EXTENSIONS

# A key of fewer characters may stand in a name by chance, as its index does.
_TELLING_KEY = 4


def part_name(index: int, extension: str) -> str:
    return f"{index:08x}.{extension}"


def surplus_parts(
    base: str, found: Collection[str], new: Collection[str], extension: str
) -> set[str]:
    """The earlier parts that no new one replaces, in the partitions that this run writes."""
    if not new:
        return set()
    parts = set(_earlier_parts(found))
    _refuse_other_layouts(base, table_files(found, extension) | parts, min(new))
    if strangers := sorted(path for path in new if path in found and path not in parts):
        raise FileExistsError(
            f"{base} holds {listed(strangers, 3)}, which a new part would replace. A number is "
            "missing before it, so it may not be a part of an earlier run; move it away first"
        )
    written = set(map(os.path.dirname, new))
    return {path for path in parts if os.path.dirname(path) in written}.difference(new)


def _earlier_parts(found: Collection[str]) -> Iterator[str]:
    """In each partition, the unbroken run of Polars' numbers from 0."""
    firsts = {part_name(0, extension): extension for extension in EXTENSIONS.values()}
    for folder, name in map(os.path.split, found):
        if name in firsts and keys_of(folder) is not None:
            paths = (os.path.join(folder, part_name(n, firsts[name])) for n in itertools.count())
            yield from itertools.takewhile(found.__contains__, paths)


def keys_of(folder: str) -> list[str] | None:
    """The names of the keys, if `folder` is a partition or the base path."""
    levels = folder.split("/") if folder else []
    is_partition = all("=" in level for level in levels)
    return [unquote(level.partition("=")[0]) for level in levels] if is_partition else None


def table_files(found: Collection[str], extension: str) -> set[str]:
    """Those that a scan of the partitions reads, whichever program has written them."""
    return {
        path
        for path in found
        if path.endswith(f".{extension}")
        and not os.path.basename(path).startswith((".", "_"))
        and keys_of(os.path.dirname(path))
    }


def _refuse_other_layouts(base: str, old: Collection[str], new: str) -> None:
    def layout(path: str) -> str:
        keys = keys_of(os.path.dirname(path))
        partitioning = f"partitioned by {listed(keys)}" if keys else "without keys"
        return f"{escaped(os.path.splitext(path)[1])} files {partitioning}"

    wanted = layout(new)
    if others := sorted(path for path in old if layout(path) != wanted):
        raise FileExistsError(
            f"{base} holds an earlier run's {layout(others[0])} ({listed(others, 3)}), and this "
            f"run writes {wanted}. The two could not be read as one table; remove the earlier "
            "run first, or choose another base path"
        )


def check_provided_paths(base: str, found: Collection[str], new: Mapping[str, list[str]]) -> None:
    """Only the user knows which files their provider has named before, so none is deleted.

    `new` has the values of each part's keys, as text.
    """
    kinds, written = set(map(_kind, new)), set(map(os.path.dirname, new))
    others = sorted(path for path in found if path not in new and _kind(path) in kinds)
    parts = {path for path in _earlier_parts(found) if os.path.dirname(path) in written}
    # A name with another date or year in it belongs to another partition.
    by_shape = defaultdict(list)
    for path, texts in new.items():
        by_shape[_shape(path)].append([e for e in texts if len(e) >= _TELLING_KEY and e in path])

    def is_alike(path: str) -> bool:
        return path in parts or any(all(e in path for e in own) for own in by_shape[_shape(path)])

    if alike := list(filter(is_alike, others)):
        raise FileExistsError(
            f"{listed(alike, 3)} in {base} look like parts of an earlier run, which this run does "
            "not replace, and reading them back would mix the two runs. Files that a "
            "file_path_provider has named are never deleted; remove them first"
        )
    if others:
        warnings.warn(
            f"{listed(others, 3)} in {base} were not written by this run, and stay among its parts",
            stacklevel=1,
        )


def _kind(path: str) -> tuple[int, str]:
    return path.count("/"), os.path.splitext(path)[1]


def _shape(path: str) -> tuple[str, str]:
    folder, name = os.path.split(path)
    return folder, re.sub(r"\d+", "0", name)
