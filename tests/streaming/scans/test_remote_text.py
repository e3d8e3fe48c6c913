"""Text in object storage is split at records, with ranged requests."""

import gzip
import itertools
import os
import random
from contextlib import suppress

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from polars_spmd.streaming.scans import records, remote_text, text
from tests.streaming.scans.support import heights, shares, table
from tests.streaming.scans.test_csv_fuzz import random_scan
from tests.support.ranks import on_ranks

QUOTED = table(120_000).with_columns(name=pl.format('a,"\n{}', "name"))


@pytest.mark.parametrize(("kind", "passes"), [("csv", 2), ("ndjson", 1), ("lines", 1)])
def test_a_byte_is_fetched_once_or_twice_with_little_held(served, monkeypatch, kind, passes):
    path = served.path("t.txt")
    QUOTED.write_csv(path) if kind == "csv" else QUOTED.write_ndjson(path)
    query = served.scan(getattr(pl, f"scan_{kind}"), "t.txt", include_file_paths="file")
    expected = query.collect()
    monkeypatch.setattr(records, "_LARGEST_WINDOW", 1 << 15)
    monkeypatch.setattr(text, "_FIRST_BLOCK", 1 << 15)
    monkeypatch.setattr(text, "_LARGEST_BLOCK", 1 << 17)
    monkeypatch.setattr(remote_text, "_AHEAD_BYTES", 1 << 18)
    monkeypatch.setattr(remote_text, "_HELD_BYTES", 6 << 16)
    served.take_requests()
    parts = on_ranks(lambda engine: engine.collect_local(query), 3, "unforced")
    assert_frame_equal(pl.concat(parts), expected)
    assert all(0.3 < part.height / expected.height < 0.37 for part in parts)
    fetched = [each.length for each in served.take_requests()]
    assert max(fetched) <= 1 << 16
    assert sum(fetched) < (passes + 0.3) * path.stat().st_size


def test_positions_compressed_objects_and_empty_ranks(served):
    table(30).write_csv(served.path("t/a.csv"))
    served.path("t/b.csv").write_bytes(gzip.compress(table(30, 30).write_csv().encode()))
    table(1, 60).write_csv(served.path("t/c.csv"))
    shares(served.scan(pl.scan_csv, "t/*", row_index_name="at", n_rows=50), 4)
    assert sorted(heights(served.scan(pl.scan_csv, "t/c.csv"))) == [0, 0, 1]


@pytest.mark.filterwarnings("ignore:CSV malformed")
def test_a_stray_quote_leaves_the_object_to_one_rank(served):
    served.path("t.csv").write_text(
        "a,b\n" + "1,x\n" * 20 + '2,5" pipe\n3,6" pipe\n' + "4,y\n" * 20
    )
    assert sorted(heights(served.scan(pl.scan_csv, "t.csv", ignore_errors=True))) == [0, 0, 42]


def test_any_cut_and_any_page_give_plain_polars_rows(served, monkeypatch):
    monkeypatch.setattr(records, "_FIRST_WINDOW", 5)
    monkeypatch.setattr(records, "_LARGEST_WINDOW", 20)
    monkeypatch.setattr(remote_text, "_SMALLEST_PAGE", 37)
    monkeypatch.setattr(remote_text, "_HELD_BYTES", 150)
    monkeypatch.setattr(remote_text, "_AHEAD_BYTES", 70)
    names, rng, readable = itertools.count(), random.Random(1), []

    def scan(texts, **options):
        folder = next(names)
        for at, content in enumerate(texts):
            served.path(f"{folder}/{at}.csv").write_bytes(content)
        return served.scan(pl.scan_csv, f"{folder}/*.csv", **options)

    for _ in range(int(os.environ.get("CSV_FUZZ_SEEDS", "3")) * 4):
        with suppress(pl.exceptions.PolarsError):
            readable.append((query := random_scan(rng, scan), query.collect()))
    assert len(readable) > 4
    found = on_ranks(lambda engine: [query.collect(engine=engine) for query, _ in readable])[0]
    for (_, expected), rows in zip(readable, found, strict=True):
        assert_frame_equal(rows, expected)
