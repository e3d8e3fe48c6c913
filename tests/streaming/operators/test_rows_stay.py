"""The manual's table of the steps that leave rows on their rank."""

import numpy as np
import polars as pl
import pytest

import polars_spmd as spmd
from tests.support.ranks import cut, on_ranks

pytestmark = pytest.mark.parametrize("height", [60, 30_000])

KEY, VALUE = pl.col("key"), pl.col("value")

STAY = {
    "select": lambda t: t.select("was", twice=VALUE * 2),
    "with_columns": lambda t: t.with_columns(twice=VALUE * 2).rename({"id": "n"}).drop("key"),
    "filter": lambda t: t.filter(VALUE % 3 > 0),
    "explode": lambda t: t.with_columns(pl.concat_list(KEY, VALUE)).explode(
        "key", empty_as_null=True
    ),
    "unnest": lambda t: t.select("was", both=pl.struct(KEY, VALUE)).unnest("both"),
    "map_elements": lambda t: t.with_columns(VALUE.map_elements(int.bit_length, pl.Int64)),
    "elementwise": lambda t: t.with_columns(
        VALUE.map_batches(lambda s: -s, pl.Int64, is_elementwise=True)
    ),
    "streamable": lambda t: t.map_batches(pl.DataFrame.clone, streamable=True),
    "map_partitions": lambda t: spmd.map_partitions(t, lambda df, _: df, schema=t.collect_schema()),
    "mean": lambda t: t.with_columns(VALUE - VALUE.mean()),
    "median": lambda t: t.filter(VALUE.gt(VALUE.median())),
    "with_row_index": lambda t: t.with_row_index(),
    "slice": lambda t: t.slice(5, 20_000),
    "head": lambda t: t.head(20),
    "tail": lambda t: t.tail(20),
    "gather_every": lambda t: t.gather_every(2),
    "cum_sum": lambda t: t.with_columns(VALUE.cum_sum()),
    "shift": lambda t: t.with_columns(VALUE.shift(), KEY.diff()),
    "rolling_sum": lambda t: t.with_columns(VALUE.rolling_sum(3)),
    "forward_fill": lambda t: t.with_columns(pl.when(KEY > 5).then(VALUE).forward_fill()),
    "over": lambda t: t.with_columns(VALUE.cum_sum().over("key")),
    "rank": lambda t: t.with_columns(VALUE.rank()),
}
STAY_BY_KEY = {
    "group_by": lambda t: t.group_by("key").agg(pl.first("was"), VALUE.median()),
    "unique": lambda t: t.unique("key"),
    "over": lambda t: t.with_columns(VALUE.cum_sum().over("key")),
    "join": lambda t: t.join(t.group_by("key").len(), on="key"),
}
MOVE = {
    "join": lambda t: t.join(t.select("id", other="value"), on="id"),
    "group_by": lambda t: t.group_by("value").agg(pl.first("was")),
    "unique": lambda t: t.unique("value"),
    "sort": lambda t: t.sort("value"),
    "top_k": lambda t: t.top_k(20, by="value"),
    "reverse": lambda t: t.reverse(),
    "concat": lambda t: pl.concat([t, t]),
    "unpivot": lambda t: t.unpivot(["key", "id"], index="was", value_name="cell"),
    "fallback": lambda t: t.with_columns(VALUE.rank("random", seed=1)),
}


def own_rows(height, rank):
    """The ranks' parts are uneven, so that balancing would show."""
    ids = np.arange(height)
    values = np.random.default_rng(0).permutation(height)
    table = pl.DataFrame({"id": ids, "key": ids * 7 % 23, "value": values})
    return cut(table, height // 10, height // 5)[rank].with_columns(was=rank)


def moved_rows(step, height, placement):
    """How many rows of the step's result are on another rank than the one that they were on."""

    def work(engine):
        placed = engine.partitioned(own_rows(height, engine.rank))
        if placement == "by":
            own = engine.collect_local(spmd.repartition(placed, "key"))
            placed = engine.partitioned(own.with_columns(was=engine.rank))
            placed = spmd.repartition(placed, "key")
        elif placement == "to":
            placed = spmd.repartition(placed.with_columns(was=(VALUE % 10).clip(0, 2)), to="was")
        elif placement == "execute":
            placed = placed.execute(engine=engine).lazy()
        assert set(engine.collect_local(placed)["was"]) == {engine.rank}
        return engine.collect_local(step(placed)).select(moved=pl.col("was") != engine.rank)

    moved = pl.concat(on_ranks(work, 3, "unforced", fallback="silent"))["moved"]
    assert moved.len()
    return moved.sum()


@pytest.mark.parametrize("placement", ["partitioned", "execute", "by", "to"])
@pytest.mark.parametrize("step", STAY)
def test_rows_stay(step, height, placement):
    assert moved_rows(STAY[step], height, placement) == 0


@pytest.mark.parametrize("step", STAY)
def test_rows_stay_for_map_partitions_though_their_order_is_then_lost(step, height):
    def strays(rows, comm):
        return rows.select(strays=pl.col("was") != comm.rank)

    def work(engine):
        rows = STAY[step](engine.partitioned(own_rows(height, engine.rank)))
        found = spmd.map_partitions(rows, strays, schema={"strays": pl.Boolean})
        return found.unique().collect(engine=engine)["strays"].to_list()

    assert on_ranks(work, 3, "unforced") == [[False]] * 3


@pytest.mark.parametrize("step", STAY_BY_KEY)
def test_rows_stay_if_they_are_partitioned_by_the_key(step, height):
    assert moved_rows(STAY_BY_KEY[step], height, "by") == 0


@pytest.mark.parametrize("step", MOVE)
def test_rows_move(step, height):
    assert moved_rows(MOVE[step], height, "partitioned") > 0
