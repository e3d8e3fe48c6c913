"""Runs the queries on each side in turn."""

import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.outcomes import Failure, load_outcomes
from benchmarks.harness.results import Check, Result
from benchmarks.heap import HeapLog
from benchmarks.sides import run_job


@dataclass(frozen=True)
class Contender:
    """A side or a peer. Its command starts a program that calls `serving.serve`."""

    name: str
    description: str
    command: Sequence[str]
    check: Check
    rounds: int
    # How many processes save an outcome.
    ranks: int = 1
    # For the report: how it is treated differently from the others.
    notes: Sequence[str] = ()


def compare(
    queries: Sequence[str], contenders: Sequence[Contender], timeout: float
) -> dict[str, Result]:
    """The first contender gives the answers to match."""
    results = {name: Result() for name in queries}
    for round_number in range(1, max(each.rounds for each in contenders) + 1):
        for contender in contenders:
            if round_number > contender.rounds:
                continue
            print(f"Round {round_number} of {contender.rounds}: {contender.name}", file=sys.stderr)
            pending = [
                name
                for name, result in results.items()
                if result.problems.keys().isdisjoint([contenders[0].name, contender.name])
            ]
            while pending:
                pending = _run_job(contender, pending, timeout, results)
    return results


def _run_job(
    contender: Contender, queries: list[str], timeout: float, results: Mapping[str, Result]
) -> list[str]:
    """Record the outcomes. If one query ends the job, return those after it."""
    heaps = HeapLog()
    with tempfile.TemporaryDirectory() as scratch:
        options = [f"--side={contender.name}", f"--output={scratch}", f"--timeout={timeout}"]
        status = run_job([*contender.command, *options, *queries], heaps)
        # The folder last changed when the last outcome was saved, or else when it was made.
        has_timed_out = time.time() - Path(scratch).stat().st_mtime >= timeout
        for done, name in enumerate(queries, 1):
            outcomes = load_outcomes(Path(scratch), name, contender.ranks)
            # A job that crashes while it closes has no query left to blame but its last.
            if outcomes is None or (status != 0 and done == len(queries)):
                failure = Failure(f"The job ended with status {status}; see above.")
                if has_timed_out:
                    failure = Failure(f"It ran for over {timeout:g} s.", kind="TIMEOUT")
                results[name].record(contender.name, [failure])
                return queries[done:]
            results[name].record(contender.name, outcomes, contender.check, heaps)
    return []
