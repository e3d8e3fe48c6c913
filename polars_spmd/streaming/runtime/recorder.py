"""Records one query's metrics on one rank. It is always on, so it adds up only when asked."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from itertools import pairwise

import polars as pl

from polars_spmd.collectives.bootstrap.printing import place_warnings_at
from polars_spmd.common.logs import log_for, logger
from polars_spmd.common.sizes import bytes_of
from polars_spmd.common.text import displayable
from polars_spmd.streaming.runtime.exchanges import Exchange
from polars_spmd.streaming.runtime.records import Profile, Span, Status, StepKind, StepRecord

# Fixed once, so that setting the system's clock cannot make time run backwards.
EPOCH = time.time() - time.monotonic()

# A sink waits once for each batch. Beyond this many, waits are only added up.
_MOST_TURNS = 2048

_PHASES: dict[StepKind, str] = {
    "plan": "read and plan the query",
    "start": "wait for all ranks to enter the query",
    "survey": "agree on the sources, and sample large ones",
    "finish": "wait for all ranks to finish",
}


# Where threads overlap, the time goes to those in the first of these states that any is in.
_WORKING, _WAITING, _IDLE, _GONE = range(4)


@dataclass
class OperatorRecord:
    """An operator that is running: its fragment, and the inputs that Polars has yet to compute."""

    step: StepRecord
    uncomputed: list[int] = field(default_factory=list)
    only_input: int | None = None


@dataclass(eq=False)
class _Lane:
    """What one thread of the query is doing."""

    step: StepRecord
    operator: OperatorRecord
    state: int = _WORKING
    is_computing: bool = False


class Recorder:
    """Each thread of the query is in one step at a time, and only that thread changes which.

    It holds no rows and no part of the plan, so it may outlive the query.
    """

    def __init__(self, query: str = "", call: str = "", location: str = "", rank: int = 0) -> None:
        self.query = query
        self.name: str | None = None
        self.reused_rows = 0
        self.call = call
        self.location = location
        self.log = log_for(rank, query)
        self._rank = rank
        self._began = time.monotonic()
        self._admitted: float | None = None
        self._outcome: tuple[float, Status, str | None] | None = None
        self._steps = [step := StepRecord("plan", _PHASES["plan"], 0.0)]
        self._main = _Lane(step, OperatorRecord(step))
        # By thread, while the plan runs.
        self._lanes: dict[int, _Lane] = {}
        # When each lane turned to a step, and in which state.
        self._turns = [(0.0, self._main, step, _WORKING)]
        self._exchanges: dict[int, StepRecord] = {}
        self._fragments: dict[int, StepRecord] = {}
        self._descriptions: dict[int, str] = {}
        self._homes: dict[int, int] = {}
        self._label: Callable[[str], str] = str
        self._computed: set[int] = set()
        self._computed_with: dict[int, int] = {}

    @property
    def seconds(self) -> float:
        return self._outcome[0] if self._outcome else time.monotonic() - self._began

    def __len__(self) -> int:
        """A measure of the memory that it takes."""
        return len(self._turns) + len(self._descriptions)

    # The life of the query.

    def plan_on_this_thread(self) -> None:
        place_warnings_at(self.location)

    def wait_to_start(self) -> None:
        self._begin_phase("start", _WAITING)

    def admit(self) -> None:
        self._admitted = self.seconds

    def run_on_this_thread(self) -> None:
        place_warnings_at(self.location)
        if self._main.step.kind != "finish":
            self._lanes[threading.get_ident()] = self._main
            self._begin_phase("survey", _WORKING)

    @contextmanager
    def following_this_thread(self) -> Iterator[None]:
        """Around a further thread's work for the query."""
        lane = _Lane(self._main.step, self._main.operator, _GONE)
        if self._lanes:
            self._lanes[threading.get_ident()] = lane
        try:
            yield
        finally:
            self._turn_to(lane.step, _GONE)
            self._lanes.pop(threading.get_ident(), None)

    def idle(self) -> None:
        """This thread waits for another one."""
        self._turn_to(self._lane.step, _IDLE)

    def describe_plan(
        self, descriptions: dict[int, str], homes: dict[int, int], label: Callable[[str], str]
    ) -> None:
        """The fragments that will run, the one that each exchange feeds, and `Labels.show`."""
        self._descriptions, self._homes, self._label = descriptions, homes, label

    def wait_to_finish(self) -> None:
        """After a failure the plan's threads may go on for a while. They are no longer followed."""
        self._lanes = {}
        self._begin_phase("finish", _WAITING)

    def end(self, status: Status, error: str | None) -> None:
        self._lanes = {}
        self._outcome = self.seconds, status, error

    # Fragments. Polars is lazy, so a fragment is computed while a later one's operator runs.

    def begin_operator(self, fragment: int, inputs: Sequence[int | None]) -> OperatorRecord:
        """For each input, the fragment whose work it has yet to do: its `Partition.fragment`."""
        if fragment not in self._fragments:
            self._fragments[fragment] = self._add(
                StepRecord("fragment", "", self.seconds, fragment)
            )
        uncomputed = [each for each in inputs if each is not None and each != fragment]
        only_input = inputs[0] if len(inputs) == 1 else None
        record = OperatorRecord(self._fragments[fragment], uncomputed, only_input)
        self.resume_operator(record)
        return record

    def resume_operator(self, record: OperatorRecord) -> None:
        self._lane.operator = record
        self._turn_to(record.step)

    def end_operator(self, *, is_lazy: bool) -> None:
        record = self._lane.operator
        step = record.step
        assert step.fragment is not None
        step.rows = step.bytes = None  # What has been counted so far was not its output.
        if is_lazy:
            self._computed.discard(step.fragment)
        else:
            self._computed.add(step.fragment)
        for source in record.uncomputed:
            self._computed_with[source] = step.fragment
        record.uncomputed, record.only_input = [], None

    def computing(self, fragment: int | None) -> "Interval":
        """Around a run of Polars: for `fragment`, or if that is not known, the likeliest one."""
        lane = self._lanes.get(threading.get_ident())
        if lane is None or lane.is_computing:
            return _IGNORED
        record = lane.operator
        if fragment is None and record.only_input in record.uncomputed:
            fragment = record.only_input
        before, lane.is_computing = lane.step, True
        self._turn_to(before if fragment is None else self._fragments[fragment])

        def leave() -> None:
            lane.is_computing = False
            if fragment in record.uncomputed:
                record.uncomputed.remove(fragment)
            if fragment is not None:
                self._computed.add(fragment)
            self._turn_to(before)

        return Interval(leave)

    def output_counter(self) -> Callable[[pl.DataFrame], None]:
        """For the rows of the fragment that this thread is computing. Any thread may call it."""
        step = self._lane.step
        # On one of Polars' threads, the rows are only a piece of the input of that fragment.
        if step.kind != "fragment" or threading.get_ident() not in self._lanes:
            return lambda _: None
        return lambda rows: step.count(rows.height, bytes_of(rows))

    def spill_counter(self) -> Callable[[int], None]:
        """For bytes that this thread's steps spill. Any thread may call it."""
        lane = self._lane
        return lambda size: lane.step.count_spill(size)

    def note(self, strategy: str, fragment: int | None = None) -> None:
        """A choice made at run time, by default for the operator that is running."""
        step = self._lane.operator.step if fragment is None else self._fragments[fragment]
        if strategy not in step.strategy:
            step.strategy += (strategy,)
            if logger.isEnabledFor(logging.DEBUG):
                self.log.debug("%s: %s", step.title, strategy)

    # Exchanges.

    def exchange(self, exchange: Exchange) -> StepRecord:
        step = self._exchanges.get(exchange.index)
        if step is None:
            text = displayable(f"{exchange.kind.value}: {self._label(exchange.purpose)}")
            step = StepRecord("exchange", text, self.seconds, exchange=exchange.index)
            self._exchanges[exchange.index] = self._add(step)
        return step

    def waiting(self, exchange: Exchange) -> "Interval":
        """Around a wait for other ranks."""
        before, step = self._lane.step, self.exchange(exchange)
        if threading.get_ident() in self._lanes and len(self._turns) < _MOST_TURNS:
            self._turn_to(step, _WAITING)
            return Interval(lambda: self._turn_to(before))
        began, move = time.monotonic(), self.time_mover()
        return Interval(lambda: move(step, seconds := time.monotonic() - began, seconds))

    def time_mover(self) -> Callable[[StepRecord, float, float], None]:
        """Gives seconds that have just passed, and those of them spent waiting, to another step.

        They are taken from what this thread is doing. Any thread may call it, for short spells.
        """
        lane = self._lane

        def move(step: StepRecord, seconds: float, waiting_seconds: float) -> None:
            threads = max(1, len(self._lanes))
            lane.step.seconds -= seconds / threads
            step.seconds += seconds / threads
            step.waiting_seconds += waiting_seconds / threads

        return move

    def profile(self) -> Profile:
        """As it stands. Any thread may ask at any time, so the order of these copies matters."""
        turns = self._turns.copy()
        originals = self._steps.copy()
        seconds, status, error = self._outcome or (self.seconds, "running", None)
        places = {id(step): place for place, step in enumerate(originals)}
        steps = [copy(step) for step in originals]
        spans = list(_timeline(turns, seconds, places))
        for place, start, end, is_waiting in spans:
            steps[place].seconds += end - start
            steps[place].waiting_seconds += (end - start) * is_waiting
        done = self._complete(steps)
        return Profile(
            self.query,
            self.call,
            displayable(self.location),
            self._rank,
            status,
            error,
            EPOCH + self._began,
            seconds,
            self._admitted,
            steps,
            spans,
            fragments_done=done,
            fragments=len(self._descriptions),
            name=self.name,
            reused_rows=self.reused_rows,
        )

    def _complete(self, steps: list[StepRecord]) -> int:
        """Fill in what was not worth noting at the time. Returns how many fragments are done."""
        fragments = {step.fragment: step for step in steps if step.kind == "fragment"}
        done = self._computed.copy()
        texts, computed_with = self._descriptions.copy(), self._computed_with.copy()
        # The reader has its source's time, so it must also name the work that took it.
        for source, reader in computed_with.items():
            texts[reader] = displayable(f"{texts[reader]}; with fragment {source}: {texts[source]}")
        # A reader comes after its sources, so backwards a chain of them is followed in one pass.
        for source, reader in reversed(computed_with.items()):
            if source in fragments and reader in fragments:
                fragments[source].strategy += (f"computed with fragment {reader}",)
                fragments[reader].strategy += (f"includes fragment {source}",)
            if reader in done:
                done.add(source)
        for step in steps:
            step.seconds = max(step.seconds, 0.0)
            if step.exchange is not None:
                step.fragment = self._homes.get(step.exchange)
            elif step.fragment is not None:
                step.description = texts[step.fragment]
        return len(done)

    def _add(self, step: StepRecord) -> StepRecord:
        self._steps.append(step)
        return step

    @property
    def _lane(self) -> _Lane:
        return self._lanes.get(threading.get_ident(), self._main)

    def _begin_phase(self, kind: StepKind, state: int) -> None:
        now = time.monotonic() - self._began
        step = self._main.step = self._add(StepRecord(kind, _PHASES[kind], now))
        self._main.state = state
        self._turns.append((now, self._main, step, state))

    def _turn_to(self, step: StepRecord, state: int = _WORKING) -> None:
        lane = self._lanes.get(threading.get_ident())
        if lane is not None and (step is not lane.step or state != lane.state):
            lane.step, lane.state = step, state
            self._turns.append((time.monotonic() - self._began, lane, step, state))


def _timeline(
    turns: list[tuple[float, _Lane, StepRecord, int]], end: float, places: dict[int, int]
) -> Iterator[Span]:
    """Spans without gaps or overlaps: threads that overlap divide that time between them."""
    turns.sort(key=lambda turn: turn[0])
    current: dict[_Lane, tuple[StepRecord, int]] = {}
    stops = [*(turn[0] for turn in turns[1:]), end]
    for (start, lane, step, state), stop in zip(turns, stops, strict=True):
        if step.kind == "finish":
            current.clear()
        current[lane] = step, state
        if state == _GONE:
            del current[lane]
        best = min(state for _, state in current.values())
        steps = [step for step, state in current.values() if state == best]
        cuts = [start + (stop - start) * at / len(steps) for at in range(len(steps))]
        for step, (first, last) in zip(steps, pairwise([*cuts, stop]), strict=True):
            if last > first:
                yield Span(places[id(step)], first, last, best == _WAITING)


class Interval:
    """A context manager that costs a fraction of one from `contextlib`."""

    __slots__ = ("_leave",)

    def __init__(self, leave: Callable[[], None]) -> None:
        self._leave = leave

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._leave()


_IGNORED = Interval(lambda: None)
