"""A run with another command line may be another job, whose commits are not this one's."""

import sys

import polars as pl
import pytest

import polars_spmd as spmd
from tests.streaming.lakehouse.support import Delta
from tests.support.checkpoints import ROWS


@pytest.fixture
def table(job):
    (job.folder / "table").mkdir()
    table = Delta(job.folder / "table")
    table.create(job.rows.head(0))
    return table


@pytest.fixture
def arguments(monkeypatch):
    return lambda *given: monkeypatch.setattr(sys, "argv", ["daily.py", *map(str, given)])


def of_day(job, day):
    """Only the UDF tells the days apart."""
    key = pl.col("key").map_elements(lambda _: day, pl.Int64)
    return pl.scan_parquet(job.input).with_columns(key)


def days_in(table):
    return dict(table.rows()["key"].value_counts().rows())


def test_each_day_is_appended_once(job, table, arguments):
    def appending(day):
        arguments(day)
        return lambda engine: table.append(engine, of_day(job, day))

    job.stop_after(appending(1))
    job.resume(appending(2))
    job.resume(appending(1))

    assert days_in(table) == {1: ROWS, 2: ROWS}
    assert job.leftovers() == []


def test_another_flag_repeats_no_append(job, table, arguments):
    def program(engine):
        table.append(engine, of_day(job, 1))

    arguments()
    job.stop_after(program)
    arguments("--verbose")
    job.resume(program)

    assert days_in(table) == {1: ROWS}


def test_an_append_is_made_again_after_this_jobs_own_overwrite(job, table, arguments):
    def rebuilding(day):
        def program(engine):
            table.overwrite(engine, of_day(job, day))
            table.append(engine, of_day(job, 0))

        arguments(day)
        return program

    job.stop_after(rebuilding(1))
    job.resume(rebuilding(2))

    assert days_in(table) == {0: ROWS, 2: ROWS}


def test_an_append_that_two_jobs_have_in_common_is_refused(job, table, arguments):
    def appending(day):
        def program(engine):
            table.append(engine, of_day(job, day))
            table.append(engine, of_day(job, 0).select("key", "id"))

        arguments(day)
        return program

    job.stop_after(appending(1))
    with pytest.raises(spmd.SPMDError, match="whether that was this job"):
        job.resume(appending(2))
    assert days_in(table) == {0: ROWS, 1: ROWS, 2: ROWS}


def test_a_run_that_another_has_repeated_is_not_resumed(job, table):
    def program(engine):
        table.append(engine, of_day(job, 1))

    job.stop_after(program)
    job.run(program)
    job.resume(program)

    assert days_in(table) == {1: 3 * ROWS}
