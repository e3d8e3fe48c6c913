"""Sinks built with `lazy=True`, alone and together."""

import io

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from tests.streaming.sinks.support import TABLE, contents, fails_cleanly, spread
from tests.support.ranks import on_ranks

CSV = TABLE.write_csv().encode()


def test_nothing_is_written_until_it_is_collected(tmp_path):
    def work(engine):
        one = spread(engine).sink_csv(tmp_path / "a/out", mkdir=True, lazy=True, engine=engine)
        parts = spread(engine).sink_csv(pl.PartitionBy(tmp_path / "b", key="key"), lazy=True)
        assert "sink Csv to" in engine.explain(one)
        assert "on every rank" in engine.explain(pl.collect_all([one, parts], lazy=True))
        assert contents(tmp_path) == {}
        engine.comm.barrier()
        return one.collect(engine=engine).shape

    assert on_ranks(work) == [(0, 0)] * 3
    assert contents(tmp_path) == {"a": None, "a/out": CSV}


@pytest.mark.parametrize("lazy", [False, True])
def test_a_shared_subplan_runs_once(tmp_path, lazy):
    seen, batches, reports = [], [], []

    def note(values):
        seen.extend(values)
        return values

    def work(engine):
        noted = pl.col("n").map_batches(note, pl.Int64, is_elementwise=True)
        shared = spread(engine).with_columns(noted)
        parts = pl.PartitionBy(tmp_path / "parts", max_rows_per_file=4)
        sinks = [
            shared.sink_csv(tmp_path / "out", lazy=True),
            shared.sink_parquet(parts, sinked_paths_callback=reports.append, lazy=True),
            shared.filter(key="a").sink_batches(batches.append, lazy=True),
        ]
        if lazy:
            return pl.collect_all(sinks, lazy=True).collect(engine=engine).shape == (0, 0)
        results = pl.collect_all([*sinks, shared.select(pl.len())], engine=engine)
        return [each.rows() for each in results] == [[], [], [], [(20,)]]

    assert on_ranks(work) == [True] * 3
    assert sorted(seen) == TABLE["n"].to_list()
    assert (tmp_path / "out").read_bytes() == CSV
    assert_frame_equal(pl.read_parquet(tmp_path / "parts"), TABLE)
    assert_frame_equal(pl.concat(batches), TABLE.filter(key="a"))
    assert [sum(each.num_rows for each in report.paths) for report in reports] == [20]


def test_other_ways_to_run_it(tmp_path):
    def work(engine):
        table = spread(engine)
        table.sink_csv(tmp_path / "a", lazy=True).execute(engine=engine)
        query = table.sink_csv(tmp_path / "b", lazy=True).collect(engine=engine, background=True)
        query.fetch_blocking()

    on_ranks(work)
    assert contents(tmp_path) == {"a": CSV, "b": CSV}


def test_a_lazy_sink_to_a_file_object_falls_back():
    def work(engine):
        file = io.BytesIO()
        TABLE.lazy().sink_csv(file, lazy=True).collect(engine=engine)
        return file.getvalue()

    assert on_ranks(work, fallback="silent") == [CSV, b"", b""]
    with pytest.raises(spmd.FallbackError, match="sink"):
        on_ranks(work)


@pytest.mark.parametrize("together", [False, True])
def test_a_lazy_sink_to_a_path_that_cannot_be_staged_is_refused(tmp_path, together):
    TABLE.write_parquet(tmp_path / "in")

    def write(engine):
        with (tmp_path / "in").open("rb") as file:
            sink = pl.scan_parquet(file).sink_parquet(tmp_path / "in", lazy=True)
            if together:
                sink = pl.collect_all(
                    [TABLE.lazy().sink_csv(io.BytesIO(), lazy=True), sink], lazy=True
                )
            sink.collect(engine=engine)

    fails_cleanly(tmp_path, write, spmd.SPMDError, "cannot be staged")


@pytest.mark.parametrize(
    "run",
    [
        lambda sink, engine: sink.select(pl.len()).collect(engine=engine),
        lambda sink, engine: list(sink.collect_batches(engine=engine)),
    ],
)
def test_a_sink_is_not_an_input(tmp_path, run):
    fails_cleanly(
        tmp_path,
        lambda engine: run(spread(engine).sink_csv(tmp_path / "out", lazy=True), engine),
        pl.exceptions.InvalidOperationError,
        "sink",
    )
