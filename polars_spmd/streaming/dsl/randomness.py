"""Finds the functions that draw random numbers."""

from collections.abc import Iterator
from typing import Any

import msgspec

from polars_spmd.common.graph import dicts_in

_SEED = msgspec.msgpack.encode("seed")


def is_random(raw: Any) -> bool:
    """Whether a decoded piece of a plan holds a random function that has no seed."""
    return None in seeds(raw)


def seeds(raw: Any) -> Iterator[int | None]:
    """The seed of each random function in a decoded piece of a plan."""
    found = dicts_in(raw) if _SEED in msgspec.msgpack.encode(raw) else ()
    return (each["seed"] for each in found if "seed" in each and _draws(each))


def numbered(raw: Any, numbers: Iterator[int]) -> Any:
    """`raw` with a field that Polars ignores in each unseeded function, so no two are equal."""
    if isinstance(raw, list):
        return [numbered(each, numbers) for each in raw]
    if not isinstance(raw, dict):
        return raw
    if raw.get("seed", 0) is None and _draws(raw):
        return {**raw, "draw": next(numbers)}
    return {name: numbered(value, numbers) for name, value in raw.items()}


def _draws(options: dict[str, Any]) -> bool:
    if not isinstance(options["seed"], int | None):  # The type of a column with that name.
        return False
    # `rank` and `rolling_rank` have a seed whatever their method.
    method = options.get("options", options).get("method")
    return method not in ("Average", "Dense", "Max", "Min", "Ordinal")
