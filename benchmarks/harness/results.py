"""What is known about one query. A side with a wrong answer has no measurements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchmarks.digests import Digest, assert_same_digest, joined
from benchmarks.harness.outcomes import Answer, Failure, Outcome
from benchmarks.heap import HeapLog
from benchmarks.sides import SIDES
from benchmarks.tpch.answers import assert_same_answer

# Takes each process's answer and the expected one, and raises AssertionError.
Check = Callable[[Sequence[Any], Any], None]


def check_copies(copies: Sequence[Any], expected: Any) -> None:
    """Each rank has the whole result."""
    for rank, copy in enumerate(copies):
        try:
            assert_same_answer(copy, expected)
        except AssertionError as difference:
            raise AssertionError(f"On rank {rank}: {difference}") from None


def check_shares(shares: Sequence[Digest], expected: Digest) -> None:
    """The ranks' shares make up the result."""
    assert_same_digest(joined(shares), expected)


@dataclass(frozen=True)
class Measurement:
    seconds: float
    threads: int
    bytes_sent: int
    heap: int
    largest_heap: int

    @classmethod
    def of(cls, answers: Sequence[Answer], heaps: HeapLog) -> "Measurement":
        costs = [answer.cost for answer in answers]
        peak = heaps.peak(min(cost.start for cost in costs), max(cost.end for cost in costs))
        seconds, sent = max(cost.seconds for cost in costs), sum(cost.bytes_sent for cost in costs)
        return cls(seconds, costs[0].threads, sent, peak.total, peak.largest)

    def and_then(self, later: "Measurement") -> "Measurement":
        """The best time of the two, and the most of everything else."""
        return Measurement(
            min(self.seconds, later.seconds),
            self.threads,
            max(self.bytes_sent, later.bytes_sent),
            max(self.heap, later.heap),
            max(self.largest_heap, later.largest_heap),
        )


@dataclass(frozen=True)
class Problem:
    kind: str
    detail: str


@dataclass
class Result:
    """The first answer of plain Polars is the one to match."""

    expected: Any = None
    measured: dict[str, Measurement] = field(default_factory=dict)
    problems: dict[str, Problem] = field(default_factory=dict)

    @property
    def is_sound(self) -> bool:
        """Whatever became of the peers."""
        return self.problems.keys().isdisjoint([*SIDES, "ray"])

    def record(
        self,
        side: str,
        outcomes: Sequence[Outcome],
        check: Check = check_copies,
        heaps: HeapLog | None = None,
    ) -> None:
        """Take in one run, given as the outcome of each rank."""
        answers = []
        for outcome in outcomes:
            if isinstance(outcome, Failure):
                self._reject(side, Problem(outcome.kind, outcome.reason))
                return
            answers.append(outcome)
        if self.expected is None:
            self.expected = answers[0].value
        try:
            check([answer.value for answer in answers], self.expected)
        except AssertionError as difference:
            self._reject(side, Problem("WRONG", str(difference)))
            return
        latest = Measurement.of(answers, heaps or HeapLog())
        self.measured[side] = self.measured.get(side, latest).and_then(latest)

    def _reject(self, side: str, problem: Problem) -> None:
        self.problems[side] = problem
        self.measured.pop(side, None)
