"""Revenue by order priority, computed by all ranks together.

`make demo` generates TPC-H data and runs: polars-spmd run -n 2 examples/demo.py DATA_FOLDER
"""

import sys
from datetime import date
from pathlib import Path

import polars as pl

import polars_spmd as spmd

data = Path(sys.argv[1])

with spmd.SPMDEngine() as engine:
    # An ordinary Polars query. Every rank builds the same one, and reads its share of the files.
    orders = pl.scan_parquet(data / "orders.parquet")
    items = pl.scan_parquet(data / "lineitem.parquet")
    revenue = (
        orders.filter(pl.col("o_orderdate") >= date(1995, 1, 1))
        .join(items, left_on="o_orderkey", right_on="l_orderkey")
        .group_by("o_orderpriority")
        .agg(
            items=pl.len(),
            revenue=(pl.col("l_extendedprice") * (1 - pl.col("l_discount"))).sum(),
        )
        .sort("revenue", descending=True)
    )

    # Every rank must collect, and every rank gets the whole result.
    result = revenue.collect(engine=engine)

    if engine.rank == 0:
        print(engine.explain(revenue))
        print(result)
