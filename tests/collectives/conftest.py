import pytest

from polars_spmd.collectives.bootstrap import launch
from tests.collectives.support import tuned


@pytest.fixture
def tune(monkeypatch):
    """Changes the protocol's private settings for the thread ranks that the test starts."""
    return lambda **changes: monkeypatch.setattr(launch, "_settings", tuned(**changes))
