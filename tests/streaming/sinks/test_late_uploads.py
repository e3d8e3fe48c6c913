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
            held.discard(path)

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


@pytest.mark.parametrize("target", ["delta", "parts"])
def test_a_refused_upload_waits_for_the_others(target, tmp_path, bucket, s3):
    has_raised, held, numbers = threading.Event(), set(), {}

    def refuse_one(method, path):
        if method == "PUT" and re.search(r"\.parquet|-part$", path):
            with s3.lock:
                number = numbers.setdefault(path, len(numbers))
            if number == 3:  # Also when Polars tries again.
                return 403
            held.add(path)
            has_raised.wait(0.3)
            held.discard(path)
        return None

    def write(engine):
        if target == "delta":
            return table.append(engine, rows.lazy())
        parts = pl.PartitionBy(f"{bucket.url}/t", key="part")
        return rows.lazy().sink_parquet(parts, engine=engine, **bucket.access)

    rows = pl.DataFrame({"id": range(5), "part": range(5)})
    table = target == "delta" and FORMATS[target](tmp_path, bucket).create(rows, "part")
    before, s3.intercept = bucket.contents(), refuse_one
    with pytest.raises(Exception, match=r"403|ermission"):
        on_ranks(write, 1)
    unfinished = held.copy()
    has_raised.set()

    assert (unfinished, bucket.contents()) == (set(), before)
