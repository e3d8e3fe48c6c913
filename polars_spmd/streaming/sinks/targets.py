"""What the user asked to have written, apart from how Polars serialises it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import polars as pl
from polars.io.partition import FileProviderArgs, SinkedPath

# Puts Polars' own sink, with all the user's options, on a frame.
Attach = Callable[[pl.LazyFrame], pl.LazyFrame]
Report = Callable[[list[SinkedPath]], None]
Provider = Callable[[FileProviderArgs], Any]

_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*://")
_FILE_SCHEME = re.compile(r"file:(//)?(?=/)")


class Redirect(Protocol):
    def __call__(
        self,
        frame: pl.LazyFrame,
        path: str,
        report: Report,
        *,
        naming: Provider | str | None = None,
        rows_per_file: int | None = None,
    ) -> pl.LazyFrame:
        """Polars' own sink on `frame`, writing to `path` instead.

        `naming` is a provider of the parts' paths, or the extension for Polars' own names.
        `rows_per_file` replaces both limits on the size of a part.
        """


@dataclass(frozen=True)
class FileTarget:
    path: str
    format: str
    redirect: Redirect
    mkdir: bool
    # The user's `sinked_paths_callback`.
    report: Report | None


@dataclass(frozen=True)
class PartsTarget:
    path: str
    format: str
    redirect: Redirect
    report: Report | None
    extension: str
    keys: Sequence[pl.Expr]
    provider: Provider | None
    max_rows: int
    max_bytes: int
    # The objects that match a glob, listed with this sink's credentials.
    find_objects: Callable[[str], list[str]]


def local_path(path: str) -> str | None:
    """The path in the file system, or `None` for object storage."""
    if scheme := _FILE_SCHEME.match(path):
        return path[scheme.end() :]
    return None if _SCHEME.match(path) else path
