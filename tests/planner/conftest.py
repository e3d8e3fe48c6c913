import pytest

from polars_spmd.collectives.exchange import Exchange


@pytest.fixture
def sent(monkeypatch):
    """Every frame that goes into an exchange."""
    frames = []
    send = Exchange.send

    def recording(self, frame, destinations):
        frames.append(frame)
        send(self, frame, destinations)

    monkeypatch.setattr(Exchange, "send", recording)
    return frames
