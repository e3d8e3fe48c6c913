"""A driver and its ranks on three hosts that reach each other only over TCP."""

import itertools
import subprocess
import sys

import pytest

from tests.engine.cli.support import COMMAND, started, write_script
from tests.engine.process.test_driver_command import PIPELINE, places
from tests.engine.remote.support import wait_until
from tests.support.cluster import HOSTS, started_cluster
from tests.support.mpi_launch import run_command

pytestmark = pytest.mark.timeout(180)

# Writes every packet on the bridge to stdout.
RECORDER = """
import os, socket
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 24)
os.write(2, b"ready\\n")
while True:
    os.write(1, tap.recv(1 << 17))
"""


@pytest.fixture
def cluster(tmp_path):
    with started_cluster(tmp_path) as cluster:
        yield cluster


def test_a_pipeline_gives_the_same_output(cluster, tmp_path):
    plain = run_command([sys.executable, PIPELINE, tmp_path])
    flags = ["--driver", "--hosts", ",".join(HOSTS), "--profile", tmp_path / "profile.csv"]
    job = run_command(
        [*cluster.on(HOSTS[0]), *COMMAND, "run", *flags, PIPELINE, tmp_path], timeout=120
    )
    assert job.stdout == plain.stdout
    assert places(tmp_path / "profile.csv") == ["ranks", "driver", "ranks", "ranks"]
    wait_until(lambda: not cluster.processes())


def test_no_credential_crosses_in_clear_and_lost_ranks_are_replaced(cluster, tmp_path):
    source = """
        import os, pickle, signal, socket, sys, time, psutil, polars as pl, polars_spmd as spmd
        rows = pl.DataFrame({"text": [f"a row in clear {n}" for n in range(30_000)]})
        rows.write_parquet(path := f"{sys.argv[1]}/in")
        def where(_): return socket.gethostname(), os.environ["FIRST_KEY"], os.environ["LATER_KEY"]
        def pids(_): return os.getpid(), os.getppid()

        engine = spmd.ProcessEngine(hosts=["alpha", "beta", "gamma"])
        os.environ["LATER_KEY"] = "sesame-later"
        (port,) = [e.laddr for e in psutil.Process().net_connections() if e.status == "LISTEN"]
        with socket.create_connection(port) as stranger:
            stranger.sendall(pickle.dumps("not a greeting"))
            assert stranger.recv(100) == b""
        options = {"storage_options": {"aws_secret_access_key": "sesame-option"}}
        unique = pl.scan_parquet(path, **options).unique()
        unique.sink_parquet(f"{sys.argv[1]}/out", engine=engine, **options)
        for victim in (0, 1):  # A worker, and then its keeper, with which the launcher's job ends.
            os.kill(engine.run(pids)[1][victim], signal.SIGKILL)
            print(unique.collect(engine=engine).height, *engine.run(where), flush=True)
        time.sleep(100)
    """
    command = [*cluster.on(HOSTS[0]), sys.executable, write_script(tmp_path, source), tmp_path]
    tap = [*cluster.on("switch"), sys.executable, "-c", RECORDER]
    with (
        open(tmp_path / "packets", "wb") as packets,
        subprocess.Popen(tap, stdout=packets, stderr=subprocess.PIPE) as recorder,
    ):
        try:
            assert recorder.stderr.readline() == b"ready\n"
            with started(command, FIRST_KEY="sesame-first") as (job, _):
                # MPICH has a banner for the keeper.
                lines = [*itertools.islice((e for e in job.stdout if "sesame" in e), 2)]
                job.kill()
                hosts = " ".join(str((host, "sesame-first", "sesame-later")) for host in HOSTS)
                assert lines == [f"30000 {hosts}\n"] * 2, job.stderr.read()
                wait_until(lambda: cluster.processes() == [recorder.pid])
        finally:
            recorder.kill()
    recorded = (tmp_path / "packets").read_bytes()
    assert b"a row in clear" in recorded  # So the recording would show a secret.
    assert b"sesame" not in recorded


def test_a_host_that_cannot_be_reached_is_an_error(cluster, tmp_path):
    script = write_script(tmp_path, "print('ran')")
    command = [*cluster.on(HOSTS[0]), *COMMAND, "run", "--driver", "--hosts", "beta,delta", script]
    job = run_command(command, check=False, timeout=150)
    assert job.returncode == 2
    assert "ran" not in job.stdout.splitlines()  # Open MPI prints its own message there.
    assert "before all ranks had called the driver" in job.stderr
