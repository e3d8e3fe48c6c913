"""Writes one rank's data files, with Polars' partitioned sink."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import polars as pl

from polars_spmd.common.secrets import redacted
from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.lakehouse.placement import SinkInput
from polars_spmd.streaming.lakehouse.row_checks import has_nan
from polars_spmd.streaming.lakehouse.target import Layout, WrittenFile
from polars_spmd.streaming.lakehouse.write_folder import WriteFolder
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.scans.files import map_requests
from polars_spmd.streaming.scans.footers import footer_of
from polars_spmd.streaming.sinks.sink_run import SinkRun

_FOOTERS_AT_ONCE = 64
_ONLY_NULL_COUNTS = {"min": False, "max": False, "distinct_count": False, "null_count": True}


class DataFileWriter:
    """Each file has rows of one partition. `options` are those of `sink_parquet`."""

    def __init__(
        self,
        context: ExecutionContext,
        folder: WriteFolder,
        layout: Layout,
        options: Mapping[str, Any],
    ) -> None:
        self._context, self._folder, self._layout = context, folder, layout
        self._options: dict[str, Any] = {
            **layout.parquet_options,
            **options,
            **folder.access,
            "arrow_schema": layout.file_schema,
            "mkdir": True,
            "lazy": True,
            "engine": "streaming",
        }
        # By name in the folder: the partition's keys, and the size once the file is complete.
        self._keys: dict[str, pl.DataFrame] = {}
        self._sizes: dict[str, int] = {}

    def write(
        self,
        inputs: Sequence[SinkInput],
        keys: Sequence[str],
        folder_for: Callable[[pl.DataFrame], str],
    ) -> None:
        """The columns `keys` are not stored."""
        begun = len(self._keys)
        run = SinkRun(self._context, self._folder.uploads)
        with self._folder.writing() as url:
            sinks = [self._sink(run, url, each, keys, folder_for) for each in inputs]
            run.run(pl.collect_all(sinks, lazy=True) if sinks[1:] else sinks[0])
        self._folder.begin_sync([*self._keys][begun:])

    def _sink(
        self,
        run: SinkRun,
        url: str,
        given: SinkInput,
        keys: Sequence[str],
        folder_for: Callable[[pl.DataFrame], str],
    ) -> pl.LazyFrame:
        keys = keys if given.keys is None else ()
        rows = given.rows.lazy().select(map(column, [*self._layout.file_schema.names, *keys]))
        by_file: dict[str, str] = {}

        def name_for(part: pl.FileProviderArgs) -> str:
            values = part.partition_keys if given.keys is None else given.keys
            folder = ""
            with run.deferring_errors():
                folder = folder_for(values)
            name = self._folder.new_name(folder, self._context.rank)
            self._keys[name], by_file[name.rpartition("/")[2]] = values, name
            return name

        def note(written: Any) -> None:
            for each in written.paths:
                if each.num_rows:
                    self._sizes[by_file[each.path.rpartition("/")[2]]] = each.num_bytes

        parts = pl.PartitionBy(
            url,
            file_path_provider=name_for,
            key=[*keys] or None,
            include_key=False if keys else None,
            approximate_bytes_per_file=self._layout.bytes_per_file,
        )
        rows = run.input(rows)
        sink: pl.LazyFrame = rows.sink_parquet(parts, sinked_paths_callback=note, **self._options)
        return sink

    def finish(self, may_have_nan: Collection[str]) -> Iterator[WrittenFile]:
        """The files that have rows, in the order in which they were begun."""
        names = [name for name in self._keys if name in self._sizes]
        suspects = [name for name in self._layout.file_schema.names if name in may_have_nan]
        for start in range(0, len(names), _FOOTERS_AT_ONCE):
            some = names[start : start + _FOOTERS_AT_ONCE]
            files = [self._folder.file(name, self._sizes[name]) for name in some]
            for name, footer in zip(some, map_requests(files, footer_of, files), strict=True):
                if footer is None:
                    raise OSError(f"{redacted(self._folder.url)}/{name} cannot be read back")
                keys, with_nan = self._keys[name], self._with_nan(name, suspects)
                name = self._without_bounds(name) if with_nan else name
                path = f"{self._folder.token}/{name}"
                yield WrittenFile(path, self._sizes[name], keys, footer, with_nan)
        self._folder.sync(self._sizes)

    def _scan(self, name: str) -> pl.LazyFrame:
        path = self._folder.file(name).path
        return pl.scan_parquet(path, glob=False, hive_partitioning=False, **self._folder.access)

    def _with_nan(self, name: str, suspects: Sequence[str]) -> set[str]:
        found = set[str]()

        def look(batch: pl.DataFrame) -> None:
            found.update(each.name for each in batch if has_nan(each))

        if suspects:
            self._scan(name).select(map(column, suspects)).sink_batches(look, engine="streaming")
        return found

    def _without_bounds(self, name: str) -> str:
        """A copy. A footer's bounds leave NaN out, and DuckDB then skips rows that it should find.

        Polars cannot leave them out for one column. The first file goes once the commit is made.
        """
        copy = self._folder.new_name(name[: name.rfind("/") + 1], self._context.rank)

        def note(written: Any) -> None:
            self._sizes[copy] = written.paths[0].num_bytes

        options = self._options.copy()
        options.update(statistics=_ONLY_NULL_COUNTS, sinked_paths_callback=note)
        run = SinkRun(self._context, self._folder.uploads)
        with self._folder.writing() as url:
            sink: Any = run.input(self._scan(name)).sink_parquet(f"{url}/{copy}", **options)
            run.run(sink)
        return copy
