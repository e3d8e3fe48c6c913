"""Picks one seed for Python's `hash` for all ranks started here, since a UDF may call it."""

import os
import secrets
from collections.abc import Mapping

_VARIABLE = "PYTHONHASHSEED"
_DRAWN = str(1 + secrets.randbelow(2**32 - 1))


def shared_hash_seed(*environments: Mapping[str, str]) -> dict[str, str]:
    """The variable for the ranks: the first seed in `environments` or this process's, else new."""
    given = (each.get(_VARIABLE) for each in (*environments, os.environ))
    return {_VARIABLE: next((seed for seed in given if seed and seed != "random"), _DRAWN)}
