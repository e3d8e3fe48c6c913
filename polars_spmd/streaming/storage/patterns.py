"""Says which part of a folder a scan may read, so that a listing can leave out the rest."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

GLOB = re.compile(r"[*?\[]")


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
