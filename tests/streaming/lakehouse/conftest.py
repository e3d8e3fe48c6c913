import pytest

from tests.streaming.lakehouse.support import FORMATS, Delta, Iceberg


@pytest.fixture(params=FORMATS)
def table(request, tmp_path):
    """Not yet created."""
    return FORMATS[request.param](tmp_path)


@pytest.fixture
def delta(tmp_path):
    return Delta(tmp_path)


@pytest.fixture
def iceberg(tmp_path):
    return Iceberg(tmp_path)
