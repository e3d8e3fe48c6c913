"""What the user asked to have written, apart from how Polars serialises it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.common.secrets import redacted
from polars_spmd.common.text import escaped
from polars_spmd.streaming.storage.store import Store

# Puts Polars' own sink, with all the user's options, on a frame.
Attach = Callable[[pl.LazyFrame], pl.LazyFrame]
Report = Callable[[list["polars_compat.SinkedPath"]], None]
Provider = Callable[[pl.FileProviderArgs], Any]
Scan = Callable[[Sequence[str]], pl.LazyFrame]
# Puts Polars' own sink on a frame, with another path and callback. For parts, the last argument is
# a provider of their paths, or the extension for Polars' own names.
Redirect = Callable[[pl.LazyFrame, str, Report, Provider | str | None], pl.LazyFrame]

EXTENSIONS = {"Parquet": "parquet", "Ipc": "ipc", "Csv": "csv", "NDJson": "jsonl"}


@dataclass(frozen=True)
class Destination:
    """The path that a sink writes to, and the options that all such sinks have."""

    # As the user wrote it.
    path: str
    store: Store
    store_path: str
    format: str
    redirect: Redirect
    mkdir: bool
    in_order: bool
    # The user's `sinked_paths_callback`.
    callback: Callable[[Any], None] | None
    # The keys and all that else decides who can read the output.
    encryption: bytes | None = field(repr=False)

    @property
    def shown_path(self) -> str:
        return escaped(redacted(self.path))


@dataclass(frozen=True)
class PartsTarget(Destination):
    """The base path of a `pl.PartitionBy`, and how the parts under it are named."""

    extension: str
    keys: Sequence[pl.Expr]
    provider: Provider | None
    # Reads files like the sink's own, with its credentials; `None` if they name no columns.
    scan: Scan | None
