"""A newer Polars is imitated by making the reader forget something that it knows."""

from dataclasses import replace

import polars as pl
import pytest

import polars_spmd as spmd
from polars_spmd.streaming.dsl import expansion, expression, node_specs
from polars_spmd.streaming.translate import projections
from tests.support.ranks import check, cut

c = pl.col
TABLE = cut(pl.DataFrame({"a": [3, 1, 4, 1, 5, 9, 2], "b": range(7)}), 3, 0)


def query(table):
    total = pl.sum_horizontal(pl.all()).alias("total")
    return table.select(total).with_columns(c("total").cast(pl.Int32)).sort("total").head(5)


FORGETTING = {
    "a step": lambda patch: patch.delitem(node_specs._SPECS, "Sort"),
    "a field of a step": lambda patch: patch.setitem(
        node_specs._SPECS,
        "Sort",
        replace(node_specs._SPECS["Sort"], others="by_column sort_options"),
    ),
    "an option": lambda patch: patch.setattr(projections, "_PROJECTION_OPTIONS", "run_parallel"),
    "an expression": lambda patch: patch.delitem(expression._FIELDS, "Cast"),
    "a field of an expression": lambda patch: patch.setitem(
        expression._FIELDS, "Cast", ("expr", "dtype")
    ),
    "how a function expands selectors": lambda patch: patch.setattr(expansion, "_HORIZONTAL", ()),
}


@pytest.mark.parametrize("what", FORGETTING)
def test_what_the_reader_does_not_know_falls_back(what, monkeypatch):
    check(query, TABLE)
    FORGETTING[what](monkeypatch)
    with pytest.raises(spmd.FallbackError, match="know"):
        check(query, TABLE)
    check(query, TABLE, fallback="silent")


@pytest.mark.parametrize("depth", [150, 195, 250, 400, 600])
def test_an_expression_too_deep_to_read_falls_back(depth):
    total = c("a")
    for _ in range(depth):
        total = total + 1
    policy = "raise" if depth <= 150 else "silent"
    check(lambda: pl.concat(TABLE).lazy().select(total), fallback=policy)


def test_rows_without_columns_keep_their_count():
    check(lambda t: t.drop("a", "b").select(pl.len()), TABLE, fallback="silent")
