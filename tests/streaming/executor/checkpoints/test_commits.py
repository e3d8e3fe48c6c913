"""A commit that has happened is not made twice, and one that has not is made once."""

import shutil

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.streaming.executor.checkpoints.job import CheckpointJob
from tests.streaming.lakehouse.support import Delta, Iceberg
from tests.support.checkpoints import ROWS

CANNOT_RESUME = "this job cannot be resumed"


def target_of(job, kind):
    """What to pass to a sink, and to a scan."""
    if kind == "file":
        return job.output, job.output
    return pl.PartitionBy(job.folder / "parts", key="key"), job.folder / "parts"


def read(path):
    return pl.read_parquet(path).sort("id")


def lose_records(job):
    for record in job.checkpoints.glob("*/queries/*"):
        record.write_bytes(record.read_bytes()[1:])


@pytest.mark.parametrize("has_records", [True, False])
@pytest.mark.parametrize("kind", ["file", "parts"])
def test_one_is_added_once_to_a_table_in_place(job, kind, has_records):
    target, path = target_of(job, kind)
    job.rows.with_columns(old=0).lazy().sink_parquet(target)

    def program(engine):
        # It cannot even be planned on its own output.
        pl.scan_parquet(path).with_columns(pl.col("id") + 1).drop("old").sink_parquet(
            target, engine=engine
        )
        return pl.scan_parquet(path).select(job.tripled().sum()).collect(engine=engine).item()

    job.interrupt(program)
    assert_frame_equal(read(path), job.rows.with_columns(pl.col("id") + 1))  # No scan meets it.
    assert len([each for each in job.leftovers() if ".spmd-done-" in each]) == 1
    if not has_records:
        lose_records(job)

    assert job.resume(program) == 3 * sum(range(1, ROWS + 1))
    assert_frame_equal(read(path), job.rows.with_columns(pl.col("id") + 1))
    assert job.leftovers() == []


def test_a_loop_of_equal_updates_goes_on_where_it_was(job):
    def updating(times):
        def program(engine):
            for _ in range(times):
                rows = pl.scan_parquet(job.input).with_columns(pl.col("id") + 1)
                rows.sink_parquet(job.input, engine=engine)

        return program

    job.stop_after(updating(2))
    job.stop_after(updating(3), resume=True)
    job.resume(updating(5))

    assert_frame_equal(read(job.input), job.rows.with_columns(pl.col("id") + 5))
    assert job.leftovers() == []


@pytest.mark.parametrize("through", ["a file", "memory"])
def test_an_input_that_a_later_query_has_overwritten_is_not_read_again(job, through):
    def program(engine):
        rows = pl.scan_parquet(job.input)
        rows.sink_parquet(job.output, engine=engine)
        old = pl.scan_parquet(job.output) if through == "a file" else rows.collect(engine=engine)
        old.lazy().with_columns(pl.col("id") + 1).sink_parquet(job.input, engine=engine)

    job.stop_after(program)
    job.resume(program)

    assert_frame_equal(read(job.output), job.rows)
    assert_frame_equal(read(job.input), job.rows.with_columns(pl.col("id") + 1))


@pytest.mark.parametrize("source", ["input.parquet", "*.parquet"])
def test_an_edited_query_does_not_read_what_a_later_one_has_written(job, source):
    target = job.input if source == "input.parquet" else job.folder / "more.parquet"

    def counting(name):
        def program(engine):
            pl.scan_parquet(job.folder / source).select(pl.len().alias(name)).collect(engine=engine)
            job.rows.lazy().head(5).sink_parquet(target, engine=engine)

        return program

    job.stop_after(counting("rows"))
    with pytest.raises(spmd.SPMDError, match=f"{CANNOT_RESUME}.*went on to overwrite"):
        job.resume(counting("count"))


def test_a_script_may_leave_out_a_sink_whose_file_exists(job):
    def writing(engine):
        job.scored().sink_parquet(job.output, engine=engine)

    def reading(engine):
        return pl.scan_parquet([job.output]).collect(engine=engine)

    job.stop_after(writing)
    assert_frame_equal(job.resume(reading), job.expected)


@pytest.mark.parametrize("is_moved", [False, True])
def test_the_script_finds_each_version_of_a_scratch_file(job, is_moved):
    def program(engine):
        found = []
        for row in range(3):
            pl.scan_parquet(job.input).filter(id=row).sink_parquet(job.output, engine=engine)
            if engine.rank == 0:
                found += pl.read_parquet(job.output)["id"].to_list()
                if is_moved:
                    job.output.rename(job.folder / f"{row}.parquet")
            engine.comm.barrier()
        return found

    assert job.stop_after(program) == job.resume(program) == [0, 1, 2]


