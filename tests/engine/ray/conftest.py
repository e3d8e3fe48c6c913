import pytest

import polars_spmd as spmd
from tests.engine.remote.conftest import rows, table  # noqa: F401
from tests.support.local_ray import started_ray


@pytest.fixture(scope="session")
def ray():
    return started_ray()


@pytest.fixture(scope="module")
def engine(ray):
    with spmd.RayEngine(1, timeout=60) as engine:
        yield engine
