"""`from_map` loads on the CPU, and hands its rows to the GPU."""

import polars as pl
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from tests.streaming.scans.support import table
from tests.support.ranks import on_ranks


def test_items_are_loaded_once_and_aggregated_on_the_gpu(gpus):
    loads = []

    def load(item):
        loads.append(item)
        return table(10, 10 * item)

    def totals(rows):
        return rows.group_by("name").agg(pl.col("id").sum()).sort("name")

    query = totals(spmd.from_map(load, range(5), schema=table(0).schema))
    results = on_ranks(lambda engine: query.collect(engine=engine), 2, local_engine="gpu")
    assert_frame_equal(results[1], totals(table(50)))
    assert sorted(loads) == [0, 1, 2, 3, 4]
    assert "GroupBy" in gpus.nodes
