"""Ranks that start other processes, and that have exit handlers."""

import json

import pytest

from tests.support.mpi_launch import run_script

JOB = """
    import atexit, json, os, subprocess, sys, warnings

    seen = {}

    @atexit.register
    def report():
        if os.getpid() == pid:
            seen["at exit"] = comm.allreduce(1)
            if (everything := comm.gather(seen)) is not None:
                print(json.dumps(everything))

    import polars_spmd as spmd

    pid = os.getpid()
    ALONE = "import polars_spmd as spmd; print(spmd.SPMDEngine().size)"

    def child(**options):
        done = subprocess.run(
            [sys.executable, "-c", ALONE], capture_output=True, text=True, **options
        )
        return [done.stdout.strip(), "works alone" in done.stderr]

    def status_of_fork(end):
        if not (fork := os.fork()):
            end()
            sys.exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])

    def give_up():
        raise SystemExit(4)

    def leave_a_file_open():
        global file
        file = open(f"{os.environ['FOLDER']}/{pid}", "w")
        file.write(f"one of {spmd.world().size}")

    warnings.simplefilter("ignore", DeprecationWarning)
    if os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "0":
        seen["child before joining"] = child()
    comm = spmd.world()
    if comm.rank == 1:
        seen["child"] = child(close_fds=False)
    with spmd.SPMDEngine() as engine:
        import polars as pl
        engine.partitioned(pl.DataFrame({"a": [1]})).sum().collect(engine=engine)
        ends = [leave_a_file_open, lambda: sys.exit(3), give_up, lambda: 1 / 0, engine.close]
        seen["forks"] = [*map(status_of_fork, ends)]
        seen["use in a fork"] = status_of_fork(comm.barrier)
        seen["ranks"] = engine.comm.allreduce(1)
    seen["file"] = open(f"{os.environ['FOLDER']}/{pid}").read()
    if not (fork := os.fork()):
        try:
            sys.exit(5)
        except SystemExit:
            pass
    else:
        seen["fork that reaches the end"] = os.waitpid(fork, 0)[1]
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    job = run_script(JOB, 3, env={"FOLDER": str(tmp_path_factory.mktemp("forks"))}, timeout=100)
    return json.loads(job.stdout)


def test_a_script_that_a_rank_runs_is_one_rank(seen):
    assert seen[1]["child"] == ["1", False]


def test_it_says_so_if_that_rank_might_be_a_wrapper(seen):
    assert seen[0]["child before joining"] == ["1", True]


def test_a_fork_exits_with_its_own_status_and_leaves_the_job_whole(seen):
    for each in seen:
        assert each["forks"] == [0, 3, 4, 1, 0]
        assert (each["use in a fork"], each["fork that reaches the end"]) == (1, 0)
        assert (each["file"], each["ranks"]) == ("one of 1", 3)


def test_an_exit_handler_from_before_the_import_can_call_collectives(seen):
    assert [each["at exit"] for each in seen] == [3, 3, 3]


def test_a_rank_that_uses_only_mpi4py_has_a_child_of_one_rank():
    source = """
        import subprocess, sys
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 1:
            code = "import polars_spmd as spmd; print(spmd.world().size)"
            subprocess.run([sys.executable, "-c", code], check=True)
    """
    assert run_script(source, 3).stdout == "1\n"
