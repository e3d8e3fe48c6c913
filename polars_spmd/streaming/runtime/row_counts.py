"""Counts and positions that do not fit Polars' index type, which by default has 32 bits.

Each rank's partition may fit where the whole table does not, so Polars' own checks do not see them.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl

from polars_spmd.streaming.dsl.helper_columns import PREFIX

LARGEST_INDEX = 2 ** (32 if pl.get_index_type() == pl.UInt32 else 64) - 1

_REMEDY = "needs Polars' 64-bit runtime: install 'polars[rt64]' on all ranks"
# Counts are added up in a wider type, here and inside Polars, and then cast strictly.
_OVERFLOW = re.compile(
    rf"conversion from `u(64|128)` to `u32` failed in column '(_POLARS_TMP|{re.escape(PREFIX)})"
    r"|row index with offset \d+ overflows"
)


def check_count(count: int, what: str) -> None:
    if count > LARGEST_INDEX:
        raise pl.exceptions.ComputeError(f"{what} counts to {count:,}, which {_REMEDY}")


@contextmanager
def naming_the_64_bit_runtime() -> Iterator[None]:
    """Adds the remedy to Polars' errors that may come from a count."""
    try:
        yield
    except (pl.exceptions.InvalidOperationError, pl.exceptions.ComputeError) as error:
        if LARGEST_INDEX < 2**32 and _OVERFLOW.match(text := str(error)) and _REMEDY not in text:
            first, _, rest = text.partition("\n")
            error.args = (f"{first}. A count of that many rows {_REMEDY}\n{rest}".rstrip(),)
        raise
