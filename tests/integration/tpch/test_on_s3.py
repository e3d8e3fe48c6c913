"""The benchmark from object storage runs to its end on tiny data."""

import pytest

from benchmarks.harness.command import both_sides, comparison_parser
from benchmarks.harness.comparison import compare
from benchmarks.harness.results import check_copies
from benchmarks.object_server import serving


@pytest.mark.mpi
def test_both_sides_read_from_the_server_and_agree(dataset):
    options = comparison_parser("", None).parse_args(["--check-only", f"--scale={dataset.scale}"])
    with serving(dataset.folder.parent) as server:
        worker = ["benchmarks.tpch.s3_worker", server.endpoint, "parquet", "no tables"]
        sides = both_sides(options, worker, dataset.folder, check_copies)
        results = compare(["q05"], sides, timeout=60)
        keys = {each.access_key for each in server.take_requests()}
    assert results["q05"].problems == {}
    assert keys == {"plain", "spmd"}
