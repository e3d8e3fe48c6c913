"""Refuses a partitioned write whose rows the files that stay would double or make unreadable."""

import itertools
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

import polars as pl

from polars_spmd.streaming.operators.base import listed
from polars_spmd.streaming.secrets import redacted
from polars_spmd.streaming.sinks.earlier_parts import keys_of, table_files
from polars_spmd.streaming.sinks.targets import PartsTarget, Scan
from polars_spmd.streaming.storage.paths import local_path
from polars_spmd.streaming.storage.sources import Resolver

_DOUBLING = (
    "so its rows would be there twice. Write to a new folder and put that in the old one's place"
)


@dataclass(frozen=True)
class KeptFiles:
    """Paths are relative to `folder`."""

    target: PartsTarget
    folder: str
    kept: Collection[str]
    # The old files that are replaced or removed.
    replaced: Collection[str]
    # For each new part, where it is staged.
    staged_urls: Mapping[str, str]
    new_rows: int

    def _url(self, path: str) -> str:
        return self.target.store.url(os.path.join(self.folder, path))

    def refuse_inputs(self, urls: Collection[str]) -> None:
        """`urls` are the files of the sink's format whose rows the query has read."""
        store, resolve = self.target.store, Resolver(self.target.store)
        inputs = {url if local_path(url) is None else resolve(url) for url in urls}
        kept = {resolve(os.path.join(self.folder, e)): e for e in (self.kept if inputs else ())}
        if staying := sorted(path for real, path in kept.items() if store.url(real) in inputs):
            raise FileExistsError(
                f"this query reads {listed(staying, 3)} in {redacted(self.target.path)}, and "
                f"does not replace it: that input would stay beside the output, {_DOUBLING}"
            )

    def refuse_other_partitions(self) -> None:
        written = set(map(os.path.dirname, self.staged_urls))
        files = table_files(self.kept, self.target.extension)
        others = sorted(path for path in files if os.path.dirname(path) not in written)
        if others and written and (scan := self.target.scan) is not None:
            # What Polars cannot open without more, such as a key, cannot be compared.
            with suppress(pl.exceptions.PolarsError, PermissionError):
                self._refuse_other_columns(scan, others[0])
                self._refuse_moved_rows(scan, others)

    def _refuse_other_columns(self, scan: Scan, kept: str) -> None:
        old = scan([self._url(kept)]).collect_schema()
        new = scan([min(self.staged_urls.values())]).collect_schema()
        keys = keys_of(os.path.dirname(kept)) or []  # Not every writer puts them in the files.
        names = [name for name in (*old, *new) if name not in keys]
        odd = [name for name in names if name not in old or name not in new]
        odd += [n for n in old if n in new and old[n] != new[n] and pl.Null not in (old[n], new[n])]
        if self.target.format == "Csv":  # Its columns go by position.
            odd += [a or b for a, b in itertools.zip_longest(old, new) if a != b]
        if odd:
            raise FileExistsError(
                f"the column {odd[0]!r} is not the same in this run as in {kept}, which an earlier "
                f"run wrote and which stays, so {redacted(self.target.path)} could not be read as "
                "one table. Select and cast to the earlier columns, or choose another base path"
            )

    def _refuse_moved_rows(self, scan: Scan, others: list[str]) -> None:
        """Finds a whole table that comes back under fewer keys, even by way of a DataFrame."""

        def count(rows: pl.LazyFrame) -> int:
            return int(rows.select(pl.len()).collect(engine="streaming").item())

        if not self.replaced:
            return
        replaced, kept = (scan([*map(self._url, paths)]) for paths in (self.replaced, others))
        gained = self.new_rows - count(replaced)
        if gained <= 0 or count(kept.head(gained + 1)) != gained:
            return
        keys = keys_of(os.path.dirname(others[0])) or []
        old, new = pl.concat([replaced, kept]), scan([*self.staged_urls.values()])
        names = [name for name in new.collect_schema() if name not in keys]
        columns = pl.selectors.by_name(names).as_expr()
        before, after = (
            e.select(columns.hash().sum()).collect(engine="streaming") for e in (old, new)
        )
        same = pl.selectors.by_name([n for n in names if before[n].equals(after[n])]).as_expr()
        distinct = new.select(same.n_unique()).collect(engine="streaming")
        most = max(distinct.row(0), default=0) if distinct.height else 0
        if most == self.new_rows or (distinct.width == len(names) and most > 1):
            raise FileExistsError(
                f"this run's rows are those of the whole table in {redacted(self.target.path)}, "
                f"but it writes nothing to {os.path.dirname(others[0])}, {_DOUBLING}"
            )
