"""Every data type, as a value and as a key."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import polars as pl
import pytest

import polars_spmd as spmd
from tests.support.mpi_launch import run_script
from tests.support.ranks import check, cut, on_ranks

c = pl.col
MOMENTS = [datetime(2026, 3, 29, hour, tzinfo=UTC) for hour in (2, 0, 1)]
VALUES = {
    **{dtype: [-1, 100, 0] for dtype in (pl.Int8, pl.Int16, pl.Int32, pl.Int64)},
    **{dtype: [1, 200, 0] for dtype in (pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64, pl.UInt128)},
    **{dtype: [float("nan"), -0.5, float("inf")] for dtype in (pl.Float16, pl.Float32, pl.Float64)},
    pl.Int128: [2**100, -(2**100), 0],
    pl.Decimal(20, 3): [Decimal("1.005"), Decimal(-7), Decimal(0)],
    pl.Boolean: [True, False, True],
    pl.String: ["a string that is too long to be inlined", "", "é"],
    pl.Binary: [b"\xff\x00", b"", b"a"],
    pl.Categorical(): ["pear", "apple", "fig"],
    pl.Enum(["pear", "fig", "apple"]): ["pear", "apple", "fig"],
    pl.Date: [date(2026, 1, 2), date(1960, 1, 1), date(2026, 1, 1)],
    pl.Time: [time(23), time(0), time(12, 0, 0, 1)],
    pl.Datetime("ns"): [moment.replace(tzinfo=None) for moment in MOMENTS],
    pl.Datetime("ms", "Europe/Berlin"): MOMENTS,
    pl.Duration("us"): [timedelta(1), timedelta(-1), timedelta(0)],
    pl.Null: [None, None, None],
    pl.List(pl.Int64): [[1, None], [], [1]],
    pl.List(pl.Categorical()): [["pear", "fig"], [], ["apple"]],
    pl.Array(pl.Float64, 2): [[1.0, 2.0], [0.0, None], [1.0, 1.0]],
    pl.Struct({"a": pl.String, "b": pl.List(pl.Date)}): [
        {"a": "x", "b": [date(2026, 1, 1)]},
        {"a": None, "b": None},
        {"a": "x", "b": []},
    ],
}
QUERIES = [
    lambda t: t.sort("v", "row", descending=[True, False]),
    lambda t: t.group_by("v", maintain_order=True).agg("row", n=pl.len()),
    lambda t: t.unique("v", keep="last", maintain_order=True),
    lambda t: t.join(t.reverse(), on="v", nulls_equal=True).sort("row", "row_right"),
    lambda t: t.with_columns(n=pl.len().over("v"), before=c("v").shift(), last=c("v").last()),
    lambda t: t.group_by(c("row") % 2, maintain_order=True).agg(c("v").first(), all="v"),
]


@pytest.mark.parametrize("dtype", VALUES, ids=str)
def test_as_key_and_value(dtype):
    values = pl.Series("v", [*VALUES[dtype], None], dtype)
    table = values.gather([0, 1, 3, 2, 0, 3, 1, 0]).to_frame().with_row_index("row")
    for query in QUERIES:
        check(query, cut(table, 3, 0, 2), strategies=["shuffle"])


def test_categories_met_in_another_order_in_each_process():
    script = """
        import polars as pl
        import polars_spmd as spmd

        with spmd.SPMDEngine(fallback="raise") as engine:
            words = ["x", "y", "z"][engine.rank :] + ["x", "y", "z"][: engine.rank]
            met_first = pl.Series(words, dtype=pl.Categorical)
            lists = pl.Series("k", [["x", "y"], ["z"], ["y"]], pl.List(pl.Categorical))
            table = engine.partitioned(lists.to_frame())
            groups = table.group_by("k").len().sort("k").collect(engine=engine)
            assert groups.rows() == [(["x", "y"], 3), (["y"], 3), (["z"], 3)]
            plain = lists.to_frame().lazy().select(pl.len()).collect(engine=engine)
            assert plain.item() == 3
    """
    run_script(script, ranks=3)


def test_category_codes_are_not_computed_on_several_ranks():
    table = cut(pl.DataFrame({"v": ["a", "b"]}, {"v": pl.Categorical}), 1, 1)
    with pytest.raises(spmd.FallbackError, match="codes"):
        check(lambda t: t.select(c("v").to_physical()), table)


OBJECTS = pl.DataFrame({"thing": pl.Series([object()], dtype=pl.Object)})


@pytest.mark.parametrize(
    "build",
    [
        lambda engine: OBJECTS.lazy(),
        lambda engine: engine.partitioned(OBJECTS),
        lambda engine: pl.LazyFrame({"a": [1]}).select(c("a").map_elements(iter, pl.Object)),
    ],
)
def test_objects_are_refused(build):
    with pytest.raises(spmd.SPMDError, match=r"type Object.*convert it"):
        on_ranks(lambda engine: build(engine).collect(engine=engine))


def test_decimals_beyond_their_declared_precision():
    small = pl.DataFrame({"d": [Decimal("999.99")] * 6}, {"d": pl.Decimal(5, 2)})
    check(lambda t: t.select(c("d").cum_sum()), cut(small, 2, 0))
    huge = pl.DataFrame({"d": [Decimal(9 * 10**37)] * 6}, {"d": pl.Decimal(38, 0)})
    check(lambda t: t.select(c("d").mean()), cut(huge, 2, 0))


def test_a_column_without_a_name():
    table = pl.DataFrame({"": [3, 1, 2], "y": [1, 2, 3], "z": 0}).lazy()
    check(lambda: table.drop("z").with_columns(c("y").reverse()).gather([2, 0]))
