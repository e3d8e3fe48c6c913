"""Detects a rank that has stopped answering, by heartbeats around a ring."""

from collections.abc import Callable, Iterable

from polars_spmd.collectives.protocol.link import NodeServices
from polars_spmd.collectives.protocol.messages import Alive, Heartbeat, Ping

# A rank that was heard within this many seconds is not asked whether it is there.
_FRESH = 0.1


class HeartbeatRing:
    """Sends heartbeats to the next rank and watches the one before, however many there are.

    With each beat it also sends to one more rank in turn, so that all hear from it now and then.
    """

    def __init__(self, node: NodeServices, size: int, is_gone: Callable[[int], bool]) -> None:
        self._node = node
        self._size = size
        self._is_gone = is_gone
        self.watcher = self._next_to(node.rank, 1)
        self.watched = self._next_to(node.rank, -1)
        self._greeted = self.watcher
        self._started = self._last_tick = self._next_beat = node.clock()
        self._silence = 0.0
        self._is_excused = False
        self._heard: dict[int, float] = {}
        # When each ping that has had no answer yet was sent.
        self.pinged: dict[int, float] = {}

    def last_heard(self, rank: int) -> float:
        return self._heard.get(rank, self._started)

    def hear(self, rank: int) -> None:
        self._heard[rank] = self._node.clock()
        if rank == self.watched:
            self._silence = 0.0

    def on_heartbeat(self, rank: int, heartbeat: Heartbeat) -> None:
        if rank == self.watched:
            self._is_excused = heartbeat.is_stalled

    def ping(self, ranks: Iterable[int]) -> None:
        now = self._node.clock()
        for rank in ranks:
            is_stale = rank != self._node.rank and now - self.last_heard(rank) >= _FRESH
            if is_stale and rank not in self.pinged:
                self.pinged[rank] = now
                self._node.send(rank, "", Ping())

    def close_ring(self) -> None:
        """Pass over the ranks that are gone."""
        self.watcher = self._next_to(self._node.rank, 1)
        if self._is_gone(self.watched):
            self.watched = self._next_to(self.watched, -1)
            self._silence, self._is_excused = 0.0, False

    def tick(self, now: float) -> bool:
        """Beat if it is time, and say whether the watched rank has been silent for too long."""
        node, settings = self._node, self._node.settings
        interval = settings.heartbeat_interval
        if interval is None or settings.lost_after is None or self.watched == node.rank:
            return False
        if now >= self._next_beat:
            self._next_beat = now + interval
            node.send(self.watcher, "", Heartbeat())
            self._greeted = (self._greeted + 1) % self._size
            if self._greeted not in (node.rank, self.watcher):
                node.send(self._greeted, "", Alive())
        # Time in which this rank was itself not running says nothing about the other.
        if not self._is_excused:
            self._silence += min(now - self._last_tick, interval)
        self._last_tick = now
        return self._silence >= settings.lost_after

    def _next_to(self, rank: int, step: int) -> int:
        rank = (rank + step) % self._size
        while rank != self._node.rank and self._is_gone(rank):
            rank = (rank + step) % self._size
        return rank
