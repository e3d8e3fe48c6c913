"""Writes profiles as a timeline, in the Trace Event Format that Perfetto and Chrome read."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec

from polars_spmd.streaming.runtime.records import DRIVER, Profile, StepRecord

_TraceEvent = dict[str, Any]


def write_trace(profiles: Sequence[Profile], path: str | os.PathLike[str]) -> None:
    """A process for each rank, with as many tracks as it had queries at once."""
    origin = min((each.began for each in profiles), default=0.0)
    ordered = sorted(profiles, key=attrgetter("rank", "began"))
    events: list[_TraceEvent] = []
    for rank, own in groupby(ordered, attrgetter("rank")):
        events += _rank_events(rank, list(own), origin, first_id=len(events) + 1)
    # Plans and errors can quote values, so a new file is its owner's alone.
    with open(Path(path).expanduser(), "w", opener=partial(os.open, mode=0o600)) as file:
        file.write(json.dumps({"traceEvents": events}))


def _rank_events(
    rank: int, profiles: Sequence[Profile], origin: float, first_id: int
) -> Iterator[_TraceEvent]:
    """Viewers take 0 for the idle process, and expect no two threads to share a number."""

    def label(kind: str, track: int, **args: object) -> _TraceEvent:
        return {"ph": "M", "name": kind, "pid": first_id, "tid": first_id + track, "args": args}

    yield label("process_name", 0, name="driver" if rank == DRIVER else f"rank {rank}")
    yield label("process_sort_index", 0, sort_index=rank)
    busy_until: list[float] = []
    for profile in profiles:
        free = (at for at, until in enumerate(busy_until) if until <= profile.began)
        track = next(free, len(busy_until))
        if track == len(busy_until):
            busy_until.append(-math.inf)
            yield label("thread_name", track, name="queries")
        busy_until[track] = profile.began + profile.seconds
        for event in _query_events(profile, profile.began - origin):
            yield event | {"pid": first_id, "tid": first_id + track}


def _query_events(profile: Profile, offset: float) -> Iterator[_TraceEvent]:
    def event(name: str, category: str, start: float, end: float, args: _TraceEvent) -> _TraceEvent:
        # Whole microseconds, so that rounding cannot make neighbours overlap.
        first, last = (round((offset + each) * 1e6) for each in (start, end))
        known = {key: value for key, value in args.items() if value not in (None, "")}
        return {
            "ph": "X",
            "name": name,
            "cat": category,
            "ts": first,
            "dur": last - first,
            "args": known,
        }

    outcome = {"query": profile.query, "status": profile.status, "error": profile.error}
    if profile.name is not None:
        outcome["name"] = profile.name
    yield event(f"{profile.call} at {profile.location}", "query", 0, profile.seconds, outcome)
    for span in profile.spans:
        step = profile.steps[span.step]
        name = f"{step.title}: {step.description}"
        category = "waiting" if span.is_waiting else "working"
        if (each := event(name, category, span.start, span.end, _totals(step)))["dur"]:
            yield each


def _totals(step: StepRecord) -> _TraceEvent:
    totals = msgspec.structs.asdict(step) | {"strategy": "; ".join(step.strategy)}
    return {
        key: each for key, each in totals.items() if key not in ("kind", "description", "start")
    }
