"""An NCCL error is raised, and ends no process. A stand-in takes the place of torch."""

import os
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from polars_spmd.collectives.algorithms import torch_group

NAMES = ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_BLOCKING_WAIT")


@pytest.fixture
def dist(monkeypatch):
    torch, dist = MagicMock(), MagicMock()
    torch.device.return_value = SimpleNamespace(type="cuda")
    dist.TCPStore.side_effect = lambda *_, master_listen_fd, **__: os.close(master_listen_fd) or 1
    monkeypatch.setattr(torch_group, "import_torch", lambda: torch)
    monkeypatch.setattr(torch_group, "importlib", SimpleNamespace(import_module=lambda _: dist))
    return dist


def connected():
    group = torch_group.TorchGroup("nccl", "127.0.0.1", 0, 1, lambda: False)
    group.connect(*group.store_address)
    return group


@pytest.mark.parametrize("given", [None, "1"])
def test_the_group_is_created_without_a_watchdog(dist, monkeypatch, given):
    for name in NAMES:
        monkeypatch.delenv(name, raising=False)
    if given:
        monkeypatch.setenv(NAMES[0], given)
    seen = []
    dist.ProcessGroupNCCL.side_effect = lambda *_: seen.extend(map(os.getenv, NAMES)) or MagicMock()
    connected()
    assert seen == ["0", "1"]
    assert [*map(os.getenv, NAMES)] == [given, None]


def test_a_call_that_never_completes_times_out(dist, monkeypatch):
    monkeypatch.setattr(torch_group, "_CALL_TIMEOUT", timedelta(0))
    group = connected()
    dist.ProcessGroupNCCL.return_value.allreduce.return_value.is_completed.return_value = False
    with pytest.raises(TimeoutError, match="has not completed"):
        group.reduce(MagicMock(), "sum", None)
