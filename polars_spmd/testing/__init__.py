"""Test queries on several ranks. The pytest plugin loads itself; see docs/guide/testing.md."""

from polars_spmd.testing.comparison import assert_matches_polars

__all__ = ["assert_matches_polars"]
