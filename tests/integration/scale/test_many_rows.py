"""More than 2**32 rows in all: the right count with `polars[rt64]`, or an error that names it.

Null columns take no memory. Run this file under both runtimes.
"""

import polars as pl
import pytest

from polars_spmd.streaming.operators import sort
from polars_spmd.streaming.runtime.row_counts import LARGEST_INDEX, check_count
from tests.support.ranks import on_ranks

c = pl.col
SHARE = 2**31 - 1
TOTAL = 3 * SHARE
HAS_64_BITS = LARGEST_INDEX > 2**32


def rows_of(dtype=pl.Null, value=None, height=SHARE):
    return pl.Series("v", [value], dtype).new_from_index(0, height).to_frame()


def results(query, rows, call="collect_local"):
    def work(engine):
        return getattr(engine, call)(query(engine.partitioned(rows)))

    return on_ranks(work, strategy="unforced", memory_limit="64GiB", local_engine="in-memory")


@pytest.mark.parametrize(
    ("query", "height"),
    [
        (lambda t: t.slice(1), TOTAL - 1),
        (lambda t: t.select(c("v").slice(1)), TOTAL - 1),
        (lambda t: t.slice(2**32 + 5), TOTAL - 2**32 - 5),
        (lambda t: t.slice(-(2**32) - 5, 7), 7),
        (lambda t: t.select(c("v").head(2**32 + 5)), 2**32 + 5),
        (lambda t: t.tail(3), 3),
    ],
)
def test_slices_keep_their_rows(query, height):
    assert sum(share.height for share in results(query, rows_of())) == height


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (lambda t: t.select(pl.len()), TOTAL),
        (lambda t: t.slice(1).select(pl.len()), TOTAL - 1),
        (lambda t: t.select(c("v").null_count()), TOTAL),
    ],
)
def test_counts(query, expected):
    check_or_refuse(query, rows_of(), expected)


def test_the_sum_of_booleans_is_a_count():
    check_or_refuse(lambda t: t.select(c("v").sum()), rows_of(pl.Boolean, True), TOTAL)


def test_row_index():
    def query(rows):
        return rows.with_row_index("i", 2**32 - 4).select(c("i").last())

    check_or_refuse(query, rows_of(height=2), 2**32 + 1)


def check_or_refuse(query, rows, expected):
    if HAS_64_BITS:
        assert pl.concat(results(query, rows)).item() == expected
        return
    with pytest.raises(pl.exceptions.PolarsError) as caught:
        results(query, rows)
    assert "polars[rt64]" in str(caught.value)


def test_rank_is_checked_against_the_whole_table(monkeypatch):
    """So many values would not fit here, so the largest index is brought near."""
    monkeypatch.setattr(
        sort, "check_count", lambda n, what: check_count(LARGEST_INDEX - 5 + n, what)
    )
    with pytest.raises(pl.exceptions.ComputeError, match=r"rank\(\) counts to .*rt64"):
        results(lambda t: t.select(c("v").rank("min")), rows_of(pl.Int8, 1, 2))
