"""`rank_local`, which marks a function whose state is meant to differ between ranks."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_MARK = "__polars_spmd_rank_local__"


def rank_local(fn: Callable[P, T]) -> Callable[P, T]:
    """Mark a UDF whose captured state may differ between ranks, and stays there.

    Ranks do not compare it, and each calls its own on its own rows, even if it changes that
    state. Which rank gets a row is not defined, so the result should not depend on the state.
    """
    if not callable(fn):
        raise TypeError(
            f"rank_local takes a function, not {type(fn).__name__}; wrap the function itself, "
            "as in map_elements(rank_local(fn))"
        )

    @functools.wraps(fn, updated=())
    def marked(*args: P.args, **kwargs: P.kwargs) -> T:
        return fn(*args, **kwargs)

    setattr(marked, _MARK, True)
    return marked


def is_rank_local(value: object) -> bool:
    return isinstance(value, FunctionType) and _MARK in vars(value)
