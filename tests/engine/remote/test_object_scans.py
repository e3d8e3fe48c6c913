"""Scans of object storage with one driver."""

import polars as pl
from polars.testing import assert_frame_equal

from tests.support.s3_folder import FolderBuckets


def test_workers_share_one_listing_and_split_text(engine, rows, tmp_path):
    with FolderBuckets(tmp_path) as buckets:
        served = buckets.new_bucket()
        rows.write_parquet(served.path("t"), partition_by="part")
        rows.write_csv(served.path("t.csv"))
        table, text = served.scan(pl.scan_parquet, "t/"), served.scan(pl.scan_csv, "t.csv")
        query = table.filter(pl.col("part") > 0).join(text, on="id").sort("id")
        found = query.collect(engine=engine)
        listings = [each for each in served.take_requests() if each.path == f"{served.name}/t/"]
        assert len(listings) <= 3  # Ours before and after that of Polars.
        assert_frame_equal(found, query.collect())
