"""Reads and checks the arguments of a test's `spmd` marker."""

import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import pytest

from polars_spmd.engine.spmd.engine import SPMDEngine


class MarkerOptions(NamedTuple):
    """What the marker asks for. `SPMDEngine` checks the values of its own options."""

    ranks: list[int]
    timeout: float | None
    engine: dict[str, Any]


def marker_options(test: pytest.Function) -> MarkerOptions:
    """The defaults if there is no marker. A wrong one fails the test's collection."""
    marker = test.get_closest_marker("spmd")
    args, given = (marker.args, dict(marker.kwargs)) if marker else ((), {})

    def refuse(reason: str) -> NoReturn:
        pytest.fail(f"{test.nodeid}: the spmd marker {reason}", pytrace=False)

    if len(args) + ("ranks" in given) > 1:
        refuse("takes `ranks` once, and all other arguments by name")
    ranks = args[0] if args else given.pop("ranks", (1, 2, 3))
    counts = list(ranks) if isinstance(ranks, Iterable) else [ranks]
    if not counts or any(type(count) is not int or count < 1 for count in counts):
        refuse(f"takes `ranks`, a positive number or a list of them, not {ranks!r}")
    timeout = given.pop("timeout", 60.0)
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        refuse(f"takes `timeout`, a positive number of seconds or None, not {timeout!r}")
    parameters = inspect.signature(SPMDEngine).parameters
    known = [name for name in parameters if name not in ("comm", "timeout")]
    for name in given:
        if name not in known:
            refuse(f"has no option `{name}`; it takes {', '.join(['ranks', 'timeout', *known])}")
        if "spmd_engine" not in inspect.signature(test.function).parameters:
            refuse(f"gives `{name}` to the spmd_engine, which is not an argument of this test")
    return MarkerOptions(counts, timeout, given)
