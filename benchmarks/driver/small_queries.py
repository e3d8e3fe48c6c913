"""A script of 200 small queries, which prints how long they took. It knows nothing of ranks."""

import json
import sys
import time

import polars as pl

QUERIES = 200


def main() -> None:
    path = sys.argv[1]
    rows = pl.read_parquet(path, n_rows=1000).with_columns(key=pl.col("id") % 7)
    rows.write_parquet(small := f"{path}.small")
    key, number, totals = pl.col("key"), pl.col("id"), []
    shapes = [
        lambda t, n: t.filter(number > n).select(number.sum()),
        lambda t, n: t.group_by(key).agg(number.sum() + n).sort(key).select(number),
        lambda t, n: t.join(t.select(number, other=key + n), on="id").select(pl.sum("other")),
        lambda t, n: t.with_columns(number * n).sort(number, descending=True).select(number),
    ]
    began = time.perf_counter()
    for count in range(QUERIES):
        table = rows.lazy() if count // len(shapes) % 2 else pl.scan_parquet(small)
        totals.append(shapes[count % len(shapes)](table, count).collect().item(0, 0))
    print(json.dumps([time.perf_counter() - began, totals]))


if __name__ == "__main__":
    main()
