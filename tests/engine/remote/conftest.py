"""The tests of this folder are the conformance suite: each runs on every backend."""

import numpy as np
import polars as pl
import pytest

import polars_spmd as spmd
from tests.support.local_ray import started_ray

ENGINES = {
    "processes": spmd.ProcessEngine,
    "ray": lambda ranks, **options: started_ray() and spmd.RayEngine(ranks, **options),
}


@pytest.fixture(scope="package", params=ENGINES)
def new_engine(request):
    return ENGINES[request.param]


@pytest.fixture(scope="package")
def engine(new_engine):
    """Shared, since a worker takes seconds to start. Tests may kill its workers."""
    with new_engine(3, timeout=60) as engine:
        yield engine


@pytest.fixture(scope="session")
def rows():
    """Enough to be spread over the ranks."""
    ids = np.arange(30_000)
    return pl.DataFrame({"id": ids, "key": ids * 7919 % 5000, "part": ids % 3})


@pytest.fixture(scope="session")
def table(rows, tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.parquet"
    rows.write_parquet(path, row_group_size=2500)
    return pl.scan_parquet(path)
