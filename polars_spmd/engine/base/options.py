"""Checks of an engine's options and arguments, made so that all ranks raise the same error."""

from collections.abc import Mapping, Sequence

import polars as pl

from polars_spmd.collectives.bootstrap.launch import valid_timeout
from polars_spmd.common.errors import CollectiveMismatchError

DEFAULT_TIMEOUT = 1800.0
CLOSED = "this engine is closed; run queries inside its `with` block"


def timeout_for_joining(timeout: float | None) -> float | None:
    """Even with a wrong timeout a rank joins, so that the others hear of the mistake."""
    try:
        return valid_timeout(timeout)
    except ValueError:
        return DEFAULT_TIMEOUT


def require_equal(
    by_rank: Sequence[Mapping[str, object]],
    remedy: str = "create the engine with the same options on all ranks",
) -> None:
    for rank, theirs in enumerate(by_rank):
        for name, value in theirs.items():
            if value != by_rank[0][name]:
                raise CollectiveMismatchError(
                    f"{name} is {by_rank[0][name]} on rank 0 but {value} on rank {rank}; {remedy}"
                )


def require_lazy(query: object) -> pl.LazyFrame:
    if not isinstance(query, pl.LazyFrame):
        raise TypeError(
            f"expected a LazyFrame, not {type(query).__name__}; call .lazy() on a DataFrame"
        )
    return query