def test_a_table_that_the_script_has_read_by_itself_is_not_updated_twice(job):
    def program(engine):
        rows = pl.read_parquet(job.input).with_columns(pl.col("id") + 1)
        engine.comm.barrier()
        rows.lazy().sink_parquet(job.input, engine=engine)

    job.stop_after(program)
    with pytest.raises(spmd.SPMDError, match=f"{CANNOT_RESUME}.*other rows"):
        job.resume(program)
    assert_frame_equal(read(job.input), job.rows.with_columns(pl.col("id") + 1))


@pytest.mark.parametrize("change", ["nothing", "removed", "one part", "replaced", "input"])
@pytest.mark.parametrize("kind", ["file", "parts"])
def test_a_finished_sink_is_written_again_only_if_its_output_or_input_has_changed(
    job, kind, change
):
    target, path = target_of(job, kind)

    def program(engine):
        reports = []
        job.scored().sink_parquet(target, engine=engine, sinked_paths_callback=reports.append)
        return sum(each.num_rows for report in reports for each in report.paths)

    job.stop_after(program)
    file = max(job.folder.glob("parts/*/*"), default=job.output)
    before = file.stat().st_mtime_ns
    if change == "input":
        job.rows = job.rows.with_columns(pl.col("id") * 2)
        job.rows.write_parquet(job.input)
    elif change == "removed" and kind == "parts":
        shutil.rmtree(path)
    elif change == "replaced":
        pl.read_parquet(file).with_columns(score=pl.col("id")).write_parquet(file)
    elif change != "nothing":
        file.unlink()

    assert job.resume(program, 3) == ROWS
    assert_frame_equal(read(path), job.expected)
    assert (file.exists() and file.stat().st_mtime_ns == before) == (change == "nothing")
    assert job.leftovers() == []


def test_a_commit_that_was_not_recorded_is_found_by_its_token(job, monkeypatch):
    def program(engine):
        rows = pl.scan_parquet(job.input).with_columns(pl.col("id") + 1)
        rows.sink_parquet(job.input, engine=engine)

    def only_at_first(self, name, record, say, **options):
        if record.outputs is None:
            note(self, name, record, say, **options)

    note = CheckpointJob.note
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointJob, "note", only_at_first)
        job.stop_after(program)
    job.resume(program)

    assert_frame_equal(read(job.input), job.rows.with_columns(pl.col("id") + 1))
    assert job.leftovers() == []


def test_a_commit_that_was_undone_leaves_no_token(job):
    def updating(callback):
        rows = pl.scan_parquet(job.input).with_columns(pl.col("id") + 1)
        return lambda e: rows.clone().sink_parquet(
            job.input, engine=e, sinked_paths_callback=callback
        )

    job.interrupt(updating(lambda _: 1 / 0), after=None)
    job.resume(updating(lambda _: None))

    assert_frame_equal(read(job.input), job.rows.with_columns(pl.col("id") + 1))


@pytest.fixture(params=[Delta, Iceberg])
def table(request, job):
    (job.folder / "table").mkdir()
    table = request.param(job.folder / "table")
    table.create(job.rows.head(0))
    return table


@pytest.mark.parametrize("has_records", [True, False])
def test_each_of_equal_appends_is_made_once(job, table, has_records):
    def appending(times):
        def program(engine):
            for _ in range(times):
                table.append(engine, pl.scan_parquet(job.input))

        return program

    job.stop_after(appending(2))
    if not has_records:
        lose_records(job)
    job.resume(appending(3))

    assert_frame_equal(table.rows().sort("id"), pl.concat([job.rows] * 3).sort("id"))


def test_an_append_whose_query_has_changed_is_refused(job, table):
    def appending(limit):
        return lambda engine: table.append(engine, job.scored().drop("score").head(limit))

    job.stop_after(appending(10))
    with pytest.raises(spmd.SPMDError, match=f"{CANNOT_RESUME}.*with another query"):
        job.resume(appending(20))
    assert table.rows().height == 10


