import struct

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from polars_spmd.collectives.serialization.partitioning import (
    bucket,
    destination,
    hash_keys,
    split,
)

BUCKETS = 1 << 16
NEGATIVE_NAN = struct.unpack("<d", b"\x01\0\0\0\0\0\xf8\xff")[0]


def hashes_of(frame):
    return frame.select(hash_keys([*map(pl.col, frame.columns)], frame.dtypes)).to_series()


def ranks_of(frame, size):
    keys = [pl.col(name) for name in frame.columns]
    return frame.select(destination(keys, frame.dtypes, size)).to_series()


@pytest.mark.parametrize("dtype", [pl.Float16, pl.Float32, pl.Float64])
@pytest.mark.parametrize("wrap", [pl.col, pl.concat_list, pl.concat_arr, pl.struct])
def test_floats_that_polars_groups_together_go_together(dtype, wrap):
    frame = pl.DataFrame({"x": pl.Series([0.0, -0.0, float("nan"), NEGATIVE_NAN]).cast(dtype)})
    zero, negative_zero, nan, negative_nan = hashes_of(frame.select(wrap("x")))
    assert zero == negative_zero != nan == negative_nan


@pytest.mark.parametrize("wrap", [pl.col, pl.concat_list, pl.concat_arr, pl.struct])
@pytest.mark.parametrize("dtype", [pl.Int64, pl.Float64, pl.String, pl.Categorical])
def test_nulls_go_together_whatever_value_they_hide(wrap, dtype):
    values = pl.int_range(8, eager=True).cast(pl.String).cast(dtype).alias("x").to_frame()
    masked = values.select(pl.when(pl.int_range(8) == 0).then(wrap("x")))
    ranks = hashes_of(masked)
    assert ranks.null_count() == 0
    assert ranks[1:].n_unique() == 1
    # Without any other row, and without a null, Polars takes other paths.
    assert hashes_of(masked.clear(1))[0] == ranks[1]
    assert hashes_of(values.select(wrap("x")))[0] == ranks[0]


@pytest.mark.parametrize("size", [2, 3, 16])
@pytest.mark.parametrize(
    "keys",
    [
        {"a": pl.col("n")},
        {"a": pl.col("n") * 4096},
        {"a": pl.col("n").cast(pl.Int32) * 6},
        {"a": pl.col("n").cast(pl.String)},
        {"a": pl.col("n"), "b": pl.col("n")},
        {"a": pl.col("n") % 200, "b": pl.col("n") // 200},
    ],
)
def test_regular_keys_are_spread_evenly(keys, size):
    frame = pl.select(n=pl.int_range(48_000)).select(**keys)
    counts = ranks_of(frame, size).value_counts()["count"]
    assert len(counts) == size
    assert counts.max() < 1.1 * frame.height / size


@given(st.sampled_from([1, 3, 40]), st.lists(st.integers(0, 1000), max_size=50), st.booleans())
def test_split_keeps_every_row_in_order(size, picks, has_columns):
    ranks = pl.Series([pick % size for pick in picks], dtype=pl.UInt32)
    frame = pl.DataFrame({"rank": range(len(picks))} if has_columns else None, height=len(picks))
    parts = dict(split(frame, ranks, size))
    assert set(parts) == set(ranks)
    for rank, part in parts.items():
        rows = (ranks == rank).arg_true().to_list()
        assert part.shape == (len(rows), frame.width)
        assert not has_columns or part["rank"].to_list() == rows


@pytest.mark.parametrize("size", [1, 2, 3, 7, 1000, BUCKETS - 1])
def test_ranks_own_the_same_buckets_in_turn_whatever_their_number(size):
    frame = pl.select(a=pl.int_range(20 * BUCKETS))
    rows = frame.select(bucket=bucket([pl.col("a")], frame.dtypes), rank=ranks_of(frame, size))
    owners = rows.unique().sort("bucket")
    assert owners["bucket"].to_list() == list(range(BUCKETS))
    assert owners["rank"].to_list() == [each % size for each in range(BUCKETS)]
