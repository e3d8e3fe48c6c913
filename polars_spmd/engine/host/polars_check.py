"""Refuses a Polars whose plans this package cannot read. Their format changes between versions."""

import functools
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import polars as pl

from polars_spmd.common.errors import SPMDError
from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.executor.pipeline import plan_query
from polars_spmd.streaming.operators.results import Collect
from polars_spmd.streaming.runtime.settings import Settings
from polars_spmd.streaming.translate.sink_steps import read_root

# The versions in `requirements/`. With `pyproject.toml`, these allow no older one of either line.
TESTED = ((1, 44, 2), (2, 2, 0))
_REMEDY = f"Install a version that works: pip install polars=={'.'.join(map(str, TESTED[-1]))}"


def check_polars() -> None:
    if problem := _problem_with(pl.__version__):
        raise SPMDError(problem)


@functools.cache
def _problem_with(version: str) -> str | None:
    numbers = tuple(map(int, re.findall(r"\d+", version)[:3]))
    if numbers in TESTED and re.fullmatch(r"[\d.]+", version):
        return None
    if numbers < TESTED[0] or (2,) <= numbers < TESTED[1]:
        return f"polars_spmd does not work with Polars {version}. {_REMEDY}"
    if unread := unreadable_queries():
        return (
            f"Polars {version} is newer than any that this polars_spmd was tested with, and has "
            f"changed the format of its plans for: {', '.join(unread)}. {_REMEDY}. Or upgrade "
            "polars-spmd"
        )
    return None


def unreadable_queries() -> list[str]:
    """The self-test: plans a small query of each common kind, none of which should fall back."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            return [name for name, build in _queries(Path(folder)).items() if not _is_read(build)]
    except OSError:  # No room for its files, which says nothing about Polars.
        return []


def _is_read(build: Callable[[], pl.LazyFrame]) -> bool:
    try:
        query = build()
        plan = plan_query([read_root(StepReader(), query)], Collect, Settings())
        return not plan.logical.fallbacks
    except (Exception, pl.exceptions.PanicException):
        return False


def _queries(folder: Path) -> dict[str, Callable[[], pl.LazyFrame]]:
    rows = pl.DataFrame({"k": [1, 2, 1], "v": [1.0, 2.0, 3.0]})
    table, k, v = rows.lazy(), pl.col("k"), pl.col("v")
    rows.write_parquet(folder / "in.parquet")
    rows.write_csv(folder / "in.csv")
    return {
        "scan_parquet": lambda: pl.scan_parquet(folder / "in.parquet", glob=False),
        "scan_csv": lambda: pl.scan_csv(folder / "in.csv", glob=False),
        "filter": lambda: table.filter(k > 1),
        "select": lambda: table.select(pl.when(k > 1).then(v.cast(pl.Int32)).otherwise(0).sum()),
        "over": lambda: table.with_columns(v.sum().over(k)),
        "group_by": lambda: table.group_by(k).agg(v.mean(), pl.len()),
        "join": lambda: table.join(table.select(k), on="k"),
        "sort": lambda: table.sort(v).head(2),
        "unique": lambda: table.unique("k"),
        "concat": lambda: pl.concat([table, table.select(k, v * 2)]),
        "map_elements": lambda: table.select(k.map_elements(hex, pl.String)),
        "SQL": lambda: table.sql("SELECT k, SUM(v) AS v FROM self GROUP BY k"),
        "sink_parquet": lambda: table.sink_parquet(folder / "out.parquet", lazy=True),
    }
