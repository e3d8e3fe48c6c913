"""Rank 0's part in every operation: match, admit, and decide the one outcome."""

from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest

from polars_spmd.collectives.errors import CollectiveMismatchError
from polars_spmd.collectives.failure import Failure, verdict
from polars_spmd.collectives.ids import Path, show
from polars_spmd.collectives.protocol.link import Link
from polars_spmd.collectives.protocol.messages import (
    Absent,
    Describe,
    Description,
    Done,
    End,
    Enter,
    Fail,
    Skipped,
    Start,
    Weight,
)
from polars_spmd.collectives.protocol.vigil import Vigil, Wait


@dataclass(eq=False, slots=True)
class _Meeting:
    wait: Wait
    entered: dict[int, Enter] = field(default_factory=dict)
    done: int = 0
    # The two ranks whose digests differ, and their descriptions as they come in.
    dispute: dict[int, str | None] = field(default_factory=dict)
    failure: Failure | None = None


class Coordinator:
    """Holds a record of each operation from its first `Enter` until every rank knows the outcome.

    A failure is therefore remembered exactly as long as some rank may still ask about it. The
    coordinator works whether or not rank 0 itself has reached the operation.
    """

    def __init__(self, link: Link, vigil: Vigil) -> None:
        self._link = link
        self._vigil = vigil
        self._meetings: dict[Path, _Meeting] = {}
        self._queued: dict[Path, None] = {}
        self._running: set[Path] = set()

    def __len__(self) -> int:
        return len(self._meetings)

    def clear(self) -> None:
        self._meetings.clear()
        self._queued.clear()
        self._running.clear()

    def on_enter(self, rank: int, enter: Enter) -> None:
        key, now = enter.key, self._link.now()
        meeting = self._meetings.get(key) or self._convene(key, enter.kind, now)
        meeting.wait.missing.discard(rank)
        meeting.wait.limit(now, enter.timeout)
        if meeting.failure is not None:
            self._link.send(rank, End(key, meeting.failure))
            self._forget_if_settled(key, meeting)
            return

        meeting.entered[rank] = enter
        first_rank, first = next(iter(meeting.entered.items()))
        if enter.failure is not None:
            self._end(key, enter.failure)
        elif enter.kind != first.kind:
            self._mismatch(key, {first_rank: first.kind, rank: enter.kind})
        elif enter.digest != first.digest and not meeting.dispute:
            meeting.dispute = {first_rank: None, rank: None}
            for party in meeting.dispute:
                self._link.send(party, Describe(key))
        elif len(meeting.entered) == self._link.size and not meeting.dispute:
            if enter.weight is Weight.QUERY:
                self._queued[key] = None
                self._admit()
            else:
                self._start(key)
        if not meeting.wait.missing:
            self._vigil.end(meeting.wait)

    def on_done(self, message: Done) -> None:
        if meeting := self._undecided(message.key):
            meeting.done += 1
            if meeting.done == self._link.size:
                self._end(message.key, None)

    def on_fail(self, message: Fail) -> None:
        self._end(message.key, message.failure)

    def on_description(self, rank: int, message: Description) -> None:
        if meeting := self._undecided(message.key):
            meeting.dispute[rank] = message.text
            texts = {party: text for party, text in meeting.dispute.items() if text is not None}
            if len(texts) == 2:
                self._mismatch(message.key, texts)

    def on_absent(self, rank: int, message: Absent) -> None:
        meeting = self._meetings.get(message.key)
        if meeting is None or rank not in meeting.wait.missing:
            return
        meeting.wait.missing.remove(rank)
        if meeting.failure is not None:
            self._forget_if_settled(message.key, meeting)
            return
        # The rank may have left its scope through an exception, which is the better report. The
        # ranks that entered have been sent that exception already, so let one of them choose.
        meeting.wait.expire = None
        self._link.send(next(iter(meeting.entered)), Skipped(message.key, message.failure))

    def _convene(self, key: Path, kind: str, now: float) -> _Meeting:
        def title() -> str:
            return f"{kind} {self._link.name}{show(key)}"

        wait = Wait(key, title, set(range(self._link.size)), partial(self._end, key), now)
        self._vigil.begin(wait)
        meeting = self._meetings[key] = _Meeting(wait)
        return meeting

    def _undecided(self, key: Path) -> _Meeting | None:
        meeting = self._meetings.get(key)
        return meeting if meeting is not None and meeting.failure is None else None

    def _admit(self) -> None:
        while self._queued and len(self._running) < self._link.settings.max_running_queries:
            key = next(iter(self._queued))
            del self._queued[key]
            self._running.add(key)
            self._start(key)

    def _start(self, key: Path) -> None:
        entered = self._meetings[key].entered
        ranks = range(self._link.size)
        is_over = all(enter.weight is Weight.BRIEF for enter in entered.values())
        start = Start(key, [entered[rank].facts for rank in ranks], is_over)
        for rank in ranks:
            self._link.send(rank, start)
        if is_over:
            del self._meetings[key]

    def _end(self, key: Path, failure: Failure | None) -> None:
        meeting = self._undecided(key)
        if meeting is None:
            return
        for rank in meeting.entered:
            self._link.send(rank, End(key, failure))
        meeting.entered.clear()
        meeting.failure = failure
        meeting.wait.expire = None
        self._forget_if_settled(key, meeting)
        self._queued.pop(key, None)
        self._running.discard(key)
        self._admit()

    def _forget_if_settled(self, key: Path, meeting: _Meeting) -> None:
        if not meeting.wait.missing:
            self._vigil.end(meeting.wait)
            del self._meetings[key]

    def _mismatch(self, key: Path, texts: dict[int, str]) -> None:
        (rank_a, text_a), (rank_b, text_b) = sorted(texts.items())
        message = f"rank {rank_a} and rank {rank_b} differ at {self._link.name}{show(key)}"
        if lines := _first_difference(text_a, text_b):
            message += f":\n  rank {rank_a}: {lines[0]}\n  rank {rank_b}: {lines[1]}"
        else:
            message += f", in a detail that their descriptions do not show:\n{text_a[:2000]}"
        self._end(key, verdict(CollectiveMismatchError, message))


def _first_difference(text_a: str, text_b: str, width: int = 400) -> list[str]:
    for lines in zip_longest(text_a.splitlines(), text_b.splitlines(), fillvalue="(nothing more)"):
        if lines[0] != lines[1]:
            column = next(i for i, (a, b) in enumerate(zip_longest(*lines)) if a != b)
            start = max(0, column - width // 2)
            return [("..." if start else "") + line[start : start + width] for line in lines]
    return []
