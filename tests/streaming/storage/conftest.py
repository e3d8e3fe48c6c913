import os

import pytest


@pytest.fixture
def quick_sync(monkeypatch):
    """For tests that repeat a commit thousands of times, and cut no power."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
