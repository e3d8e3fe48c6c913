import os
import subprocess
import sys
import textwrap
import threading

import pytest

import polars_spmd as spmd
from polars_spmd.collectives.bootstrap.launch import abandon, duplicate
from polars_spmd.collectives.bootstrap.rank_process import ranks_on_this_host
from polars_spmd.collectives.transports.threads import ThreadTransport
from tests.collectives.support import on_another_thread, run_query, wait_for
from tests.support.mpi_launch import run_script

LAUNCHER_PREFIXES = ("PMI", "MPI_", "OMPI_", "MV2_", "SLURM_")


def run_without_launcher(source, **variables):
    clean = {k: v for k, v in os.environ.items() if not k.startswith(LAUNCHER_PREFIXES)}
    command = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.run(
        command, env=clean | variables, capture_output=True, text=True, timeout=60
    )


def test_without_a_launcher_the_world_is_one_rank_without_mpi_or_threads():
    job = run_without_launcher("""
        import sys, threading
        import polars_spmd as spmd
        comm = spmd.world()
        assert comm is spmd.world()
        assert (comm.rank, comm.size, comm.allgather("x")) == (0, 1, ["x"])
        comm.close()
        assert spmd.world().allgather("again") == ["again"]
        assert "mpi4py" not in sys.modules and threading.active_count() == 1
    """)
    assert job.returncode == 0, job.stderr


def test_a_launcher_without_mpi4py_names_the_extra():
    source = "import sys; sys.modules['mpi4py'] = None; import polars_spmd; polars_spmd.world()"
    job = run_without_launcher(source, PMI_SIZE="2")
    assert "SPMDError" in job.stderr
    assert "polars-spmd[mpi]" in job.stderr


@pytest.mark.parametrize("variable", [{"MV2_COMM_WORLD_SIZE": "4"}, {"PALS_RANKID": "3"}])
def test_a_launcher_of_another_mpi_library_is_an_error(variable):
    job = run_without_launcher("import polars_spmd; polars_spmd.world()", **variable)
    assert "SPMDError: the launcher started" in job.stderr
    assert " 4 ranks, but MPI sees 1" in job.stderr


def test_ranks_with_different_versions_refuse_to_start():
    source = """
        import os
        import polars as pl
        from mpi4py import MPI
        import polars_spmd as spmd
        if MPI.COMM_WORLD.rank == 1:
            pl.__version__ = "0.1"
        try:
            spmd.world()
        except spmd.CollectiveMismatchError as error:
            os.write(1, f"{error}\\n".encode())
    """
    assert run_script(source, 2).stdout.count("and rank 1 has polars 0.1 with polars-spmd") == 2


def test_mpi4py_communicators_are_duplicated_and_left_usable():
    source = """
        import threading
        from mpi4py import MPI
        import polars_spmd as spmd
        from polars_spmd.collectives.bootstrap.launch import duplicate
        from tests.collectives.support import eventually

        rank = MPI.COMM_WORLD.rank
        half = MPI.COMM_WORLD.Split(rank % 2, -rank)
        names = set()
        for _ in range(3):
            comm = duplicate(half, timeout=30)
            assert comm.allgather(rank) == half.allgather(rank) == ([1] if rank == 1 else [2, 0])
            with spmd.reserve_op_id(comm) as op_id:
                names.add(op_id)
            comm.close()
        assert len(names) == 3
        eventually(lambda: threading.active_count() == 1)

        assert duplicate(None, timeout=30).allgather(rank) == [0, 1, 2]
        assert half.allreduce(1) == half.size
        MPI.Finalize()
    """
    assert run_script(source, 3).stderr == ""


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 1),
        ({"MPI_LOCALNRANKS": "3", "SLURM_STEP_TASKS_PER_NODE": "1"}, 3),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "1"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "2"}, 3),
        ({"SLURM_TASKS_PER_NODE": "16", "SLURM_NTASKS": "16"}, 1),
        ({"MPI_LOCALNRANKS": "many"}, 1),
    ],
)
def test_ranks_on_this_host(monkeypatch, variables, expected):
    for name in [name for name in os.environ if name.startswith(LAUNCHER_PREFIXES)]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert ranks_on_this_host() == expected


