"""Shares a rank's cores among its queries, by pausing them between batches.

Polars' threads serve all queries at once, and cannot be told of priorities. So lower ones pause
while a higher one is at work. And large queries take turns, or each of them would have batches
under way that an urgent one has to wait for.

A pause only ever waits for busy cores. A query that leaves them idle may be waiting for one that is
paused, here or on another rank, so more are let in then, and no pause can deadlock.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import polars as pl

# In seconds. A slice is this long for each query that waits, so that a long queue is worked through
# in order, as on the other ranks, and few queries hold memory.
_SLICE = 0.1
_LONGEST_SLICE = 2.0
# A turn that has found no place to pause for so long no longer keeps others out.
_OVERDUE = 2.0
# If a higher priority uses less of one core for so long, the lower ones go on for a while.
_IDLE_LOAD = 0.25
_IDLE_SECONDS = 1.0
_RESUMED_SECONDS = 2.0
# For one batch, however busy a higher priority is.
_LONGEST_PAUSE = 10.0


class _Policy(NamedTuple):
    """How many queries have a turn at once."""

    fewest: int
    # Over so many seconds, a load below this fraction of Polars' threads adds to them.
    seconds: float
    busy_load: float
    growth: int


_FOR_THROUGHPUT = _Policy(fewest=2, seconds=0.02, busy_load=0.9, growth=2)
# With priorities, having few batches under way is worth some idle time.
_FOR_LATENCY = _Policy(fewest=1, seconds=0.05, busy_load=0.5, growth=1)


class _Load:
    """Measures how many cores the process uses."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._began, self._work = time.monotonic(), time.process_time()

    def read(self, seconds: float) -> float | None:
        """Since the last reading, once that is so long ago."""
        if (elapsed := time.monotonic() - self._began) < seconds:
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
        # Until then only the priorities of queries that came after the cores were found idle count.
        self.resumed_until = 0.0
        self._arrivals: set[CpuShare] = set()
        # Those that have a turn, and for each paused one how many of its threads wait.
        self.computing: set[CpuShare] = set()
        self.paused = Counter[CpuShare]()
        self._turns = _FOR_THROUGHPUT.fewest
        self._load, self._higher_load = _Load(), _Load()

    @property
    def policy(self) -> _Policy:
        return _FOR_LATENCY if self.has_seen_priority else _FOR_THROUGHPUT

    def count(self, share: "CpuShare", change: int) -> None:
        with self.lock:
            priority, before = share.priority, self._outranking()
            (self._arrivals.add if change > 0 and self.resumed_until else self._arrivals.discard)(
                share
            )
            self.priorities += Counter({priority: change})
            earlier, self.highest = self.highest, max(self.priorities, default=0)
            self.has_seen_priority |= priority != 0
            if self.highest > earlier:
                self._higher_load.restart()
            if self._outranking() < before:
                self._turns = self.policy.fewest
                self._load.restart()
                self.wake(everyone=True)

    def is_outranked(self, share: "CpuShare") -> bool:
        return share.priority < self._outranking()

    def _outranking(self) -> float:
        if self.resumed_until and time.monotonic() < self.resumed_until:
            return max((each.priority for each in self._arrivals), default=-math.inf)
        self.resumed_until = 0.0
        return self.highest

    def next_in_line(self) -> "CpuShare | None":
        waiting = (each for each in self.paused if each not in self.computing)
        return min(waiting, key=lambda each: each.place, default=None)

    def has_turn_for(self, share: "CpuShare") -> bool:
        since = time.monotonic() - _OVERDUE
        rivals = (e for e in self.computing if e.priority >= share.priority and e.seen > since)
        return sum(1 for _ in rivals) < self._turns and share is self.next_in_line()

    def has_too_many_turns(self, share: "CpuShare") -> bool:
        return sum(each.place < share.place for each in self.computing) >= self._turns

    def wake(self, *, everyone: bool = False) -> None:
        for share in self.paused if everyone else filter(None, [self.next_in_line()]):
            share.changed.notify_all()

    def review_load(self, waiting: "CpuShare") -> None:
        if waiting is not self.next_in_line():
            return
        if self.is_outranked(waiting):
            if (cores := self._higher_load.read(_IDLE_SECONDS)) is not None and cores < _IDLE_LOAD:
                self.resumed_until = time.monotonic() + _RESUMED_SECONDS
                self._arrivals.clear()
                self.wake(everyone=True)
        elif (cores := self._load.read(self.policy.seconds)) is not None:
            fewest, _, busy, growth = self.policy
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
        # Its place in line: when it would have had its slices, if all shared the cores equally.
        self.due = time.monotonic()
        # When it last could have paused, and how much of its slice it had used by then.
        self.seen = self._used = 0.0
        self._fragments = 0
        self._has_ended = False
        slicer.count(self, 1)

    @property
    def place(self) -> tuple[int, float]:
        return -self.priority, self.due

    @property
    def is_lowest(self) -> bool:
        with self._slicer.lock:
            return self.priority <= min(self._slicer.priorities, default=self.priority)

    @property
    def is_contended(self) -> bool:
        """Whether the engine is shared, so that it pays to give Polars places to pause."""
        return self._slicer.has_seen_priority or self._slicer.priorities[self.priority] > 1

    def end(self) -> None:
        with self.changed:
            self._has_ended = True
            self.changed.notify_all()
        self._slicer.count(self, -1)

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
                if not self._fragments and self in self._slicer.computing:
                    self._count_time()
                    self._end_turn()

    def pause(self) -> None:
        """Wait until the query may go on, or has ended."""
        slicer = self._slicer
        with self.changed:
            if self in slicer.computing:
                self._count_time()
                first = slicer.next_in_line()
                is_up = first is not None and first.place < self.place
                if is_up or slicer.is_outranked(self) or slicer.has_too_many_turns(self):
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
                self.seen = time.monotonic()
                self.changed.notify_all()
                return
            is_next = slicer.next_in_line() in (self, None)
            self.changed.wait(slicer.policy.seconds if is_next else _OVERDUE)
            slicer.review_load(self)

    def _count_time(self) -> None:
        now, sharers = time.monotonic(), 1 + len(self._slicer.paused)
        self._used, self.seen = self._used + now - self.seen, now
        if self._used >= (whole := min(_SLICE * sharers, _LONGEST_SLICE)):
            self.due, self._used = now + whole * sharers, 0.0

    def _end_turn(self) -> None:
        self._slicer.computing.remove(self)
        self._slicer.wake()
