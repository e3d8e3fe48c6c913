"""Every way of losing a rank ends the MPI job, with a non-zero status and the cause."""

import textwrap

import pytest

from tests.support.mpi_launch import run_script

PRELUDE = """
import ctypes, os, signal, sys, threading, time
import polars_spmd as spmd
from polars_spmd.collectives.bootstrap import launch
from tests.collectives.support import numbers, run_query, tuned

launch._settings = tuned(lost_after={lost_after}, abort_grace=1.0)
comm = spmd.world()
comm.barrier()

def say(text):
    os.write(1, f"rank {{comm.rank}} {{text}}\\n".encode())

def barrier_and_report():
    try:
        comm.barrier()
    except Exception as error:
        say(f"got {{type(error).__name__}}: {{error}}")
        raise

def hold_the_interpreter_lock(seconds):
    ctypes.PyDLL(None).sleep(seconds)
"""


def run(body, lost_after=45.0, ranks=3):
    source = PRELUDE.format(lost_after=lost_after) + textwrap.dedent(body)
    return run_script(source, ranks, timeout=40, check=False)


def test_a_traceback_is_one_write_so_that_no_other_rank_s_can_split_it():
    job = run(
        """
        import io, sys

        class Writes(io.StringIO):
            def write(self, text):
                print(repr(text), flush=True)

        if comm.rank == 0:
            sys.stderr = Writes()
            raise ValueError("bad input")
    """,
        ranks=2,
    )
    (write,) = job.stdout.splitlines()
    assert "Traceback" in write
    assert "ValueError: bad input" in write


def test_an_uncaught_exception_is_raised_on_the_waiting_ranks():
    job = run("""
        if comm.rank == 1:
            raise ValueError("bad input")
        barrier_and_report()
    """)
    assert job.returncode != 0
    assert "rank 0 got ValueError: bad input" in job.stdout
    assert "rank 2 got ValueError: bad input" in job.stdout
    assert "Raised on rank 1" in job.stderr


def test_an_uncaught_exception_ends_ranks_that_never_communicate_again():
    job = run("""
        if comm.rank == 1:
            threading.Thread(target=threading.Event().wait).start()
            raise ValueError("bad input")
        threading.Event().wait()
    """)
    assert job.returncode != 0
    assert "rank 1 is ending the job: uncaught ValueError: bad input" in job.stderr


@pytest.mark.parametrize("first_import", ["os", "mpi4py.MPI"])
def test_an_uncaught_exception_before_joining_ends_the_job(first_import):
    source = f"""
        import {first_import}
        import polars_spmd as spmd
        from polars_spmd.collectives.bootstrap.rank_process import launched_rank
        if launched_rank() == 1:
            raise ValueError("bad input")
        spmd.world()
    """
    job = run_script(source, 2, timeout=40, check=False)
    assert job.returncode != 0
    assert "ValueError: bad input" in job.stderr


@pytest.mark.parametrize(("rank", "status"), [(0, 0), (2, 3)])
def test_an_early_exit_is_a_lost_rank(rank, status):
    job = run(f"""
        if comm.rank == {rank}:
            sys.exit({status})
        barrier_and_report()
    """)
    assert job.returncode != 0
    assert f"rank 1 got RankLostError: rank {rank} has exited" in job.stdout


def test_a_failing_exit_ends_ranks_that_never_communicate_again():
    job = run("""
        if comm.rank == 1:
            sys.exit(3)
        threading.Event().wait()
    """)
    assert job.returncode != 0
    assert "rank 1 is ending the job: uncaught SystemExit: 3" in job.stderr


def test_an_exit_that_is_caught_or_succeeds_lets_the_others_finish():
    job = run("""
        try:
            sys.exit(3)
        except SystemExit as error:
            assert error.code == 3
        comm.barrier()
        if comm.rank != 0:
            sys.exit(0)
        time.sleep(2)
        say("finished")
    """)
    assert (job.returncode, job.stdout, job.stderr) == (0, "rank 0 finished\n", "")


