"""Finds what an earlier run has left where new parts are about to go."""

import glob
import os
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path

from polars_spmd.streaming.operators.base import listed
from polars_spmd.streaming.sinks.parts import is_part


def surplus_parts(base: Path, new: Collection[Path], extension: str) -> list[Path]:
    """The old parts that no new one replaces, in the partitions that this run writes.

    Parts in any other partition are an error. They may be left from a larger run, or be all that
    a job which adds one partition a day has ever written, and nothing tells which.
    """
    old = sorted(set(_parts_under(base, extension)).difference(new))
    rewritten = {path.parent for path in new}
    if others := sorted({path.parent for path in old} - rewritten):
        raise FileExistsError(
            f"{base} holds parts of an earlier run in partitions that this run does not write "
            f"({listed((os.path.relpath(each, base) for each in others), 3)}), and reading it "
            "would mix the two runs. To replace them, remove them first; to add a partition, "
            "make its own directory the base path"
        )
    return old


def _parts_under(base: Path, extension: str) -> Iterator[Path]:
    for directory, children, names in os.walk(base, followlinks=True):
        children[:] = [name for name in children if "=" in name]
        yield from (Path(directory, name) for name in names if is_part(name, extension))


def check_provided_paths(base: Path, new: Collection[Path]) -> None:
    """Only the user knows which files their provider has named before, so none is deleted."""
    patterns = {"*/" * len(path.relative_to(base).parts[:-1]) + "*" + _suffix(path) for path in new}
    found = {base / name for pattern in patterns for name in glob.glob(pattern, root_dir=base)}
    others = sorted(path for path in found.difference(new) if path.is_file())
    shapes = set(map(_shape, new))
    if alike := [path for path in others if _shape(path) in shapes]:
        raise FileExistsError(
            f"{listed(alike, 3)} look like parts of an earlier run, which this run does not "
            "replace, and reading them back would mix the two runs. Files that a "
            "file_path_provider has named are never deleted; remove them first"
        )
    if others:
        warnings.warn(
            f"{listed(others, 3)} were not written by this run, and stay among its parts",
            stacklevel=1,
        )


def _suffix(path: Path) -> str:
    return glob.escape(path.suffix)


def _shape(path: Path) -> tuple[Path, str]:
    return path.parent, re.sub(r"\d+", "0", path.name)
