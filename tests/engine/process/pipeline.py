"""A script as users write it, which knows nothing of this package. Tests run it in two ways."""

import logging
import sys
import tempfile
from pathlib import Path

import polars as pl

logging.basicConfig(stream=sys.stdout, format="%(levelname)s %(message)s")
print("start", sys.argv[2:], __name__)


def digits(amount):
    if amount == 99_999:
        print("the largest amount")
        logging.warning("is %d", amount)
    return sum(int(digit) for digit in str(amount))


with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
    sales = pl.select(id=pl.int_range(1_500_000)).with_columns(
        shop=pl.col("id") % 7, amount=pl.col("id") * 7919 % 1_000_003
    )
    sales.write_parquet(source := Path(folder, "sales.parquet"))
    print(sales.head(3), pl.read_parquet(source).shape, sales["amount"].max())

    scan = pl.scan_parquet(source)
    print(scan.group_by("shop").agg(pl.col("amount", "id").sum()).sort("shop").collect())
    print(sales.head(20).lazy().select(pl.col("amount").sum()).collect())
    amounts = pl.LazyFrame({"amount": range(90_000, 100_000)})
    print(amounts.with_columns(digits=pl.col("amount").map_elements(digits, pl.Int64)).collect())

    scan.filter(pl.col("amount") > 999_000).sort("amount", "id").sink_csv(Path(folder, "top.csv"))
    print(Path(folder, "top.csv").read_text())
print("end")
