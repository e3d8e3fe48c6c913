"""A job on one host listens on loopback only."""

import ipaddress
import os
import socket
import struct
from pathlib import Path

import pytest

from polars_spmd.engine.launcher.mpiexec import Mpiexec
from tests.engine.cli.support import COMMAND, started, write_ranked_script

_LISTENING = "0A"


def listening_addresses(pids):
    held = {os.path.realpath(fd) for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()}
    sockets = {os.path.basename(path) for path in held}
    for table in filter(Path.exists, map(Path("/proc/net").joinpath, ["tcp", "tcp6"])):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == _LISTENING and f"socket:[{row[9]}]" in sockets:
                words = struct.iter_unpack(">I", bytes.fromhex(row[1].partition(":")[0]))
                yield ipaddress.ip_address(b"".join(struct.pack("=I", *each) for each in words))


@pytest.mark.mpi
@pytest.mark.timeout(60)
def test_no_process_listens_on_a_network_and_the_script_is_not_confined(tmp_path, monkeypatch):
    source = """
        import socket, time
        import polars_spmd
        polars_spmd.world().barrier()
        with socket.socket() as own:
            own.bind(("", 0))
            address = own.getsockname()[0]
        settings = {"UCX_NET_DEVICES", "UCX_TLS"} & set(os.environ)
        print(address, os.readlink("/proc/self/ns/net"), *settings)
        time.sleep(100)
    """
    for name in ("OMPI_MCA_btl", "UCX_NET_DEVICES", "UCX_TLS"):
        monkeypatch.delenv(name, raising=False)
    script = write_ranked_script(tmp_path, source)
    with started([*COMMAND, "run", "-n", 3, script], TMPDIR=str(tmp_path)) as (job, tree):
        lines = {job.stdout.readline() for _ in range(3)}
        addresses = list(listening_addresses(tree.members()))
        job.terminate()
        job.wait(30)
    assert lines == {f"0.0.0.0 {os.readlink('/proc/self/ns/net')}\n"}
    assert addresses
    assert all(address.is_loopback for address in addresses), addresses


@pytest.mark.parametrize(
    ("hosts", "variable", "is_confined"),
    [
        ({"localhost": 1, socket.gethostname(): 1}, "UNRELATED", True),
        ({"localhost": 1, "other": 1}, "UNRELATED", False),
        (None, "SLURM_JOB_ID", False),
        (None, "HYDRA_HOST_FILE", False),
    ],
)
def test_a_launcher_that_other_hosts_must_reach_is_left_alone(
    hosts, variable, is_confined, monkeypatch
):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.setenv(variable, "1")
    command = Mpiexec("mpiexec", "MPICH", "5.0.2").command(2, hosts=hosts)
    assert (command[0] != "mpiexec") == is_confined
