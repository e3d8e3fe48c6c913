"""Real kills under `polars-spmd run`, with a script that knows nothing of checkpoints."""

import signal

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.engine.cli.support import COMMAND, polars_spmd, started, write_script
from tests.engine.remote.support import wait_until

ROWS = 3000

SCRIPT = """
    import contextlib, os, signal, sys, time
    from pathlib import Path
    import polars as pl

    folder = Path(__file__).parent

    def slow(value):
        with open(folder / "calls", "ab") as calls:
            calls.write(b".")
            is_due = calls.tell() >= {fatal_call}
        if is_due and (folder / "armed").exists():
            with contextlib.suppress(FileNotFoundError):
                (folder / "armed").unlink()
                {end}
        time.sleep(0.001)
        return 3 * value

    score = pl.col("id").map_elements(slow, pl.Int64)
    rows, sizes = pl.scan_parquet(folder / "input"), pl.scan_parquet(folder / "input").select("id")
    {opening}
        counter = pl.scan_parquet(folder / "counter")
        counter.select(pl.col("n") + 1).sink_parquet(folder / "counter", engine=engine)
        {query}.sink_parquet(folder / "output", engine=engine)
"""
ON_RANKS = "import polars_spmd as spmd\n    with spmd.SPMDEngine() as engine:"
ON_DRIVER = "for engine in ['auto']:"
KILL = "os.kill(os.getpid(), signal.SIGKILL)"
ROW_WISE = "rows.with_columns(score=score)"
QUERIES = {
    "row-wise": ROW_WISE,
    "then a shuffle": f"{ROW_WISE}.group_by('id').agg(pl.sum('score')).sort('id')",
    "after a shuffle": "rows.join(sizes.unique(), on='id').with_columns(score=score).sort('id')",
}


class Script:
    def __init__(self, folder):
        self.folder, self.options = folder, ["run", "--checkpoint-dir", folder / "checkpoints"]
        pl.select(id=pl.int_range(ROWS)).write_parquet(folder / "input", row_group_size=100)
        pl.select(n=0).write_parquet(folder / "counter")

    def write(self, query=ROW_WISE, end=KILL, opening=ON_RANKS):
        source = SCRIPT.format(fatal_call=int(0.8 * ROWS), end=end, opening=opening, query=query)
        self.path = write_script(self.folder, source)
        (self.folder / "armed").touch()

    def run(self, *options):
        (self.folder / "calls").write_bytes(b"")
        return polars_spmd(*self.options, *options, self.path)

    @property
    def calls(self):
        return (self.folder / "calls").stat().st_size

    def check(self, job):
        assert job.returncode == 0, job.stderr
        expected = pl.select(id=pl.int_range(ROWS)).with_columns(score=3 * pl.col("id"))
        assert_frame_equal(pl.read_parquet(self.folder / "output"), expected)
        assert pl.read_parquet(self.folder / "counter").item() == 1
        assert [*self.folder.glob("checkpoints/*"), *self.folder.glob(".spmd-*")] == []


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


@pytest.mark.parametrize(("before", "after"), [(2, 2), (4, 3)])
@pytest.mark.parametrize("query", QUERIES)
def test_killed_at_80_percent_a_job_makes_at_most_35_percent_of_its_calls(
    script, query, before, after
):
    script.write(QUERIES[query])
    assert "killed by SIGKILL" in script.run("-n", before).stderr

    script.check(script.run("-n", after, "--resume"))
    assert script.calls <= 0.35 * ROWS


@pytest.mark.parametrize("end", [KILL, "os._exit(9)"])
def test_a_retry_resumes_after_a_lost_rank(script, end):
    script.write(end=end)
    job = script.run("-n", 2, "--retries", 1)

    script.check(job)
    assert "is started again (retry 1 of 1)" in job.stderr
    assert script.calls <= 1.15 * ROWS


@pytest.mark.parametrize("mode", [[], ["--driver"]])
def test_an_error_of_the_script_is_not_retried_and_keeps_its_checkpoints(script, mode):
    script.write(end="raise ValueError('a bad row')", opening=ON_DRIVER if mode else ON_RANKS)
    job = script.run("-n", 2, "--retries", 2, *mode)
    assert (job.returncode, "started again" in job.stderr) == (1, False)

    script.check(script.run("-n", 3, "--resume", *mode))
    assert script.calls <= 0.35 * ROWS


def test_a_driver_that_is_killed_is_started_again(script):
    kill = "os.kill(int((folder / 'driver').read_text()), signal.SIGKILL); time.sleep(60)"
    script.write(
        end=kill, opening=f"(folder / 'driver').write_text(str(os.getpid()))\n    {ON_DRIVER}"
    )
    job = script.run("-n", 2, "--retries", 1, "--driver")

    script.check(job)
    assert script.calls <= 1.15 * ROWS


def test_a_retry_repeats_no_commit_of_an_engine_that_had_closed(script):
    script.write()
    second = f"\nif (folder / 'again').exists():\n    (folder / 'again').unlink(True)\n    {KILL}\n"
    script.path.write_text(script.path.read_text() + second)
    (script.folder / "armed").rename(script.folder / "again")
    job = script.run("-n", 2, "--retries", 1)

    script.check(job)
    assert ("retry 1" in job.stderr, script.calls) == (True, ROWS)


def test_sigterm_saves_what_is_finished(script):
    """Nothing else would make this job save: it takes writing a file to be very slow."""
    never_due = "ranges._FRACTION = 1e9\n    "
    imports = "from polars_spmd.streaming.executor.checkpoints import ranges\n    "
    script.write(end="time.sleep(60)", opening=imports + never_due + ON_RANKS)
    with started([*COMMAND, *script.options, "-n", 1, "--retries", 1, script.path]) as (job, _):
        wait_until(lambda: not (script.folder / "armed").exists())
        assert not list(script.folder.rglob("*.arrow"))
        job.terminate()
        assert job.wait(30) == 128 + signal.SIGTERM

    script.check(script.run("-n", 2, "--resume"))
    assert script.calls <= 0.35 * ROWS
