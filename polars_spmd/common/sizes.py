"""Measures a frame's bytes, and parses and prints sizes such as "4GiB" for people."""

import math
import numbers
import re

import polars as pl

_VIEW_BYTES = 16
_VIEW_TYPES = frozenset({pl.String, pl.Binary})
_PREFIXES = "KMGTP"
_SIZE = re.compile(rf"\s*(\d+\.?\d*|\.\d+)\s*(?:([{_PREFIXES}])(I?))?B?\s*", re.ASCII)


def bytes_of(rows: pl.DataFrame) -> int:
    """`estimated_size` counts the characters of a string, but not the view that points to them."""
    views = sum(type(dtype) in _VIEW_TYPES for dtype in rows.dtypes)
    return int(rows.estimated_size()) + _VIEW_BYTES * views * rows.height


def parse_size(size: object) -> int | None:
    """The bytes in a number or in text such as "4GiB" or "1.5 GB"; `None` if it is neither."""
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.upper())):
        number, prefix, is_binary = match.groups()
        power = _PREFIXES.index(prefix) + 1 if prefix else 0
        size = float(number) * (1024 if is_binary else 1000) ** power
    if isinstance(size, bool) or not isinstance(size, numbers.Real) or not math.isfinite(size):
        return None
    return int(float(size))


def show_size(size: float) -> str:
    power = min(int(math.log2(max(size, 1))) // 10, len(_PREFIXES))
    return f"{size / 1024**power:.1f} {_PREFIXES[power - 1]}iB" if power else f"{size:.0f} bytes"
