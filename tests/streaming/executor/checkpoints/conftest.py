import pytest

from tests.support.checkpoints import Job, save_everything


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture
def free_writes(monkeypatch):
    """So that what is saved does not depend on the machine's speed."""
    save_everything(monkeypatch.setattr)
