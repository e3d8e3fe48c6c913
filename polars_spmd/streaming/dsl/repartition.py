"""`repartition`, written into a plan as steps that change nothing in plain Polars.

The keys become columns with a reserved prefix, and are dropped again. `translate` knows that
`drop`. So the plan holds no Python object, and can be compared, sent and serialised like any other.
"""

import functools
from collections.abc import Iterable
from typing import Any, Literal, get_args

import polars as pl

from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.dsl.steps import Step, StepReader

Scheme = Literal["by", "to", "evenly"]
IntoKey = str | pl.Expr

KEY_PREFIX = helper_name("repartition_")


def repartition(
    lf: pl.LazyFrame,
    by: IntoKey | Iterable[IntoKey] | None = None,
    *,
    to: IntoKey | int | None = None,
) -> pl.LazyFrame:
    """The same rows, on other ranks. Plain Polars runs it as no change.

    With neither `by` nor `to`, the order is kept, and the ranks' row counts differ by at most one.
    With either, the order of the whole is unspecified. Rows on one rank keep their relative order,
    and row-wise steps leave them there.

    Args:
        lf: The rows.
        by: Columns or expressions. Rows with equal values are on one rank, and later joins and
            group-bys on these columns move nothing.
        to: An integer column or expression that gives each row's rank. Null, or no such rank, is
            an error.
    """
    if not isinstance(lf, pl.LazyFrame):
        raise TypeError(
            f"repartition takes a LazyFrame, not {type(lf).__name__}; call .lazy() on a DataFrame"
        )
    if by is not None and to is not None:
        raise ValueError("repartition takes `by` or `to`, not both")
    if to is not None:
        is_rank = hasattr(to, "__index__") and not isinstance(to, bool)
        return _marked(lf, "to", [pl.lit(int(to)) if is_rank else _expression(to, "to")])  # type: ignore[arg-type]
    if by is None:
        return _marked(lf, "evenly", [])
    is_one = isinstance(by, str | bytes | pl.Expr | pl.Series) or not isinstance(by, Iterable)
    if isinstance(by, set | frozenset):
        raise TypeError("repartition's `by` cannot be a set, whose order ranks need not share")
    if not (keys := [_expression(each, "by") for each in ([by] if is_one else by)]):  # type: ignore[union-attr]
        raise ValueError("repartition's `by` is empty; leave it out for partitions of equal size")
    return _marked(lf, "by", keys)


def _expression(key: object, argument: str) -> pl.Expr:
    if not isinstance(key, str | pl.Expr):
        raise TypeError(
            f"repartition's `{argument}` takes column names or expressions, "
            f"not {type(key).__name__}"
        )
    if isinstance(key, pl.selectors.Selector):
        return key.as_expr()
    return pl.col(key) if isinstance(key, str) else key


def _marked(lf: pl.LazyFrame, scheme: Scheme, keys: list[pl.Expr]) -> pl.LazyFrame:
    prefix = f"{KEY_PREFIX}{scheme}_"
    if keys:
        lf = lf.with_columns(key.name.prefix(f"{prefix}{at}_") for at, key in enumerate(keys))
    return lf.drop(pl.selectors.starts_with(prefix))


def scheme_of(step: Step) -> Scheme | None:
    """If it is the `drop` with which a `repartition` ends."""
    if step.kind != "Select" or KEY_PREFIX.encode() not in step.encoded_fields:
        return None
    return next((each for each in get_args(Scheme) if step.fields == _fields_of(each)), None)


@functools.cache
def _fields_of(scheme: Scheme) -> dict[str, Any]:
    return StepReader().read(_marked(pl.LazyFrame(), scheme, [])).fields
