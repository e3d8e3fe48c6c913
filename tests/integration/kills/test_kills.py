import sys

from tests.support.mpi_launch import run_command


def test_killed_jobs_give_the_answer_of_plain_polars_with_each_row_once():
    summary = run_command([sys.executable, "-m", "tests.integration.kills", 30], timeout=110).stdout

    counts = dict(each.split(": ") for each in summary.split(", ")[:-1])
    assert (counts["jobs"], counts["failed jobs"]) == ("30", "0")
    assert int(counts["jobs that reused rows"]) >= 8