def test_an_append_of_new_files_under_the_same_glob_is_neither_skipped_nor_repeated(job, table):
    def program(engine):
        table.append(engine, pl.scan_parquet(job.folder / "*.parquet"))

    job.stop_after(program)
    shutil.copy(job.input, job.folder / "more.parquet")
    with pytest.raises(spmd.SPMDError, match=f"{CANNOT_RESUME}.*more.parquet has changed"):
        job.resume(program)
    assert table.rows().height == ROWS


def test_an_overwrite_is_not_made_again_under_a_later_append(job, table):
    def program(engine):
        table.overwrite(engine, engine.partitioned(job.rows[: 5 * (engine.rank == 0)]))
        table.append(engine, pl.scan_parquet(job.input))

    job.stop_after(program)
    job.resume(program)

    assert table.rows().height == 5 + ROWS


@pytest.mark.parametrize("second_run_stops_after", [1, 2, 3])
def test_the_script_finds_each_version_of_a_table(job, table, second_run_stops_after):
    def versions(engine, count=3):
        found = []
        for row in range(count):
            table.overwrite(engine, pl.scan_parquet(job.input).filter(id=row))
            found += table.rows()["id"].to_list()
            engine.comm.barrier()
        return found

    def program(engine):
        return versions(engine), table.scan().collect(engine=engine)["id"].item()

    assert job.stop_after(program) == ([0, 1, 2], 2)
    found = job.stop_after(lambda engine: versions(engine, second_run_stops_after), resume=True)
    assert found == [*range(second_run_stops_after)]
    assert job.resume(program) == ([0, 1, 2], 2)


def test_overwrites_under_a_later_append_are_skipped_with_a_warning(job, table, caplog):
    def program(engine):
        for row in range(2):
            table.overwrite(engine, pl.scan_parquet(job.input).filter(id=row))
        table.append(engine, pl.scan_parquet(job.input).filter(id=2))

    job.stop_after(program)
    commits = table.commits()
    job.resume(program)

    assert (table.commits(), table.rows()["id"].sort().to_list()) == (commits, [1, 2])
    assert caplog.text.count("reads the table without the engine gets the later rows") == 1


def test_a_table_is_updated_in_place_once_and_overwritten_anew_from_a_new_input(job, table):
    def update(engine):
        table.overwrite(engine, table.scan().with_columns(pl.col("id") + 1))

    def overwrite(engine):
        table.overwrite(engine, pl.scan_parquet(job.input))

    job.stop_after(overwrite)
    job.rows.head(7).write_parquet(job.input)
    job.resume(overwrite)
    job.stop_after(update)
    job.resume(update)

    assert table.rows()["id"].sort().to_list() == list(range(1, 8))


def test_a_table_that_the_job_has_created_is_no_error(job):
    def program(engine):
        engine.sink_delta(job.scored(), job.folder / "table")

    job.stop_after(program)
    job.resume(program)

    assert_frame_equal(pl.read_delta(job.folder / "table").sort("id"), job.expected)
    assert job.calls == 0


@pytest.mark.parametrize("is_same", [True, False])
def test_an_append_from_a_file_that_was_fetched_again_goes_by_its_bytes(job, table, is_same):
    def fetch(rows):
        rows.write_csv(job.folder / "today.csv")

    def program(engine):
        table.append(engine, pl.scan_csv(job.folder / "today.csv"))

    fetch(job.rows)
    job.stop_after(program)
    fetch(job.rows if is_same else job.rows.reverse())
    if is_same:
        job.resume(program)
    else:
        with pytest.raises(spmd.SPMDError, match=f"{CANNOT_RESUME}.*today.csv has changed"):
            job.resume(program)
    assert table.rows().height == ROWS


def test_an_append_with_other_values_in_its_udf_is_not_taken_for_done(job, table):
    def appending(model):
        key = pl.col("key").map_elements(lambda _: model, pl.Int64)
        return lambda engine: table.append(engine, pl.scan_parquet(job.input).with_columns(key))

    job.stop_after(appending(1))
    with pytest.raises(spmd.SPMDError, match=f"{CANNOT_RESUME}.*other values"):
        job.resume(appending(2))


def test_a_script_that_appends_once_its_table_exists_adds_its_rows_once(job):
    def writing(mode):
        rows, path = pl.scan_parquet(job.input), job.folder / "table"
        return lambda engine: engine.sink_delta(rows.clone(), path, mode=mode)

    job.stop_after(writing("error"))
    job.resume(writing("append"))

    assert_frame_equal(pl.read_delta(job.folder / "table").sort("id"), job.rows)
