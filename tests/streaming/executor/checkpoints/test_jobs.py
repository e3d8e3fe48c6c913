"""Which job is resumed, what is removed, and what happens when the folder fails."""

import errno
import threading

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.engine.cli import main
from polars_spmd.streaming.executor.checkpoints import gate, ranges
from polars_spmd.streaming.executor.checkpoints.folder import CheckpointFolder
from polars_spmd.streaming.executor.checkpoints.job import CheckpointJob
from polars_spmd.streaming.executor.checkpoints.saved_runs import SavedProjection
from tests.support.checkpoints import ROWS, Job, awaiting_queries

pytestmark = pytest.mark.usefixtures("free_writes")


def sinking(job):
    return lambda engine: job.scored().sink_parquet(job.output, engine=engine)


@pytest.fixture
def other(job):
    """Another job with the same checkpoint folder."""
    (job.folder / "other").mkdir()
    other = Job(job.folder / "other")
    other.checkpoints = job.checkpoints
    return other


def test_a_job_neither_reuses_nor_removes_a_dead_jobs_files(job, other):
    job.interrupt(sinking(job))
    saved = job.pieces()
    other.resume(sinking(other))
    assert (other.calls, job.pieces()) == (ROWS, saved)

    job.resume(sinking(job))
    assert job.calls <= 0.35 * ROWS
    assert_frame_equal(pl.read_parquet(job.output), pl.read_parquet(other.output))
    assert job.leftovers() == []


def test_a_failed_query_saves_before_its_error_and_never_after(job, monkeypatch):
    computed, engines, may_go_on = SavedProjection._computed, [], threading.Event()

    def held_up(runs, rows):
        result = computed(runs, rows)
        if ROWS // 2 in rows["id"]:
            engines[0].cancel("held up")
            may_go_on.wait(60)
        return result

    def program(engine):
        engines.append(engine)
        sinking(job)(engine.with_options(name="held up"))

    monkeypatch.setattr(ranges, "_FRACTION", 2)  # Nothing is due until the query ends.
    monkeypatch.setattr(SavedProjection, "_computed", held_up)
    with awaiting_queries():
        with pytest.raises(spmd.QueryCancelledError):
            job.run(program, 1)
        saved = job.pieces()
        may_go_on.set()

    assert job.pieces() == saved
    assert 0.4 * ROWS < sum(pl.read_ipc(each).height for each in saved) <= 0.5 * ROWS


def test_a_stalled_checkpoint_does_not_hold_up_an_error_for_long(job, monkeypatch):
    write, engines, may_go_on = CheckpointFolder.write, [], threading.Event()

    def stalling(folder, path, *arguments, **options):
        if ".arrow" in path:
            engines[0].cancel("stalled")
            may_go_on.wait(60)
        write(folder, path, *arguments, **options)

    def program(engine):
        engines.append(engine)
        sinking(job)(engine.with_options(name="stalled"))

    monkeypatch.setattr(gate, "DEADLINE", 0.05)
    monkeypatch.setattr(CheckpointFolder, "write", stalling)
    with awaiting_queries():
        with pytest.raises(spmd.QueryCancelledError):
            job.run(program, 1)
        assert job.pieces() == []
        may_go_on.set()


def test_a_running_job_is_neither_resumed_nor_removed(job, capsys):
    has_saved, may_end = threading.Event(), threading.Event()

    def waiting(engine):
        job.scored().collect(engine=engine)
        has_saved.set()
        may_end.wait(60)

    first = threading.Thread(target=job.run, args=(waiting,))
    first.start()
    try:
        assert has_saved.wait(60)
        saved = job.pieces()
        result = job.resume(lambda engine: job.scored().collect(engine=engine))
        assert main(["checkpoints", str(job.checkpoints), "--remove"]) == 0
        assert (job.calls, job.pieces()) == (ROWS, saved)
    finally:
        may_end.set()
        first.join()
    assert_frame_equal(result, job.expected)
    assert "  running  " in capsys.readouterr().out
    assert job.leftovers() == []


