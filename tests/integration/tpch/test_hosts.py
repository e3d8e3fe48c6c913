"""Three hosts that reach each other only over TCP, started with `polars-spmd run --hosts`."""

import os

import pytest

from benchmarks.tpch.queries import QUERIES
from polars_spmd.engine.launcher.mpiexec import find_library
from tests.collectives.support import eventually
from tests.engine.cli.support import COMMAND, write_script
from tests.support.cluster import HOSTS, started_cluster
from tests.support.mpi_launch import run_command

pytestmark = pytest.mark.timeout(180)


@pytest.fixture
def cluster(tmp_path):
    if find_library().name != "Open MPI" and "HOSTS_WITH_ANY_MPI" not in os.environ:
        pytest.skip("needs Open MPI, as in `make test-openmpi`, or HOSTS_WITH_ANY_MPI=1")
    with started_cluster(tmp_path) as cluster:
        yield cluster


def run_on_all_hosts(cluster, *program, **options):
    command = [*cluster.on(HOSTS[0]), *COMMAND, "run", "--hosts", ",".join(HOSTS), "--threads=1"]
    variables = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp", "GREETING": "a 'b' $c"}
    return run_command([*command, *program], env=variables, timeout=90, **options)


def test_every_host_gets_the_plain_answers(cluster, dataset, plain_answer, tmp_path):
    source = """
        import os, socket, sys
        from pathlib import Path
        import polars as pl
        import polars_spmd as spmd
        from benchmarks.tpch.answers import assert_same_answer
        from benchmarks.tpch.data import Dataset
        from benchmarks.tpch.queries import QUERIES

        tables = Dataset(Path(sys.argv[1]), float(sys.argv[2])).scan()
        with spmd.SPMDEngine(fallback="raise", timeout=60) as engine:
            for name, query in QUERIES.items():
                expected = pl.read_ipc(Path(__file__).with_name(name))
                assert_same_answer(query(tables).collect(engine=engine), expected)
            print(engine.rank, socket.gethostname(), os.getcwd(), os.environ["GREETING"])
    """
    for name in QUERIES:
        plain_answer(name).write_ipc(tmp_path / name)
    script = write_script(tmp_path, source)
    job = run_on_all_hosts(cluster, script, dataset.folder, dataset.scale)
    assert sorted(job.stdout.splitlines()) == [
        f"{rank} {host} {os.getcwd()} a 'b' $c" for rank, host in enumerate(HOSTS)
    ]
    assert all(cluster.bytes_sent_by(host) > 200_000 for host in HOSTS)
    eventually(lambda: not cluster.processes())


def test_a_link_that_is_cut_during_a_query_ends_the_job(cluster, tmp_path):
    source = """
        import subprocess, sys
        from pathlib import Path
        import polars as pl
        import polars_spmd as spmd
        from polars_spmd.collectives.bootstrap import launch
        from tests.collectives.support import numbers, tuned

        def cut_the_link(rows):
            if engine.rank == 2:
                subprocess.run(sys.argv[1:], check=True)
            return rows

        launch._settings = tuned(lost_after=4.0, abort_grace=2.0)
        try:
            with spmd.SPMDEngine(timeout=None) as engine:
                rows = engine.partitioned(numbers(500_000))
                rows.sort("n").collect(engine=engine)
                rows.map_batches(cut_the_link, streamable=True).sort("n").collect(engine=engine)
        except Exception as error:
            Path(__file__).with_name(f"{engine.rank}.error").write_text(repr(error))
            raise
    """
    script = write_script(tmp_path, source)
    job = run_on_all_hosts(cluster, script, *cluster.unplug(HOSTS[2]), check=False)
    assert job.returncode != 0
    assert "RankLostError: rank 2 has not answered" in job.stderr
    for rank in range(3):
        assert (tmp_path / f"{rank}.error").read_text().startswith("RankLostError"), job.stderr
    eventually(lambda: not cluster.ranks())
