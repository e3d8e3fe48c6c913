"""Exchanges and results are saved whole, if that pays, and two attempts are never mixed."""

import random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from polars_spmd.streaming.executor.checkpoints import sources, stages
from polars_spmd.streaming.scans.operator import FileScan
from tests.support.checkpoints import ROWS


def reused(engine):
    steps = engine.profiles().filter(pl.col("strategy").str.contains("reused a checkpoint"))
    return steps["description"].unique().to_list()


def ending_with_an_error(job, query):
    """`query`, and then a step that fails once all its rows are there, unless the job resumes."""

    def program(engine):
        rows = query().sort(pl.all()).with_columns(last=job.tripled("key"))
        return rows.collect(engine=engine).drop("last"), reused(engine)

    return program


@pytest.mark.usefixtures("free_writes")
@pytest.mark.parametrize("ranks", [1, 2, 7])
def test_a_saved_exchange_is_read_on_any_number_of_ranks(job, ranks):
    def query():
        table = pl.scan_parquet(job.input)
        totals = table.group_by("key").agg(total=pl.sum("id"))
        return table.join(totals, on="key").filter(pl.col("total") > pl.col("id") * 8)

    job.interrupt(ending_with_an_error(job, query), 4, after=0, strategy="shuffle")
    result, read = job.resume(ending_with_an_error(job, query), ranks, strategy="shuffle")

    assert_frame_equal(result, query().sort(pl.all()).collect())
    assert [each.split(":")[0] for each in read] == [f"checkpoint of {result.height} rows"]


@pytest.mark.usefixtures("free_writes")
@pytest.mark.parametrize("seed", range(8))
def test_rows_routed_by_a_random_column_are_never_of_two_attempts(job, seed):
    def program(engine):
        table = pl.scan_parquet(job.input).with_columns(pl.col("key").shuffle()).cache()
        sums = table.group_by("key").agg(total=pl.sum("id"))
        rows = table.join(sums, on="key").with_columns(score=job.tripled("key"))
        return rows.collect(engine=engine)

    draws, options = random.Random(seed), {"strategy": "shuffle", "fallback": "silent"}
    for _ in range(2):
        job.interrupt(program, draws.randint(1, 4), after=100, resume=True, **options)
        for piece in job.pieces():
            if draws.random() < 0.15:
                piece.unlink()
    result = job.resume(program, draws.randint(1, 4), **options)

    assert result["id"].sort().to_list() == list(range(ROWS))
    expected = result.with_columns(total=pl.sum("id").over("key"), score=3 * pl.col("key"))
    assert_frame_equal(result, expected)


@pytest.mark.usefixtures("free_writes")
def test_a_table_that_a_later_joins_keys_have_filtered_is_not_saved(job):
    def joined_to(keys):
        totals = pl.scan_parquet(job.input).group_by("key").agg(pl.sum("id"))
        return totals.join(pl.LazyFrame({"key": keys}), on="key")

    job.interrupt(ending_with_an_error(job, lambda: joined_to([1])), after=0, strategy="prune")
    result, _ = job.resume(ending_with_an_error(job, lambda: joined_to([2, 3])), strategy="prune")

    assert_frame_equal(result, joined_to([2, 3]).sort(pl.all()).collect())


@pytest.mark.parametrize("call", ["collect", "collect_all", "collect_local", "execute", "empty"])
def test_a_finished_query_gives_the_same_rows_without_running(job, call):
    def program(engine):
        rows = job.scored().with_columns(pl.col("key").shuffle())
        if call == "collect_all":
            return pl.concat(pl.collect_all([rows.head(9), rows], engine=engine))
        if call == "collect_local":
            return pl.concat(engine.comm.allgather(engine.collect_local(rows)))
        if call == "execute":
            return rows.execute(engine=engine).lazy().reverse().collect(engine=engine)
        return rows.filter(pl.col("score") < (0 if call == "empty" else 99)).collect(engine=engine)

    first = job.stop_after(program, fallback="silent")

    assert_frame_equal(job.resume(program, 4, fallback="silent"), first)
    assert job.calls == 0
    assert job.leftovers() == []


def test_a_cheap_scan_is_never_copied(job, monkeypatch):
    monkeypatch.setattr(stages, "_LEAST_SECONDS_OF_SCAN", 60)  # However busy the machine is.
    pl.select(id=pl.int_range(1_000_000)).write_parquet(job.input)

    def program(engine):
        table = pl.scan_parquet(job.input).filter(pl.col("id") > 5)
        table.sink_parquet(job.output, engine=engine)
        return table.collect(engine=engine).height

    assert job.stop_after(program) == 999_994
    assert job.pieces() == []
    assert job.resume(program) == 999_994


@pytest.mark.usefixtures("free_writes")
@pytest.mark.parametrize(("before", "after"), [(1, 3), (2, 1), (2, 7)])
def test_a_scan_of_many_files_goes_on_behind_those_that_it_has_read(
    job, before, after, monkeypatch
):
    (folder := job.folder / "texts").mkdir()
    for at, part in enumerate(job.rows.iter_slices(10)):
        part.write_csv(folder / f"{at:02}.csv")
    query = pl.scan_csv(folder).filter(pl.col("id") % 3 == 0).with_columns(-pl.col("key"))
    read, of_files = [], FileScan.of_files

    def reading(scan, positions):
        if len(read) >= most_files:
            raise ZeroDivisionError
        read.extend(positions)
        return of_files(scan, positions)

    def program(engine):
        return query.clone().collect(engine=engine)

    monkeypatch.setattr(FileScan, "of_files", reading)
    monkeypatch.setattr(sources, "GROWTH", 1)
    most_files = 32
    job.interrupt(program, before, settings={"resumable_scan": (0, 1)})
    most_files, read[:] = 40, []

    assert_frame_equal(job.resume(program, after), query.collect())
    assert 0 < len(read) <= 8 + before


@pytest.mark.usefixtures("free_writes")
def test_a_scan_that_branches_share_is_not_saved_as_one_of_theirs(job):
    def query():
        table = pl.scan_parquet(job.input)
        return pl.concat([table.select("id"), table.select(id="key")]).with_row_index()

    def program(engine):
        return query().with_columns(job.tripled()).collect(engine=engine)

    job.interrupt(program, after=0, strategy="shared scans")
    expected = query().with_columns(pl.col("id") * 3).collect()
    assert_frame_equal(job.resume(program), expected)
