"""Finds the functions that draw random numbers."""

from collections.abc import Iterator
from typing import Any

import msgspec

_SEED = msgspec.msgpack.encode("seed")


def is_random(raw: Any) -> bool:
    """Whether a decoded piece of a plan holds a random function that has no seed."""
    return None in seeds(raw)


def seeds(raw: Any) -> Iterator[int | None]:
    """The seed of each random function in a decoded piece of a plan."""
    pending = [raw] if _SEED in msgspec.msgpack.encode(raw) else []
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            if "seed" in item and _draws(item):
                yield item["seed"]
            pending.extend(item.values())
        elif isinstance(item, list):
            pending.extend(item)


def _draws(options: dict[str, Any]) -> bool:
    if not isinstance(options["seed"], int | None):  # The type of a column with that name.
        return False
    # `rank` and `rolling_rank` have a seed whatever their method.
    method = options.get("options", options).get("method")
    return method not in ("Average", "Dense", "Max", "Min", "Ordinal")
