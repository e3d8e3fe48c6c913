"""What is known about a query on one rank: plain values, which may be sent or pickled."""

from typing import Literal, NamedTuple

import msgspec

StepKind = Literal["plan", "start", "survey", "fragment", "exchange", "finish"]
Status = Literal["running", "done", "failed", "cancelled"]
# In place of a rank, for a query that a driver has run by itself.
DRIVER = -1


class StepRecord(msgspec.Struct, array_like=True, gc=False):
    """A row of `engine.profiles()`. docs/guide/performance.md says what the fields mean."""

    kind: StepKind
    description: str
    # Seconds after the query began.
    start: float
    fragment: int | None = None
    exchange: int | None = None
    strategy: tuple[str, ...] = ()
    seconds: float = 0.0
    waiting_seconds: float = 0.0
    rows: int | None = None
    bytes: int | None = None
    sent_rows: int | None = None
    sent_bytes: int | None = None
    spilled_bytes: int = 0

    @property
    def title(self) -> str:
        if self.kind in ("fragment", "exchange"):
            return f"{self.kind} {self.fragment if self.exchange is None else self.exchange}"
        return self.kind

    def count(self, rows: int, size: int) -> None:
        self.rows = (self.rows or 0) + rows
        self.bytes = (self.bytes or 0) + size

    def count_sent(self, rows: int, size: int, copies: int) -> None:
        self.sent_rows = (self.sent_rows or 0) + copies * rows
        self.sent_bytes = (self.sent_bytes or 0) + copies * size

    def count_spill(self, size: int) -> None:
        self.spilled_bytes += size


class Span(NamedTuple):
    """A stretch of time in one step, in seconds after the query began."""

    step: int
    start: float
    end: float
    is_waiting: bool


class Profile(msgspec.Struct, array_like=True):
    """One rank's record of one query."""

    query: str
    call: str
    # The user's file and line.
    location: str
    rank: int
    status: Status
    error: str | None
    # Seconds since 1970.
    began: float
    seconds: float
    # Seconds after it began at which rank 0's word to start arrived.
    admitted: float | None
    steps: list[StepRecord]
    # They follow each other without gaps.
    spans: list[Span]
    fragments_done: int
    fragments: int
    # From `with_options`.
    name: str | None = None
    # Those that this rank has taken from checkpoints.
    reused_rows: int = 0
