"""Each actor has a copy of a UDF's state."""

import polars as pl
import pytest

import polars_spmd as spmd


def test_a_udf_with_state_runs_on_one_actor_unless_it_is_rank_local(engine, table):
    codes = {}

    def numbered(wrap):
        code = wrap(lambda key: codes.setdefault(key, len(codes)))
        numbers = table.select(pl.col("id").map_elements(code, pl.Int64))
        return numbers.unique().collect(engine=engine).height

    with pytest.warns(spmd.FallbackWarning, match="`codes`"):
        assert numbered(lambda function: function) == 30_000
    assert numbered(spmd.rank_local) < 30_000  # Each actor begins at 0.