def test_a_failing_exit_before_joining_ends_the_job_but_a_subprocess_keeps_its_status():
    source = """
        import subprocess, sys
        import polars_spmd as spmd
        from polars_spmd.collectives.bootstrap.rank_process import launched_rank
        if launched_rank() == 1:
            child = subprocess.run([sys.executable, "-c", "import polars_spmd, sys; sys.exit(7)"])
            sys.exit(f"the child ended with {child.returncode}")
        spmd.world()
    """
    job = run_script(source, 2, timeout=40, check=False)
    assert job.returncode != 0
    assert "the child ended with 7" in job.stderr


def test_a_crash_after_using_an_mpi4py_communicator_ends_the_job():
    source = """
        from mpi4py import MPI
        import polars_spmd as spmd
        spmd.SPMDEngine(MPI.COMM_WORLD).close()
        if MPI.COMM_WORLD.rank == 1:
            raise ValueError("bad input")
        MPI.COMM_WORLD.recv(source=1)
    """
    job = run_script(source, 2, timeout=40, check=False)
    assert job.returncode != 0
    assert "rank 1 is ending the job: uncaught ValueError: bad input" in job.stderr


def test_a_killed_rank_ends_the_job():
    job = run("""
        run_query(comm, lambda scope: comm.rank == 1 and os.kill(os.getpid(), signal.SIGKILL))
        say("finished")
    """)
    assert job.returncode != 0
    assert "finished" not in job.stdout
    assert "signal 9" in (job.stdout + job.stderr).lower()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_frozen_rank_is_lost_even_if_the_program_ignores_it(rank):
    job = run(
        f"""
        if comm.rank == {rank}:
            os.kill(os.getpid(), signal.SIGSTOP)
        try:
            barrier_and_report()
        except spmd.RankLostError:
            threading.Event().wait()
        """,
        lost_after=1.5,
    )
    assert job.returncode != 0
    assert f"rank 2 got RankLostError: rank {rank} has not answered" in job.stdout
    assert f"ending the job: RankLostError: rank {rank}" in job.stderr


def test_a_busy_rank_is_not_lost_even_if_it_holds_the_interpreter_lock():
    job = run(
        """
        def body(scope):
            if comm.rank == 0:
                hold_the_interpreter_lock(3)
            if comm.rank == 1:
                deadline = time.monotonic() + 3
                while time.monotonic() < deadline:
                    pass
            return scope.allgather(0, comm.rank)

        say(run_query(comm, body))
        """,
        lost_after=1.5,
    )
    assert (job.returncode, job.stderr) == (0, "")
    assert job.stdout.count("[0, 1, 2]") == 3


def test_a_rank_that_freezes_after_being_busy_is_still_lost():
    job = run(
        """
        if comm.rank == 1:
            hold_the_interpreter_lock(1)
        comm.barrier()
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        barrier_and_report()
        """,
        lost_after=1.5,
        ranks=2,
    )
    assert job.returncode != 0
    assert "rank 0 got RankLostError: rank 1 has not answered" in job.stdout


def test_ctrl_c_in_a_wait_fails_the_query_everywhere_and_nothing_else():
    job = run("""
        def body(scope):
            interrupt = (threading.main_thread().ident, signal.SIGINT)
            exchange = scope.exchange(0, lambda *_: signal.pthread_kill(*interrupt))
            if comm.rank == 1:
                scope.allgather(1, "waits, because the others never get this far")
            if comm.rank == 0:
                exchange.send(numbers(1), [1])
            exchange.finish()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            run_query(comm, body)
        except BaseException as error:
            say(f"got {type(error).__name__}")
        say(comm.allgather(comm.rank))
    """)
    assert job.returncode == 0, job.stderr
    assert "rank 1 got KeyboardInterrupt" in job.stdout
    assert job.stdout.count("got QueryCancelledError") == 2
    assert job.stdout.count("[0, 1, 2]") == 3


def test_a_rank_that_has_finished_still_serves_the_others():
    job = run("""
        import numpy as np
        if comm.rank == 0:
            comm.send(np.arange(1_000_000), 1)
        else:
            try:
                comm.barrier()
            except spmd.RankLostError:
                say(comm.recv(0).sum() if comm.rank == 1 else "done")
    """)
    assert (job.returncode, job.stderr) == (0, "")
    assert "rank 1 499999500000" in job.stdout