def test_run_threads_raises_the_original_error_and_says_where():
    original = ValueError("bad input")

    def program(comm):
        with spmd.collective_id_scope(comm):
            if comm.rank == 2:
                raise original
            comm.barrier()

    with pytest.raises(ValueError, match="rank 2") as raised:
        spmd.run_threads(program, 3)
    assert raised.value is original


def test_run_threads_reports_a_failure_although_another_rank_is_stuck():
    release = threading.Event()
    with pytest.raises(ZeroDivisionError):
        spmd.run_threads(lambda comm: wait_for(release) if comm.rank else 1 / 0, 2, timeout=0.1)
    release.set()


def test_a_thread_rank_that_returns_early_is_lost():
    with pytest.raises(spmd.RankLostError, match="rank 0 has exited"):
        spmd.run_threads(lambda comm: comm.rank and comm.barrier(), 3)


def test_a_broken_transport_is_a_lost_rank(monkeypatch):
    poll, is_broken = ThreadTransport.poll, threading.Event()

    def poll_until_broken(transport):
        if transport.rank == 1 and is_broken.is_set():
            raise OSError("link down")
        return poll(transport)

    def program(comm):
        is_broken.set()
        with pytest.raises(spmd.SPMDError) as raised:
            comm.allgather(comm.barrier())
        return raised.value

    monkeypatch.setattr(ThreadTransport, "poll", poll_until_broken)
    for error in spmd.run_threads(program, 3, timeout=float("inf")):
        assert type(error) is spmd.RankLostError
        assert str(error) == "rank 1 failed to communicate: OSError('link down')"


@pytest.mark.parametrize(("ranks", "timeout"), [(0, 1.0), (2, 0), (2, float("nan"))])
def test_run_threads_refuses_bad_arguments(ranks, timeout):
    with pytest.raises(ValueError, match="must be"):
        spmd.run_threads(lambda comm: None, ranks, timeout=timeout)


def test_duplicate_refuses_other_objects():
    with pytest.raises(TypeError, match="mpi4py intracommunicator"):
        duplicate("world", timeout=None)


def test_a_duplicate_belongs_to_its_creator_and_closes_alone():
    def program(comm):
        def use_a_duplicate():
            with spmd.collective_id_scope(comm, "worker"):
                copy = duplicate(comm, timeout=None)
            ranks = copy.allgather(copy.rank)
            copy.close()
            copy.close()
            with pytest.raises(spmd.ScopeError, match="communicator is closed"):
                copy.barrier()
            return ranks

        return on_another_thread(use_a_duplicate) + comm.allgather(comm.rank)

    assert spmd.run_threads(program, 2) == [[0, 1, 0, 1]] * 2


@pytest.mark.parametrize("quitter", [0, 1])
def test_abandoning_fails_the_others_pending_and_later_work(quitter):
    def program(comm):
        copy = duplicate(comm, timeout=None)
        if comm.rank == quitter:
            abandon(copy, OSError("disk full"))
        else:
            for call in (lambda: run_query(copy), copy.barrier, lambda: copy.send(1, 0)):
                with pytest.raises(OSError, match=f"(?s)disk full.*rank {quitter}"):
                    call()
        copy.close()
        return comm.allgather(comm.rank)

    assert spmd.run_threads(program, 3) == [[0, 1, 2]] * 3


def test_closing_does_not_pair_with_a_collective():
    def program(comm):
        if comm.rank == 1:
            with pytest.raises(spmd.CollectiveMismatchError, match="is closing the communicator"):
                comm.barrier()
        comm.close()

    spmd.run_threads(program, 2)
