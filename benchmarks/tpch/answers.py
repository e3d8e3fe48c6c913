"""Decides whether two answers are the same."""

import polars as pl
from polars.testing import assert_frame_equal


def assert_same_answer(actual: pl.DataFrame, expected: pl.DataFrame) -> None:
    """Compare columns, dtypes, rows and their order. Only floats may differ, by rounding.

    Order always counts, as each query either returns one row or sorts without leaving ties.
    """
    assert_frame_equal(actual, expected, rel_tol=1e-9, abs_tol=0)
    exact = ~pl.selectors.float()
    assert_frame_equal(actual.select(exact), expected.select(exact), check_exact=True)
