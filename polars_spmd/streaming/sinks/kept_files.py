"""Refuses a partitioned write whose rows the files that stay would double or make unreadable."""

import itertools
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

import polars as pl

from polars_spmd.common.errors import SPMDError
from polars_spmd.common.secrets import redacted
from polars_spmd.common.text import escaped, listed
from polars_spmd.streaming.scans.table import count_rows
from polars_spmd.streaming.sinks.earlier_parts import keys_of, table_files
from polars_spmd.streaming.sinks.targets import PartsTarget, Scan
from polars_spmd.streaming.storage.paths import local_path
from polars_spmd.streaming.storage.sources import resolver

# As Spark, Dask, pyarrow and DuckDB name theirs.
_OTHER_PROGRAMS_PART = re.compile(r"(part|data)[-_.]?\d|[0-9a-f-]{32}")
_ID_COLUMNS = 4
# The fraction of the kept rows that must come again to count as moved. A new partition takes more,
# since a daily load may well bring many earlier IDs.
_MOVED = 0.5
_MOVED_TO_NEW_PARTITIONS = 0.9
_DOUBLING = (
    "so its rows would be there twice. Write to a new folder and put that in the old one's place"
)


@dataclass(frozen=True)
class KeptFiles:
    """The files under a base path that a partitioned write leaves. Paths are relative to it."""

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

    def check_inputs(self, urls: Collection[str], new_since: Collection[str]) -> None:
        """`urls` are the files of the sink's format whose rows the query has read."""
        if not urls:
            return
        store, resolve = self.target.store, resolver(self.target.store)

        def real(path: str) -> str:
            return store.url(resolve(os.path.join(self.folder, path)))

        inputs = {url if local_path(url) is None else resolve(url) for url in urls}
        replaced = set(map(real, self.replaced))
        if inputs & replaced and (unread := [e for e in self.replaced if e in new_since]):
            added = escaped(redacted(self._url(unread[0])))
            raise SPMDError(
                f"the file {added} was added while this query rewrote the "
                "table, and would be replaced without having been read. Run the query again"
            )
        inputs -= replaced
        if staying := sorted(path for path in self.kept if real(path) in inputs):
            raise FileExistsError(
                f"this query reads {listed(staying, 3)} in {self.target.shown_path}, and "
                f"does not replace it: that input would stay beside the output, {_DOUBLING}"
            )

    def check_contents(self) -> None:
        """Compare the new parts with other partitions, and with other programs' parts."""
        if (scan := self.target.scan) is None or not self.staged_urls:
            return
        written = set(map(os.path.dirname, self.staged_urls))
        files = table_files(self.kept, self.target.extension)
        # What Polars cannot open without more, such as a key, cannot be compared.
        with suppress(pl.exceptions.PolarsError, PermissionError):
            if others := sorted(path for path in files if os.path.dirname(path) not in written):
                self._refuse_other_columns(scan, others[0])
                self._refuse_moved_rows(scan, others, written)
        with suppress(pl.exceptions.PolarsError, PermissionError):
            self._refuse_other_programs_parts(scan, written)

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
                f"the column {odd[0]!r} is not the same in this run as in {escaped(kept)}, which "
                f"an earlier run wrote and which stays, so {self.target.shown_path} could not be "
                "read as one table. Select and cast to the earlier columns, or choose another "
                "base path"
            )

    def _refuse_moved_rows(self, scan: Scan, others: list[str], written: Collection[str]) -> None:
        """Finds a table that comes back under fewer keys, even by way of a DataFrame."""
        if not self.replaced and _may_be_next_snapshot(set(map(os.path.dirname, others)), written):
            return
        table = kept = scan([*map(self._url, others)])
        gained, fraction = self.new_rows, _MOVED_TO_NEW_PARTITIONS
        if self.replaced:
            replaced = scan([*map(self._url, self.replaced)])
            table = pl.concat([replaced, kept])
            gained, fraction = gained - count_rows(replaced), _MOVED
        most = int(gained / fraction)
        if gained <= 0 or (height := count_rows(kept.head(most + 1))) > most:
            return
        if self._repeats(scan, kept, table, os.path.dirname(others[0]), fraction * height):
            raise FileExistsError(
                f"this run has the rows of {escaped(os.path.dirname(others[0]))} under other "
                f"keys, but writes nothing to that partition of {self.target.shown_path}, "
                f"{_DOUBLING}"
            )

    def _refuse_other_programs_parts(self, scan: Scan, written: Collection[str]) -> None:
        parts = sorted(
            path
            for path in self.kept
            if os.path.dirname(path) in written
            and path.endswith(f".{self.target.extension}")
            and _OTHER_PROGRAMS_PART.match(os.path.basename(path))
        )
        if not parts:
            return
        kept = scan([*map(self._url, parts)])
        if self._repeats(scan, kept, kept, os.path.dirname(parts[0]), _MOVED * count_rows(kept)):
            raise FileExistsError(
                f"this run has the rows of {listed(parts, 3)} in {self.target.shown_path}, which "
                f"it does not replace, {_DOUBLING}"
            )

    def _repeats(
        self, scan: Scan, kept: pl.LazyFrame, table: pl.LazyFrame, folder: str, wanted: float
    ) -> bool:
        """Whether `wanted` kept rows come again, by what tells the rows of `table` apart."""
        new, keys = scan([*self.staged_urls.values()]), keys_of(folder) or []
        theirs, ours = table.collect_schema(), new.collect_schema()
        names = [name for name in ours if name not in keys and theirs.get(name) == ours[name]]
        total = count_rows(table)
        if not names or total < 2:
            return False
        # A column of IDs does, and perhaps the whole row.
        hashes = pl.selectors.by_name(names).as_expr().hash()
        counts = table.select(hashes.approx_n_unique()).collect(engine="streaming").row(0)
        ids = [[name] for name, count in zip(names, counts, strict=True) if count > 0.9 * total]
        for columns in (*ids[:_ID_COLUMNS], names):
            identity = pl.struct(pl.selectors.by_name(columns)).hash().alias("id")
            if count_rows(table.select(identity).unique()) == total:
                again = kept.select(identity).join(new.select(identity), on="id", how="semi")
                if count_rows(again) >= wanted > 0:
                    return True
        return False


def _may_be_next_snapshot(kept: Collection[str], written: Collection[str]) -> bool:
    """Whether a key that had one value gets another. The same rows may then be meant twice."""
    old, new = (zip(*(e.split("/") for e in each), strict=False) for each in (kept, written))
    return any(len({*a}) == 1 and {*a} != {*b} for a, b in zip(old, new, strict=False))
