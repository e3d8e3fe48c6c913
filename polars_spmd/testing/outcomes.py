"""Combines how a test ended on each rank into the one result that pytest gets."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import pytest

from polars_spmd.collectives.protocol.failure import Failure, capture, origin_of, rebuild


@dataclass(frozen=True)
class RankOutcome:
    """How a test ended on one rank. It is sent, so it holds a record of any exception."""

    kind: Literal["passed", "failed", "skipped", "xfailed", "hung"] = "passed"
    # The reason for a skip, the first line of an error, or the report on a rank that hangs.
    text: str = ""
    failure: Failure | None = None
    # False for an error that the protocol brought here, which other ranks then have too.
    is_own: bool = True
    time: float = 0.0


def outcome_of(error: BaseException, rank: int) -> RankOutcome:
    if isinstance(error, pytest.skip.Exception):
        return RankOutcome("skipped", str(error), time=time.time())
    if isinstance(error, pytest.xfail.Exception):
        return RankOutcome("xfailed", str(error), time=time.time())
    headline = f"{type(error).__name__}: {error}".partition("\n")[0]
    return RankOutcome(
        "failed", headline, capture(error, rank), origin_of(error) is None, time.time()
    )


def raise_verdict(outcomes: Sequence[RankOutcome], errors: Mapping[int, BaseException]) -> None:
    """Raise unless all ranks passed. `errors` has the exceptions of the ranks in this process."""
    __tracebackhide__ = True
    cause = _first_cause(outcomes)
    hangs = _hang_report(outcomes)
    if cause is None or (hangs and outcomes[cause].failure is None):
        if hangs:
            pytest.fail(hangs, pytrace=False)
        return
    outcome = outcomes[cause]
    if outcome.failure is None:
        if cause in errors:
            raise errors[cause]
        (pytest.skip if outcome.kind == "skipped" else pytest.xfail)(outcome.text)
    assert outcome.failure is not None
    error = errors.get(cause) or rebuild(outcome.failure)
    if origin_of(error) is None:
        error.add_note(f"Raised on rank {cause} of {len(outcomes)}.")
    for rank, other in enumerate(outcomes):
        if rank != cause and other.kind == "failed" and other.is_own:
            error.add_note(f"Rank {rank} failed too: {other.text}")
    if hangs:
        error.add_note(hangs)
    raise error


def _first_cause(outcomes: Sequence[RankOutcome]) -> int | None:
    """The rank that stopped first, since one that stops makes the others fail."""
    stopped = [rank for rank, each in enumerate(outcomes) if each.kind not in ("passed", "hung")]
    stopped.sort(key=lambda rank: outcomes[rank].time)
    own = [rank for rank in stopped if outcomes[rank].is_own]
    # A skip on one rank must not hide a failure on another.
    own_failures = [rank for rank in own if outcomes[rank].kind == "failed"]
    if stopped and outcomes[stopped[0]].kind == "failed" and len(own) == len(own_failures):
        return stopped[0]
    return next(iter(own_failures or own), None)


def _hang_report(outcomes: Sequence[RankOutcome]) -> str:
    if all(each.kind != "hung" for each in outcomes):
        return ""
    sections = (
        f"rank {rank} {each.text if each.kind == 'hung' else f'has {each.kind}'}"
        for rank, each in enumerate(outcomes)
    )
    return "\n\n".join(["The test hangs.", *sections])
