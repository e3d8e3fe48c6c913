"""The `spmd_engine` takes the marker's options, and spreads every input over its ranks."""

import gzip
import io

import polars as pl
import pytest

import polars_spmd as spmd
from polars_spmd.testing import assert_matches_polars

pytestmark = pytest.mark.spmd(3, fallback="raise")

FORMATS = ["parquet", "ipc", "csv", "ndjson"]


def numbers(count):
    """The first row is most of the bytes, so that a cut by size would not do."""
    return pl.DataFrame({"n": range(count), "text": ["long" * 500, *"x" * (count - 1)]})


def heights(engine, query):
    return engine.comm.allgather(engine.collect_local(query).height)


def scan_of(engine, kind, folder, *files):
    paths = [folder / f"{at}.{kind}" for at in range(len(files))]
    for rows, path in zip(files, paths, strict=True) if engine.rank == 0 else ():
        getattr(rows, f"write_{kind}")(path)
    return getattr(pl, f"scan_{kind}")(engine.comm.broadcast(paths))


@pytest.mark.parametrize(("count", "expected"), [(3000, [1000] * 3), (3, [1] * 3), (2, [0, 1, 1])])
def test_a_plain_frame(spmd_engine, count, expected):
    assert heights(spmd_engine, numbers(count).lazy()) == expected
    assert_matches_polars(numbers(count).lazy(), spmd_engine)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("counts", [[3], [300], [1, 4, 1]])
def test_small_files(spmd_engine, tmp_path, kind, counts):
    scan = scan_of(spmd_engine, kind, tmp_path, *map(numbers, counts))
    assert heights(spmd_engine, scan) == [sum(counts) // 3] * 3
    assert heights(spmd_engine, scan.head(3)) == [1, 1, 1]
    for query in (
        scan,
        scan.head(2),
        scan.slice(1, 4).select("n"),
        scan.with_row_index().filter(pl.col("n") > 0),
        scan.select(pl.len()),
        scan.select(pl.col("n").sum()),
    ):
        assert_matches_polars(query, spmd_engine)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("options", [{}, {"n_rows": 3}, {"row_index_name": "at"}])
def test_the_options_of_a_scan(spmd_engine, kind, options):
    getattr(numbers(7), f"write_{kind}")(file := io.BytesIO())
    scan = getattr(pl, f"scan_{kind}")(file.getvalue(), **options)
    assert min(heights(spmd_engine, scan)) > 0
    assert_matches_polars(scan, spmd_engine)


@pytest.mark.parametrize(
    ("scan", "text"),
    [
        (pl.scan_csv, gzip.compress(b"n\n1\n2\n3\n", mtime=0)),
        (pl.scan_csv, b'n,text\n1,"a\nb\nc"\n\n2,d\n3,e'),
        (pl.scan_ndjson, b'\n{"n":1}\n\n{"n":2}\n{"n":3}\n\n'),
    ],
)
def test_text_that_is_hard_to_cut(spmd_engine, scan, text):
    assert min(heights(spmd_engine, scan(text))) > 0
    assert_matches_polars(scan(text), spmd_engine)


@pytest.mark.parametrize("kind", ["parquet", "csv"])
@pytest.mark.parametrize("count", [0, 1])
def test_fewer_rows_than_ranks(spmd_engine, tmp_path, kind, count):
    scan = scan_of(spmd_engine, kind, tmp_path, numbers(1).head(count))
    assert sum(heights(spmd_engine, scan)) == count
    assert_matches_polars(scan, spmd_engine)


@pytest.mark.parametrize("kind", ["frame", "parquet"])
def test_both_sides_of_a_join(spmd_engine, tmp_path, kind):
    large, small = numbers(300).lazy(), numbers(3).lazy()
    if kind != "frame":
        small = scan_of(spmd_engine, kind, tmp_path, numbers(3))
    query = large.join(small, left_on=pl.col("n") % 3, right_on="n")
    assert min(heights(spmd_engine, query)) > 0
    # A rank sends only what it holds, and nothing of a side that every rank has read whole.
    steps = spmd_engine.profiles().filter(step="exchange", rank=spmd_engine.rank)
    assert steps.filter(pl.col("description").str.contains("right side"))["sent_rows"].sum() > 0
    assert_matches_polars(query, spmd_engine, check_row_order=False)


@pytest.mark.parametrize(
    "step",
    [
        lambda rows: rows.group_by("n").len(),
        lambda rows: rows.group_by("n").agg(pl.col("text").str.len_bytes().median()),
        lambda rows: rows.group_by("n", maintain_order=True).len(),
        lambda rows: rows.unique("n"),
        lambda rows: rows.sort("n", descending=True),
        lambda rows: rows.with_columns(size=pl.len().over("n")),
        lambda rows: rows.join(rows.group_by("n").len(), on="n"),
    ],
)
def test_a_small_intermediate_result(spmd_engine, step):
    query = step(numbers(60).lazy())
    assert min(heights(spmd_engine, query)) > 0
    assert_matches_polars(query, spmd_engine, check_row_order=False)


@pytest.mark.spmd(2, fallback="raise", local_engine="in-memory", memory_limit="256MiB")
def test_the_options_reach_the_engine(spmd_engine):
    assert spmd_engine.plan_engine == "in-memory"
    with pytest.raises(spmd.SPMDError, match="fallback"):
        numbers(3).lazy().map_batches(lambda rows: rows).collect(engine=spmd_engine)
