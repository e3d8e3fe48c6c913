"""Notices a rank that has stopped answering."""

from polars_spmd.collectives.protocol.link import Host
from polars_spmd.collectives.protocol.messages import Heartbeat


def watcher_of(rank: int, size: int) -> int:
    return (rank + 1) % size


class HeartbeatRing:
    """Each rank beats for the next and watches the one before, whatever the number of ranks."""

    def __init__(self, host: Host, size: int) -> None:
        self._host = host
        self._size = size
        self.watched = (host.rank - 1) % size
        self._last_tick = self._next_beat = host.clock()
        self._silence = 0.0
        self._is_stalled = False

    def on_heartbeat(self, heartbeat: Heartbeat) -> None:
        self._silence = 0.0
        self._is_stalled = heartbeat.is_stalled

    def tick(self, now: float) -> bool:
        """Beat if it is time, and say whether the watched rank has been silent for too long."""
        settings = self._host.settings
        interval = settings.heartbeat_interval
        if interval is None or settings.lost_after is None or self._size == 1:
            return False
        if now >= self._next_beat:
            self._next_beat = now + interval
            self._host.send(watcher_of(self._host.rank, self._size), "", Heartbeat())
        # Time in which this rank was itself not running says nothing about the other.
        if not self._is_stalled:
            self._silence += min(now - self._last_tick, interval)
        self._last_tick = now
        return self._silence >= settings.lost_after
