"""Writes the made-up table that the manual's examples read: sales/*.parquet, in this folder."""

from pathlib import Path

import numpy as np
import polars as pl

ROWS = 50_000

random = np.random.default_rng(0)
Path("sales").mkdir(exist_ok=True)
for year in range(2023, 2027):
    shops, amounts = random.integers(100, size=ROWS), random.integers(1, 500, size=ROWS)
    table = pl.DataFrame({"year": year, "shop": shops, "amount": amounts})
    table.write_parquet(f"sales/{year}.parquet")
