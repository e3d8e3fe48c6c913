"""Takes paths, URLs and globs apart, and names the files that this package keeps beside a table."""

import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import unquote

# Starts the name of every such file that has content, so that our scans can skip them.
RESERVED = ".spmd-"
# Polars quotes a path when it fails on such files.
HINT = "if-killed-run-polars-spmd-recover"
COMMIT = f"{RESERVED}commit.{HINT}"
# No reader can parse it. It lies among staged files from first to last, or they could be read.
GUARD = f"{RESERVED}!{HINT}"
STAGING = f"{RESERVED}staging-"
# The slot of a commit that writes a whole folder. That of one file is `slot_of` its name.
FOLDER = "folder"

GLOB = re.compile(r"[*?\[]")
_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*://")
_FILE_SCHEME = re.compile(r"file:(//)?(?=/)")
_DESCRIPTOR_PATHS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")


def local_path(path: str) -> str | None:
    """The path in the file system, or `None` for a URL of anything else."""
    if scheme := _FILE_SCHEME.match(path):
        return path[scheme.end() :]
    return None if _SCHEME.match(path) else os.path.expanduser(path)


def as_scanned(path: str) -> str:
    """A scan undoes the percent-encoding of a file URL. A sink does not, nor does a listing."""
    return unquote(path) if _FILE_SCHEME.match(path) else path


def for_scan(path: str) -> str:
    """The inverse of `as_scanned`."""
    return path.replace("%", "%25") if _FILE_SCHEME.match(path) else path


def is_url(path: str) -> bool:
    return bool(_FILE_SCHEME.match(path) or _SCHEME.match(path))


def is_stream(path: str) -> bool:
    """Whether it is a device, a pipe or an open descriptor, which nothing can be renamed to."""
    if os.path.abspath(path).startswith(_DESCRIPTOR_PATHS):
        return True
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return False
    return not stat.S_ISREG(mode) and not stat.S_ISDIR(mode)


def slot_of(name: str) -> str:
    return hashlib.blake2b(os.fsencode(name), digest_size=8).hexdigest()


def upwards(folder: str) -> Iterator[str]:
    """The absolute path `folder`, and every folder above it."""
    yield folder
    while (parent := os.path.dirname(folder)) != folder:
        yield (folder := parent)


def folders_of(paths: Iterable[str]) -> list[str]:
    return sorted(set(map(os.path.dirname, paths)))


@dataclass(frozen=True)
class Pattern:
    """A glob under a folder. It may match more than Polars' does, which only costs time."""

    parts: tuple[str, ...] = ("**",)

    def may_hold(self, folder: Sequence[str]) -> bool:
        """Whether files that match can lie under the folder with these path components."""
        for at, name in enumerate(folder):
            if "**" in self.parts[at]:
                return True
            if at == len(self.parts) - 1 or not fnmatchcase(name, self.parts[at]):
                return False
        return True

    def matches(self, folder: Sequence[str], name: str) -> bool:
        """For a file in a folder that `may_hold` some."""
        is_deep_enough = len(folder) == len(self.parts) - 1 or any("**" in p for p in self.parts)
        return is_deep_enough and ("**" in self.parts[-1] or fnmatchcase(name, self.parts[-1]))


EVERYTHING = Pattern()


def split_glob(path: str) -> tuple[str, Pattern] | None:
    """The folder before the first wildcard, and the rest; `None` without a wildcard."""
    if (wildcard := GLOB.search(path)) is None:
        return None
    start = path.rfind("/", 0, wildcard.start()) + 1
    return path[:start], Pattern(tuple(filter(None, path[start:].split("/"))))
