"""The operator behind `pl.scan_database`: one query, which rank 0 runs."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import polars as pl

from polars_spmd.common.errors import CollectiveMismatchError
from polars_spmd.common.text import listed
from polars_spmd.streaming.dsl.references import KEY_PATTERN
from polars_spmd.streaming.scans.unsplit import UnsplitSource

# Polars writes this beside the pickle of parameters such as a UUID.
_ADDRESS = re.compile(rb"<object at 0x[0-9a-f]+>")


class DatabaseScan(UnsplitSource):
    """Ranks compare a hash of its arguments, which holds the password and so is never shown."""

    def __init__(self, source: pl.LazyFrame, arguments: bytes) -> None:
        reason = "it is one query; polars_spmd.from_map can read ranges of keys on all ranks"
        super().__init__(source, "scan_database", reason)
        arguments = _ADDRESS.sub(b"", KEY_PATTERN.sub(b"", arguments))
        self._arguments = hashlib.sha256(arguments).digest()
        self._columns = [f"{name}: {dtype}" for name, dtype in self.schema.items()]

    def observe(self) -> Any:
        return self._arguments, self._columns

    def agree(self, observations: Sequence[Any]) -> None:
        our_arguments, our_columns = observations[0]
        for rank, (arguments, columns) in enumerate(observations):
            if arguments != our_arguments:
                raise CollectiveMismatchError(
                    f"scan_database has another query, connection or option on rank {rank} than on "
                    "rank 0, and only rank 0 would read it. If each rank has rows of its own, use "
                    "engine.partitioned(scan); if a login of its own, use credential_provider"
                )
            if columns != our_columns:
                raise CollectiveMismatchError(
                    f"scan_database finds the columns {listed(columns)} on rank {rank}, but "
                    f"{listed(our_columns)} on rank 0; let all ranks reach one database, or give "
                    "its schema"
                )
