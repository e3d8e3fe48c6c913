"""Keeps the profiles of the queries that a driver has run by itself."""

import itertools
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from polars_spmd.engine.host.call_site import place_at, users_frame
from polars_spmd.streaming.runtime.records import DRIVER, Profile, Span, Status, StepRecord

T = TypeVar("T")

_RECENT_QUERIES = 100


def on_the_driver(reason: str) -> str:
    return f"the whole query on the driver: {reason}"


class DriverHistory:
    """It notes little, since most of these queries take under a millisecond."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._recent: deque[tuple[Any, ...]] = deque(maxlen=_RECENT_QUERIES)

    def run(self, query: Callable[[], T], call: str, reason: str, is_fallback: bool = False) -> T:
        frame, began, status = users_frame(), time.time(), "failed"
        place = frame.f_code.co_filename, frame.f_lineno
        try:
            result, status = query(), "done"
        finally:
            times = began, time.time() - began
            self._recent.append(
                (next(self._numbers), call, place, reason, is_fallback, status, *times)
            )
        return result

    def profiles(self) -> list[Profile]:
        return list(itertools.starmap(_profile, self._recent.copy()))


def _profile(
    number: int,
    call: str,
    place: tuple[str, int],
    reason: str,
    is_fallback: bool,
    status: Status,
    began: float,
    seconds: float,
) -> Profile:
    strategy = ("on the driver", *["fallback"] * is_fallback)
    step = StepRecord("fragment", on_the_driver(reason), 0.0, 0, strategy=strategy, seconds=seconds)
    query = f"driver/{number}", call, place_at(*place), DRIVER, status, None
    return Profile(*query, began, seconds, 0.0, [step], [Span(0, 0.0, seconds, False)], 1, 1)
