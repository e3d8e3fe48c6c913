"""What the user asked to have written, apart from how Polars serialises it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.streaming.storage.store import Store

# Puts Polars' own sink, with all the user's options, on a frame.
Attach = Callable[[pl.LazyFrame], pl.LazyFrame]
Report = Callable[[list["polars_compat.SinkedPath"]], None]
Provider = Callable[[pl.FileProviderArgs], Any]
Scan = Callable[[Sequence[str]], pl.LazyFrame]

EXTENSIONS = {"Parquet": "parquet", "Ipc": "ipc", "Csv": "csv", "NDJson": "jsonl"}


class Redirect(Protocol):
    def __call__(
        self,
        frame: pl.LazyFrame,
        path: str,
        report: Report,
        *,
        naming: Provider | str | None = None,
        is_durable: bool = True,
    ) -> pl.LazyFrame:
        """Polars' own sink on `frame`, writing to `path` instead.

        `naming` is a provider of the parts' paths, or the extension for Polars' own names.
        """


@dataclass(frozen=True)
class Destination:
    # As the user wrote it.
    path: str
    store: Store
    store_path: str
    format: str
    redirect: Redirect
    # The user's `sinked_paths_callback`.
    report: Report | None
    # The keys and all that else decides who can read the output.
    encryption: bytes | None = field(repr=False)


@dataclass(frozen=True)
class FileTarget(Destination):
    mkdir: bool


@dataclass(frozen=True)
class PartsTarget(Destination):
    extension: str
    keys: Sequence[pl.Expr]
    provider: Provider | None
    # Reads files like the sink's own, with its credentials; `None` if they name no columns.
    scan: Scan | None
