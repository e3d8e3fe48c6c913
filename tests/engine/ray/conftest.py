import numpy as np
import polars as pl
import pytest

import polars_spmd as spmd
from tests.support.local_ray import started_ray


@pytest.fixture(scope="session")
def ray():
    return started_ray()


@pytest.fixture(scope="package")
def engine(ray):
    """Shared, since an actor takes seconds to start. Tests may kill its actors."""
    with spmd.RayEngine(3, timeout=60) as engine:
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
