import pytest

from polars_spmd.collectives.algorithms.all_to_all import AllToAll


@pytest.fixture
def sent(monkeypatch):
    """Every frame that goes into an exchange."""
    frames = []
    send = AllToAll.send

    def recording(self, frame, destinations):
        frames.append(frame)
        send(self, frame, destinations)

    monkeypatch.setattr(AllToAll, "send", recording)
    return frames
