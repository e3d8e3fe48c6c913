"""Shares a rank's cores among its queries, by pausing them between batches.

Polars' threads serve all queries at once, and cannot be told of priorities. So lower ones pause
while a higher one is at work. And large queries take turns, or each of them would have batches
under way that an urgent one has to wait for.

A pause only ever waits for busy cores. A query that leaves them idle may be waiting for one that is
paused, here or on another rank, so more are let in then, and no pause can deadlock.
"""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl

# In seconds. A turn that has found no place to pause by `_OVERDUE` no longer keeps others out.
_SLICE = 0.1
_OVERDUE = 2.0
_TICK = 0.02
# The fewest turns; the load, as a fraction of Polars' threads, below which a tick adds turns; and
# the factor by which it may. With priorities, few batches under way are worth some idle time.
_FOR_THROUGHPUT = 2, 0.9, 2
_FOR_LATENCY = 1, 0.6, 1
# If a higher priority uses less of one core for so long, the lower ones go on for a while.
_IDLE_LOAD = 0.25
_IDLE_SECONDS = 0.25
_RESUMED_SECONDS = 2.0
# For one batch, however busy a higher priority is.
_LONGEST_PAUSE = 10.0


class _Load:
    """Measures how many cores the process uses."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.restart()

    def restart(self) -> None:
        self._began, self._work = time.monotonic(), time.process_time()

    def read(self) -> float | None:
        """Since the last reading, once that is long enough ago."""
        if (elapsed := time.monotonic() - self._began) < self._seconds:
            return None
        cores = (time.process_time() - self._work) / elapsed
        self.restart()
        return cores


class TimeSlicer:
    """The state of a rank's unfinished queries. They use it through their `CpuShare`s."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.priorities = Counter[int]()
        self.highest = 0
        self.has_seen_priority = False
        self.resumed_until = 0.0
        # Those that have a turn, and for each paused one how many of its threads wait.
        self.computing: set[CpuShare] = set()
        self.paused = Counter[CpuShare]()
        self._turns = _FOR_THROUGHPUT[0]
        self._load, self._higher_load = _Load(_TICK), _Load(_IDLE_SECONDS)

    def count(self, priority: int, change: int) -> None:
        with self.lock:
            self.priorities += Counter({priority: change})
            earlier, self.highest = self.highest, max(self.priorities, default=0)
            self.has_seen_priority |= priority != 0
            if change > 0 and priority == self.highest:
                self.resumed_until = 0.0
                self._higher_load.restart()
            if self.highest < earlier:
                self._turns = _FOR_LATENCY[0]
                self._load.restart()
                self.wake(everyone=True)

    def is_outranked(self, share: "CpuShare") -> bool:
        return share.priority < self.highest and time.monotonic() >= self.resumed_until

    def next_in_line(self) -> "CpuShare | None":
        waiting = (each for each in self.paused if each not in self.computing)
        return min(waiting, key=lambda each: (-each.priority, each.due), default=None)

    def has_turn_for(self, share: "CpuShare") -> bool:
        since = time.monotonic() - _OVERDUE
        rivals = (e for e in self.computing if e.priority >= share.priority and e.began > since)
        return sum(1 for _ in rivals) < self._turns and share is self.next_in_line()

    def wake(self, *, everyone: bool = False) -> None:
        for share in self.paused if everyone else filter(None, [self.next_in_line()]):
            share.changed.notify_all()

    def review_load(self, waiting: "CpuShare") -> None:
        if waiting is not self.next_in_line():
            return
        if self.is_outranked(waiting):
            if (cores := self._higher_load.read()) is not None and cores < _IDLE_LOAD:
                self.resumed_until = time.monotonic() + _RESUMED_SECONDS
                self.wake(everyone=True)
        elif (cores := self._load.read()) is not None:
            fewest, busy, growth = _FOR_LATENCY if self.has_seen_priority else _FOR_THROUGHPUT
            turns = min(self._turns, len(self.computing))
            turns = turns - 1 if cores >= busy * pl.thread_pool_size() else turns * growth + 1
            self._turns = max(fewest, turns)


class CpuShare:
    """One query's claim to the cores, until `end`. Any of its threads may use it."""

    def __init__(self, slicer: TimeSlicer, priority: int = 0) -> None:
        self._slicer, self.priority = slicer, priority
        self.changed = threading.Condition(slicer.lock)
        # Set for a query with large inputs.
        self.takes_turns = False
        # When its turn began, and when it would have had that time if all shared the cores equally.
        self.began = self.due = time.monotonic()
        self._fragments = 0
        self._has_ended = False
        slicer.count(priority, 1)

    @property
    def is_contended(self) -> bool:
        """Whether the engine is shared, so that it pays to give Polars places to pause."""
        return self._slicer.has_seen_priority or self._slicer.priorities[self.priority] > 1

    def end(self) -> None:
        with self.changed:
            self._has_ended = True
            self.changed.notify_all()
        self._slicer.count(self.priority, -1)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Around a fragment. A query has a turn only while Polars runs one."""
        with self.changed:
            self._fragments += 1
        try:
            self.pause()
            yield
        finally:
            with self.changed:
                self._fragments -= 1
                if not self._fragments:
                    self._end_turn()

    def pause(self) -> None:
        """Wait until the query may go on, or has ended."""
        slicer = self._slicer
        with self.changed:
            is_up = bool(slicer.paused) and time.monotonic() - self.began > _SLICE
            if is_up or slicer.is_outranked(self):
                self._end_turn()
            if slicer.is_outranked(self) or self._needs_turn():
                slicer.paused[self] += 1
                try:
                    self._wait()
                finally:
                    slicer.paused -= Counter([self])
                    slicer.wake()

    def _needs_turn(self) -> bool:
        return self.takes_turns and self._fragments > 0 and self not in self._slicer.computing

    def _wait(self) -> None:
        slicer, latest = self._slicer, time.monotonic() + _LONGEST_PAUSE
        while not self._has_ended:
            if slicer.is_outranked(self):
                if time.monotonic() > latest:
                    return
            elif not self._needs_turn():
                return
            elif slicer.has_turn_for(self):
                slicer.computing.add(self)
                self.began = time.monotonic()
                self.changed.notify_all()
                return
            is_next = slicer.next_in_line() in (self, None)
            self.changed.wait(_TICK if is_next else _OVERDUE)
            slicer.review_load(self)

    def _end_turn(self) -> None:
        slicer, now = self._slicer, time.monotonic()
        if self in slicer.computing:
            slicer.computing.remove(self)
            spent = min(now - self.began, _OVERDUE) * (1 + len(slicer.paused))
            self.due = max(self.due, self.began - _OVERDUE) + spent
            slicer.wake()
