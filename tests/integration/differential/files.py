"""Generates tables in files, large enough for statistics, pruning and placement by range."""

import itertools
import math
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

import numpy as np
import polars as pl
import polars.selectors as cs

from polars_spmd.streaming.runtime.settings import Settings
from tests.integration.differential.keys import KEY_TYPES, PARTITION_TYPES
from tests.integration.differential.tables import IMPORTS, generate_tables
from tests.integration.differential.writers import WRITERS

PARTITION = "part"
_PADDING = "padding"
# With the padding, a table of this height takes the paths of large data under default settings.
FULL_SIZE = 9000
# The dotted ones are also the paths of leaves of the column `nested`, which comes before the key.
_KEY_NAMES = ["key"] * 6 + [
    *("nested.p", "nested.list.element", "nested.list.item", "p", "element"),
    *("a key", "clé", 'it\'s "k"', "new\nline", "min k", "K", "0", "", "__spmd_0"),
]


@dataclass(frozen=True)
class Files:
    """Describes a table briefly, for the script of a failure. It is the same at each `write`."""

    writer: str
    layout: str
    key: str
    key_type: str
    partition_type: str
    key_values: int
    order: str
    nulls: str
    height: int
    row_groups: int
    # Tables with the same `column_seed` mostly have the same types in their other columns.
    column_seed: int
    seed: int

    def write(self, folder: Path) -> pl.LazyFrame:
        """The scan of the files, which are written into this new folder."""
        random, rows = Random(self.seed), self._rows()
        stored = KEY_TYPES[self.key_type].stored
        writer = WRITERS[self.writer](random, {self.key: stored} if stored else {})
        group_rows = math.ceil(self.height / self.row_groups)
        folder.mkdir()
        if self.layout.startswith("hive"):
            keys = [PARTITION] if self.layout == "hive" else ["level", PARTITION]
            writer.hive(rows, folder, keys, group_rows)
            scan = pl.scan_parquet(folder, hive_partitioning=True)
        else:
            count = 1 if self.layout == "one file" else random.choice([2, 3, 5, 11])
            ends = [0, *sorted(random.choices(range(self.height + 1), k=count - 1)), self.height]
            paths = [folder / str(number) for number in range(count)]
            write = writer.ipc if self.layout == "IPC" else writer.parquet
            for path, (start, stop) in zip(paths, itertools.pairwise(ends), strict=True):
                write(rows[start:stop], path, group_rows)
            read = pl.scan_ipc if self.layout == "IPC" else pl.scan_parquet
            scan = read(folder / "*" if self.layout == "glob" else paths)
        return scan.drop(_PADDING) if _PADDING in rows else scan

    def _rows(self) -> pl.DataFrame:
        random = np.random.default_rng(self.seed)
        numbers = pl.Series("number", self._key_numbers(random)).to_frame()
        number = pl.col("number")
        is_null = {
            "none": pl.lit(False),
            "first": pl.int_range(pl.len()) < self.height // 7,
            "last": pl.int_range(pl.len()) >= self.height - self.height // 7,
            "scattered": pl.Series(random.random(self.height) < 0.02),
        }[self.nulls]
        key = pl.when(~is_null).then(KEY_TYPES[self.key_type].of(number))
        part = PARTITION_TYPES[self.partition_type](number * 6 // self.key_values)
        rows = numbers.select(
            self._nested(-number).alias("nested"),
            key.alias(self.key),
            pl.when(~is_null).then(part).alias(PARTITION),
        )
        if (
            self.order in ("ascending", "descending")
            and self.nulls != "scattered"
            and self.seed % 2
        ):
            options = {"descending": self.order == "descending", "nulls_last": self.nulls == "last"}
            rows = rows.sort(self.key, **options)  # Which sets the sorted flag.
        others = self._others()
        rows = rows.hstack(others[random.integers(len(others), size=self.height)])
        if self.layout == "hive of two levels":
            rows = rows.with_columns(level=random.integers(2, size=self.height))
        if self.height == FULL_SIZE:
            width = Settings.sampling_bytes // FULL_SIZE + 1
            noise = np.frombuffer(random.bytes(width * FULL_SIZE), dtype=f"S{width}")
            rows = rows.with_columns(pl.Series(_PADDING, noise.tolist()))
        return rows

    def _key_numbers(self, random: np.random.Generator) -> np.ndarray:
        numbers = random.integers(self.key_values, size=self.height) - self.key_values // 2
        blur = {"ascending": 0, "descending": 0, "clustered": 0.1, "shuffled": 100}[self.order]
        places = numbers + blur * self.key_values * random.random(self.height)
        return numbers[np.argsort(-places if self.order == "descending" else places)]

    def _nested(self, number: pl.Expr) -> pl.Expr:
        """Its leaves look like the key, but run the other way."""
        decoy = KEY_TYPES[self.key_type].of(number)
        if self.key_type in ("Enum", "Categorical"):
            decoy = number
        if self.key.startswith("nested.list") or self.key == "element":
            return pl.concat_list(decoy)
        return pl.struct(p=decoy, q=number)

    def _others(self) -> pl.DataFrame:
        """A small table, whose rows are drawn for the other columns."""
        namespace = {}
        exec(IMPORTS, namespace)
        sources = generate_tables(Random(self.column_seed), 2, height=12)
        others = eval(sources[self.seed % 2], namespace).drop("key")
        if self.writer == "Polars":
            return others
        if self.writer == "DuckDB":  # Polars cannot read its intervals.
            others = others.cast({cs.duration(): pl.Int64})
        return others.cast({pl.Int128: pl.Float64, pl.UInt128: pl.Float64})


def generate_files(random: Random, *, full_size: bool) -> list[Files]:
    """A table that is mostly stored in the order of its key, and one to join it with."""
    weights = [4 if each.has_ranges else 1 for each in KEY_TYPES.values()]
    (key_type,) = random.choices(list(KEY_TYPES), weights)
    height = FULL_SIZE if full_size else random.choice([120, 240, 400])
    rows_per_key = random.choice([1, 1, 3, 10])
    first = Files(
        key=random.choice(_KEY_NAMES),
        key_type=key_type,
        partition_type=random.choice(list(PARTITION_TYPES)),
        key_values=min(height // rows_per_key, KEY_TYPES[key_type].most_values),
        height=height,
        column_seed=random.getrandbits(32),
        **_storage(random, key_type, sorted_weight=12),
    )
    second = replace(
        first,
        height=min(first.key_values, 4500) // random.choice([1, 1, 4]),
        **_storage(random, key_type, sorted_weight=4),
    )
    return [first, second]


def _storage(random: Random, key_type: str, sorted_weight: int) -> dict:
    writers = [each for each in WRITERS if each != "DuckDB" or "duration" not in key_type.lower()]
    writer = "Polars" if KEY_TYPES[key_type].only_polars else random.choice(writers)
    layouts = {"one file": 6, "glob": 3, "list": 2, "hive": 3, "hive of two levels": 1}
    layouts["IPC"] = 2 if writer in ("Polars", "pyarrow") else 0
    orders = {"ascending": sorted_weight, "descending": 2, "clustered": 2, "shuffled": 2}
    nulls = {"none": 8, "first": 1, "last": 1, "scattered": 2}
    layout, order, nulls = (
        random.choices(list(each), list(each.values()))[0] for each in (layouts, orders, nulls)
    )
    return {
        "writer": writer,
        "layout": layout,
        "order": order,
        "nulls": nulls,
        "row_groups": random.choice([4, 7, 12]),
        "seed": random.getrandbits(32),
    }
