"""What the ranks of `polars-spmd run` get when the job, or a part of it, is signalled."""

import os
import signal
import time
from pathlib import Path

import pytest

from polars_spmd.engine.launcher.keeper import GRACE
from polars_spmd.engine.launcher.mpiexec import find_library
from tests.collectives.support import eventually
from tests.engine.cli.support import COMMAND, is_running, started, write_ranked_script

pytestmark = [pytest.mark.mpi, pytest.mark.timeout(60)]

# Rank 0 outlives the others, and then the time after which a launcher would have killed it.
SLOW_TO_STOP = """
    import signal, time
    from mpi4py import MPI

    pids = MPI.COMM_WORLD.allgather(os.getpid())

    def finish(*_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        while any(os.path.exists(f"/proc/{pid}") for pid in pids[1:]):
            time.sleep(0.01)
        time.sleep(1.5)
        print("committed")
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    if rank == 0:
        signal.signal(signal.SIGTERM, finish)
    print("ready")
    time.sleep(100)
"""


@pytest.mark.parametrize("whom", ["run", "every process"])
def test_a_rank_gets_time_to_handle_sigterm_though_the_others_die(whom, tmp_path):
    script = write_ranked_script(tmp_path, SLOW_TO_STOP)
    with started([*COMMAND, "run", "-n", 3, script]) as (job, tree):
        assert [job.stdout.readline() for _ in range(3)] == ["ready\n"] * 3
        members, since = sorted(tree.members(), reverse=True), time.monotonic()
        for pid in [job.pid] if whom == "run" else members:
            os.kill(pid, signal.SIGTERM)
        output, errors = job.communicate(timeout=30)
        assert (job.returncode, output) == (143, "committed\n"), errors
        assert time.monotonic() - since < GRACE
        eventually(lambda: not any(map(is_running, members)))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_launcher_that_is_signalled_fails_the_job(number, tmp_path):
    if number == signal.SIGTERM and find_library().dialect == "Open MPI":
        pytest.skip("its launcher runs with SIGTERM blocked")
    source = """
        import signal, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        print(os.getpid())
        time.sleep(100)
    """
    with started([*COMMAND, "run", "-n", 3, write_ranked_script(tmp_path, source)]) as (job, all_):
        ranks = [int(job.stdout.readline()) for _ in range(3)]
        [launcher] = [
            pid
            for pid in all_.members()
            if f"\nPPid:\t{job.pid}\n" in Path(f"/proc/{pid}/status").read_text()
        ]
        os.kill(launcher, number)
        assert job.wait(GRACE) != 0
        eventually(lambda: not any(map(is_running, ranks)))
