"""Notes what one rank does for one query. It is always on, so it only notes, and adds up later."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from copy import copy
from itertools import pairwise

import polars as pl

from polars_spmd.collectives.bootstrap.printing import place_warnings_at
from polars_spmd.common.logs import log_for, logger
from polars_spmd.common.sizes import bytes_of
from polars_spmd.streaming.runtime.exchanges import Exchange
from polars_spmd.streaming.runtime.records import Profile, Span, Status, StepKind, StepRecord
from polars_spmd.streaming.runtime.text import displayable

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


class Recorder:
    """At any moment the query is in one step. Only the thread that runs the plan changes which.

    It holds no rows and no part of the plan, so it may outlive the query.
    """

    def __init__(self, query: str = "", call: str = "", location: str = "", rank: int = 0) -> None:
        self.query = query
        self.call = call
        self.location = location
        self.log = log_for(rank, query)
        self._rank = rank
        self._began = time.monotonic()
        self._admitted: float | None = None
        self._outcome: tuple[float, Status, str | None] | None = None
        self._thread: int | None = None
        self._step = StepRecord("plan", _PHASES["plan"], 0.0)
        self._steps = [self._step]
        # When each step was turned to, and whether only to wait.
        self._turns = [(0.0, self._step, False)]
        self._exchanges: dict[int, StepRecord] = {}
        self._fragments: dict[int, StepRecord] = {}
        self._descriptions: dict[int, str] = {}
        self._homes: dict[int, int] = {}
        self._label: Callable[[str], str] = str
        # The fragment whose operator is running, and its inputs that Polars has yet to compute.
        self._running: StepRecord | None = None
        self._uncomputed: list[int] = []
        self._only_input: int | None = None
        self._computed: set[int] = set()
        self._computed_with: dict[int, int] = {}
        self._is_computing = False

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
        self._begin_phase("start", is_waiting=True)

    def admit(self) -> None:
        self._admitted = self.seconds

    def run_on_this_thread(self) -> None:
        place_warnings_at(self.location)
        if self._step.kind != "finish":
            self._thread = threading.get_ident()
            self._begin_phase("survey", is_waiting=False)

    def outline(
        self, descriptions: dict[int, str], homes: dict[int, int], label: Callable[[str], str]
    ) -> None:
        """The fragments that will run, the one that each exchange feeds, and `Labels.show`."""
        self._descriptions, self._homes, self._label = descriptions, homes, label

    def wait_to_finish(self) -> None:
        """After a failure the plan's thread may go on for a while. It is no longer followed."""
        self._thread = None
        self._begin_phase("finish", is_waiting=True)

    def end(self, status: Status, error: str | None) -> None:
        self._thread = None
        self._outcome = self.seconds, status, error

    # Fragments. Polars is lazy, so a fragment is computed while a later one's operator runs.

    def begin_operator(self, fragment: int, inputs: Sequence[int | None]) -> None:
        """For each input, the fragment whose work it has yet to do: its `Share.fragment`."""
        if fragment not in self._fragments:
            self._fragments[fragment] = self._add(
                StepRecord("fragment", "", self.seconds, fragment)
            )
        self._running = self._fragments[fragment]
        self._uncomputed = [each for each in inputs if each is not None and each != fragment]
        self._only_input = inputs[0] if len(inputs) == 1 else None
        self._turn_to(self._running)

    def end_operator(self, *, is_lazy: bool) -> None:
        step = self._running
        assert step is not None
        assert step.fragment is not None
        step.rows = step.bytes = None  # What has been counted so far was not its output.
        if is_lazy:
            self._computed.discard(step.fragment)
        else:
            self._computed.add(step.fragment)
        for source in self._uncomputed:
            self._computed_with[source] = step.fragment
        self._uncomputed, self._only_input = [], None

    def computing(self, fragment: int | None) -> "Interval":
        """Around a run of Polars: for `fragment`, or if that is not known, the likeliest one."""
        if self._is_computing or self._thread != threading.get_ident():
            return _IGNORED
        if fragment is None and self._only_input in self._uncomputed:
            fragment = self._only_input
        before, self._is_computing = self._step, True
        self._turn_to(before if fragment is None else self._fragments[fragment])

        def leave() -> None:
            self._is_computing = False
            if fragment in self._uncomputed:
                self._uncomputed.remove(fragment)
            if fragment is not None:
                self._computed.add(fragment)
            self._turn_to(before)

        return Interval(leave)

    def count_output(self, rows: pl.DataFrame) -> None:
        """Of the fragment that is being computed."""
        if self._step.kind == "fragment":
            count(self._step, rows.height, bytes_of(rows))

    def count_spill(self, size: int) -> None:
        self._step.spilled_bytes += size

    def note(self, strategy: str, fragment: int | None = None) -> None:
        """A choice made at run time, by default for the operator that is running."""
        step = (self._running or self._step) if fragment is None else self._fragments[fragment]
        if strategy not in step.strategy:
            step.strategy += (strategy,)
            if logger.isEnabledFor(logging.DEBUG):
                self.log.debug("%s: %s", step.title, strategy)

    # Exchanges.

    def exchange(self, exchange: Exchange) -> StepRecord:
        step = self._exchanges.get(exchange.index)
        if step is None:
            text = f"{exchange.kind.value}: {self._label(exchange.purpose)}"
            fragment = None if self._running is None else self._running.fragment
            step = StepRecord("exchange", displayable(text), self.seconds, fragment, exchange.index)
            self._exchanges[exchange.index] = self._add(step)
        return step

    def waiting(self, exchange: Exchange) -> "Interval":
        """Around a wait for other ranks."""
        before, step = self._step, self.exchange(exchange)
        if self._thread == threading.get_ident() and len(self._turns) < _MOST_TURNS:
            self._turn_to(step, is_waiting=True)
            return Interval(lambda: self._turn_to(before))
        began = time.monotonic()

        def leave() -> None:
            seconds = time.monotonic() - began
            self.move_time(step, seconds, seconds)

        return Interval(leave)

    def move_time(self, step: StepRecord, seconds: float, waiting_seconds: float) -> None:
        """Time that has just passed belongs to `step`. For any thread, and for short spells."""
        self._step.seconds -= seconds
        step.seconds += seconds
        step.waiting_seconds += waiting_seconds

    def profile(self) -> Profile:
        """As it stands. Any thread may ask at any time, so the order of these copies matters."""
        turns = self._turns.copy()
        originals = self._steps.copy()
        seconds, status, error = self._outcome or (self.seconds, "running", None)
        places = {id(step): place for place, step in enumerate(originals)}
        steps = [copy(step) for step in originals]
        spans = []
        for (start, step, is_waiting), (end, *_) in pairwise(
            [*turns, (seconds, self._step, False)]
        ):
            if end > start:
                place = places[id(step)]
                spans.append(Span(place, start, end, is_waiting))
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
                step.fragment = self._homes.get(step.exchange, step.fragment)
            elif step.fragment is not None:
                step.description = texts[step.fragment]
        return len(done)

    def _add(self, step: StepRecord) -> StepRecord:
        self._steps.append(step)
        return step

    def _begin_phase(self, kind: StepKind, *, is_waiting: bool) -> None:
        now = time.monotonic() - self._began
        self._step = self._add(StepRecord(kind, _PHASES[kind], now))
        self._turns.append((now, self._step, is_waiting))

    def _turn_to(self, step: StepRecord, *, is_waiting: bool = False) -> None:
        if step is not self._step and self._thread is not None:
            self._step = step
            self._turns.append((time.monotonic() - self._began, step, is_waiting))


def count(step: StepRecord, rows: int, size: int) -> None:
    step.rows = (step.rows or 0) + rows
    step.bytes = (step.bytes or 0) + size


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