def test_the_command_lists_and_removes_dead_jobs_with_their_tokens(job, capsys):
    job.stop_after(sinking(job))
    (job.checkpoints / "notes").mkdir()

    assert main(["checkpoints", str(job.checkpoints)]) == 0
    assert f"stopped  queries: 1, pieces: {len(job.pieces())}," in capsys.readouterr().out
    assert main(["checkpoints", str(job.checkpoints), "--remove"]) == 0
    assert job.leftovers() == ["checkpoints/notes"]
    assert main(["checkpoints", str(job.checkpoints)]) == 0
    assert capsys.readouterr().out.endswith(f"there are no checkpoints in {job.checkpoints}\n")


@pytest.mark.parametrize(
    ("number", "restarts", "is_same"), [(7, 1, True), (7, 0, False), (8, 1, False)]
)
def test_a_slurm_requeue_resumes_by_itself(job, monkeypatch, number, restarts, is_same):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    job.interrupt(sinking(job))
    monkeypatch.setenv("SLURM_JOB_ID", str(number))
    monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
    job.run(sinking(job))

    assert (job.calls < ROWS) == is_same == (job.leftovers() == [])


@pytest.mark.parametrize("how", ["in finally", "on another rank"])
def test_closing_after_an_error_keeps_the_checkpoints(job, how):
    def program(engine):
        sinking(job)(engine)
        engine.comm.barrier()
        try:
            if how == "in finally" or engine.rank:
                raise ZeroDivisionError
        finally:
            if how == "in finally":
                engine.close()

    job.interrupt(program, after=None)
    assert job.pieces()


@pytest.mark.parametrize("room", [0, 8])
def test_a_full_disk_is_a_warning(job, monkeypatch, caplog, room):
    write, writes = CheckpointFolder.write, iter(range(room))

    def filling(*arguments, **options):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*arguments, **options)

    monkeypatch.setattr(CheckpointFolder, "write", filling)
    job.run(sinking(job), 1)

    assert_frame_equal(pl.read_parquet(job.output), job.expected)
    assert caplog.text.count("No space left on device") == 1
    assert job.leftovers() == []


def test_a_job_resumes_from_object_storage(job, bucket, monkeypatch):
    for name, value in {**bucket.environment, "AWS_ALLOW_HTTP": "true"}.items():
        monkeypatch.setenv(name, value)
    table, options = f"{bucket.url}/table.parquet", {"checkpoint_dir": f"{bucket.url}/saved"}
    job.rows.write_parquet(table, **bucket.access)

    def program(engine):
        rows = pl.scan_parquet(table, **bucket.access).with_columns(pl.col("id") + 1)
        rows.sink_parquet(table, engine=engine, **bucket.access)
        scores = pl.scan_parquet(table, **bucket.access).select(job.tripled())
        return scores.collect(engine=engine)

    job.interrupt(program, **options)

    assert_frame_equal(job.resume(program, **options), job.rows.select((pl.col("id") + 1) * 3))
    assert job.calls <= 0.35 * ROWS
    assert list(bucket.contents()) == ["table.parquet"]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"checkpoint_dir": None, "resume": True}, ValueError, "no folder to resume from"),
        ({"checkpoint_dir": ""}, ValueError, "is empty"),
        ({"checkpoint_dir": 5}, TypeError, "a path or a URL"),
        ({"checkpoint_dir": "ftp://host/a"}, ValueError, "a folder, or a URL of S3"),
        ({"checkpoint_dir": "/dev/null/a"}, spmd.SPMDError, "cannot be written"),
        ({"resume": "yes"}, TypeError, "True or False"),
    ],
)
def test_a_wrong_option(job, options, error, text):
    with pytest.raises(error, match=text):
        job.run(sinking(job), **options)


def test_all_ranks_must_name_and_see_one_folder(job, monkeypatch):
    def opening(folder_of):
        return lambda comm: spmd.SPMDEngine(comm, checkpoint_dir=folder_of(comm.rank))

    with pytest.raises(spmd.CollectiveMismatchError, match="checkpoint_dir is"):
        spmd.run_threads(opening(lambda rank: job.folder / str(rank)), 2)
    monkeypatch.setattr(CheckpointJob, "is_seen", property(lambda self: self._lease is not None))
    with pytest.raises(spmd.SPMDError, match="rank 1 does not see"):
        spmd.run_threads(opening(lambda _: job.checkpoints), 2)


def test_a_scan_of_the_checkpoints_is_refused(job):
    def program(engine):
        pl.scan_ipc(job.folder / "**" / "*", glob=True).collect(engine=engine)

    with pytest.raises(spmd.SPMDError, match="would read the checkpoint"):
        job.run(program)
