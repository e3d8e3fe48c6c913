"""Items for alltoall and scatter that tell their sender and receiver, and the check on them."""

import numpy as np
import polars as pl
from polars.testing import assert_frame_equal

from tests.collectives.frames import every_dtype
from tests.collectives.support import numbers

# Eight-byte rows: more than one piece, and more than a stream sends without credit.
LARGE = 600_000
KINDS = [
    lambda n: numbers(LARGE, n),
    lambda n: np.arange(LARGE) + n,
    lambda n: None,
    lambda n: pl.DataFrame(schema={f"empty {n}": pl.String}),
    lambda n: np.empty((0, n), "float32"),
    lambda n: every_dtype().with_columns(n=n),
    lambda n: {"n": n},
    lambda n: np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3) + n),
    lambda n: numbers(LARGE // 3, n).cast(pl.String),
    lambda n: np.array(n),
    lambda n: pl.DataFrame(height=n),
    lambda n: bytes([n]) * LARGE,
]


def mixed_item(source, target, shift=0):
    return KINDS[(3 * source + target + shift) % len(KINDS)](10 * source + target)


def assert_item(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, pl.DataFrame):
        assert got.shape == expected.shape
        assert_frame_equal(got, expected, check_exact=True)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(got, expected, strict=True)
        assert got.flags.writeable
    else:
        assert got == expected


def assert_items_arrive(comm, item):
    """`item(source, target)` arrives in an alltoall, and in a scatter from each root."""
    mine = [item(comm.rank, target) for target in range(comm.size)]
    expected = [item(source, comm.rank) for source in range(comm.size)]
    scattered = [comm.scatter(mine if r == comm.rank else None, r) for r in range(comm.size)]
    for result in (comm.alltoall(mine), scattered):
        assert type(result) is list
        for got, wanted in zip(result, expected, strict=True):
            assert_item(got, wanted)
