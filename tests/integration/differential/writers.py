"""Writes a table with one of four libraries, each of which fills in footers in its own way."""

import functools
from collections.abc import Sequence
from pathlib import Path
from random import Random

import polars as pl
import pyarrow
import pyarrow.ipc
import pyarrow.parquet


class Writer:
    """Its options are drawn once, so that all files of a table have the same schema."""

    def __init__(self, random: Random, stored_types: dict[str, pyarrow.DataType]) -> None:
        self._stored_types = stored_types
        self._options = {name: random.choice(values) for name, values in self.choices().items()}

    def choices(self) -> dict[str, list]:
        raise NotImplementedError

    def parquet(self, rows: pl.DataFrame, path: Path, group_rows: int) -> None:
        raise NotImplementedError

    def ipc(self, rows: pl.DataFrame, path: Path, group_rows: int) -> None:
        table = self._arrow(rows)
        with pyarrow.ipc.new_file(path, table.schema) as file:
            file.write_table(table, max_chunksize=group_rows)

    def hive(self, rows: pl.DataFrame, folder: Path, keys: Sequence[str], group_rows: int) -> None:
        pyarrow.parquet.write_to_dataset(
            self._arrow(rows),
            folder,
            list(keys),
            basename_template="{i}.parquet",
            row_group_size=group_rows,
            use_threads=False,
        )

    def _arrow(self, rows: pl.DataFrame) -> pyarrow.Table:
        table = rows.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())
        for name, stored in self._stored_types.items():
            table = table.set_column(rows.columns.index(name), name, table[name].cast(stored))
        return table


class Polars(Writer):
    def choices(self):
        return {"statistics": [True, True, True, "full", False], "data_page_size": [None, 256]}

    def parquet(self, rows, path, group_rows):
        rows.write_parquet(path, row_group_size=group_rows, **self._options)

    def ipc(self, rows, path, group_rows):
        rows.write_ipc(path, record_batch_size=group_rows)

    def hive(self, rows, folder, keys, group_rows):
        rows.write_parquet(folder, partition_by=keys, row_group_size=group_rows, **self._options)


class Pyarrow(Writer):
    def choices(self):
        return {
            "version": ["2.6", "2.6", "1.0"],
            "use_dictionary": [True, False],
            "write_page_index": [True, False],
            "store_schema": [True, True, False],
            "store_decimal_as_integer": [True, False],
            "use_deprecated_int96_timestamps": [False] * 5 + [True],
        }

    def parquet(self, rows, path, group_rows):
        table = self._arrow(rows)
        # A sorted flag becomes the footer's own claim.
        flagged = [each for each in rows if any(each.flags[f"SORTED_{s}"] for s in ("ASC", "DESC"))]
        sorting = [
            pyarrow.parquet.SortingColumn(
                _leaves(table.schema, rows.columns.index(each.name)),
                descending=each.flags["SORTED_DESC"],
                nulls_first=each.head(1).has_nulls(),
            )
            for each in flagged[:1]
        ]
        pyarrow.parquet.write_table(
            table, path, group_rows, sorting_columns=sorting or None, **self._options
        )


def _leaves(fields, stop: int) -> int:
    """How many Parquet columns the first fields take."""
    types = [fields.field(at).type for at in range(stop)]
    return sum(_leaves(each, each.num_fields) if each.num_fields else 1 for each in types)


class ArrowRs(Writer):
    def choices(self):
        return {
            "skip_arrow_metadata": [False, False, False, True],
            "dictionary_enabled": [True, False],
            "data_page_row_count_limit": [None, 16],
        }

    def parquet(self, rows, path, group_rows):
        import arro3.io  # The environment for GPUs runs small tables only, and lacks it.

        table = self._arrow(rows)
        arro3.io.write_parquet(table, path, max_row_group_size=group_rows, **self._options)

    def hive(self, rows, folder, keys, group_rows):
        """It has no partitioned writer, so pyarrow lays out the files that it then rewrites."""
        super().hive(rows, folder, keys, group_rows)
        for path in sorted(folder.rglob("*.parquet")):
            self.parquet(pl.read_parquet(path, glob=False), path, group_rows)


class DuckDB(Writer):
    """Its row groups have 2,048 rows at least, so a smaller table needs several files for them."""

    def choices(self):
        return {"parquet_version": ["V1", "V2"]}

    def parquet(self, rows, path, group_rows):
        self._copy(rows, path, f"ROW_GROUP_SIZE {group_rows}")

    def hive(self, rows, folder, keys, group_rows):
        self._copy(rows, folder, f"PARTITION_BY ({', '.join(keys)})")

    def _copy(self, rows: pl.DataFrame, path: Path, option: str) -> None:
        options = f"FORMAT parquet, PARQUET_VERSION {self._options['parquet_version']}, {option}"
        _duckdb().register("source", self._arrow(rows))
        _duckdb().execute(f"COPY source TO ? ({options})", [str(path)])


@functools.cache
def _duckdb():
    import duckdb  # As for arro3.

    return duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})


WRITERS = {"Polars": Polars, "pyarrow": Pyarrow, "arrow-rs": ArrowRs, "DuckDB": DuckDB}
