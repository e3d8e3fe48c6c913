"""`cudf_engine` and cudf-polars' pool of IDs, which belongs to a process, under `mpirun`."""

import json
import sys
from importlib.util import find_spec

import polars as pl
import pytest

import polars_spmd as spmd
from benchmarks.peers.isolation import loopback_only
from polars_spmd.engine.cudf import device
from polars_spmd.engine.launcher.mpiexec import find_launcher
from tests.support.mpi_launch import run_command

pytestmark = pytest.mark.skipif(
    not find_spec("cudf_polars"), reason="needs the gpu extra: make test-gpu"
)


@pytest.fixture(scope="module")
def prefix():
    with loopback_only() as words:
        yield words


def need_a_namespace(prefix):
    if "unshare" not in prefix:
        pytest.skip("UCXX listens on every interface, and no network namespace can be made")


def run_job(prefix, *arguments):
    python = [*find_launcher().command(2), sys.executable]
    job = run_command(
        [*prefix, *python, "-m", "tests.engine.cudf.cudf_jobs", *arguments], timeout=100
    )
    return json.loads(job.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def ranks(prefix):
    return run_job(prefix, "without_a_device", "ucxx" if "unshare" in prefix else "no ucxx")


def test_ranks_with_different_histories_agree_only_through_the_adapter(ranks):
    first, second = ranks
    assert first["fresh"] == second["fresh"]
    assert first["own pool"] != second["own pool"]
    assert first["leased"] == second["leased"] == [0, 1]


def test_a_real_ucxx_communicator_passes_a_barrier_and_numbers_ranks_as_we_do(prefix, ranks):
    need_a_namespace(prefix)
    first, second = ranks
    # The engine's communicator has the world's ranks in reverse.
    assert (first["ucxx"], second["ucxx"]) == (["UCXX", 1, 2], ["UCXX", 0, 2])
    assert first["query"] == second["query"] != []
    assert first["numbers"] == [0, 1, 2, 3, 4]


def test_no_device_and_an_older_ucx_are_clear_errors_on_all_ranks(prefix):
    for errors in run_job(prefix, "mpi_first"):
        assert "cudf_engine found no usable GPU" in errors["no device"]
        assert "begin the program with `import rapidsmpf`" in errors["older UCX"]


def test_the_parts_on_real_devices_make_up_polars_answer(prefix, tmp_path):
    try:
        device.claim()
    except spmd.SPMDError as error:
        pytest.skip(f"needs a GPU: {error.__cause__}")
    need_a_namespace(prefix)
    rows = pl.select(value=pl.int_range(100_000)).with_columns(key=pl.col("value") % 1000)
    for number, part in enumerate(rows.iter_slices(25_000)):
        part.write_parquet(tmp_path / f"{number}.parquet")
    first, second = run_job(prefix, "on_devices", str(tmp_path / "*.parquet"))
    assert first["scanned"] + second["scanned"] == rows.height
    expected = {"files": sorted(rows.group_by("key").sum().rows()), "frames": [(0, 11), (1, 22)]}
    for name, answer in expected.items():
        # cudf-polars may also leave a small result whole on every rank.
        is_replicated = sorted(first[name]) == sorted(second[name])
        found = first[name] if is_replicated else first[name] + second[name]
        assert sorted(map(tuple, found)) == answer
