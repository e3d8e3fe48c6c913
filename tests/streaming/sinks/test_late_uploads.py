"""A query that fails while its sink uploads must leave no object, then or later."""

import re
import threading
from functools import partialmethod

import numpy as np
import polars as pl
import pytest
from polars.io.plugins import register_io_source

from tests.streaming.lakehouse.support import FORMATS
from tests.support.ranks import on_ranks

ROWS = pl.DataFrame({"id": np.random.default_rng(0).integers(1 << 62, size=200_000)})


@pytest.mark.parametrize("error", [ValueError, pl.exceptions.PanicException])
@pytest.mark.parametrize("target", [*FORMATS, "parts", "file"])
def test_uploads_end_before_the_error(target, error, tmp_path, bucket, s3, monkeypatch):
    has_begun, has_raised, held = threading.Event(), threading.Event(), set()

    def hold_first_upload(method, path):
        if (
            method == "PUT"
            and re.search(r"\.parquet|-part$|partNumber", path)
            and not has_begun.is_set()
        ):
            held.add(path)
            has_begun.set()
            has_raised.wait(0.3)
            held.remove(path)

    def batches(*_):
        for _ in range(500):
            if has_begun.is_set():
                raise error("a bad row")
            yield ROWS

    def write(engine):
        rows = register_io_source(batches, schema=ROWS.schema)
        if target in FORMATS:
            return table.append(engine, rows)
        path = pl.PartitionBy(f"{bucket.url}/t") if target == "parts" else f"{bucket.url}/t"
        return rows.sink_parquet(path, engine=engine, **bucket.access)

    if target in FORMATS:
        table = FORMATS[target](tmp_path, bucket).create(ROWS.head(1))
    small_files = partialmethod(pl.PartitionBy.__init__, max_rows_per_file=ROWS.height)
    monkeypatch.setattr(pl.PartitionBy, "__init__", small_files)
    before, s3.intercept = bucket.contents(), hold_first_upload
    with pytest.raises((Exception, pl.exceptions.PanicException), match="a bad row"):
        on_ranks(write, 1, fallback="silent")
    unfinished = held.copy()
    has_raised.set()

    assert (unfinished, bucket.contents(), bucket.unfinished_uploads()) == (set(), before, 0)
