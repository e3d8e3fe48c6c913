"""Everything that depends on Polars' version or on its private names."""

from typing import Any

import polars as pl

# Search for this name to find the workarounds for the faults of Polars 1.
IS_POLARS_1 = pl.__version__.startswith("1.")


def variant(value: Any) -> tuple[str, Any]:
    """The name and contents of a serialised Rust enum."""
    if isinstance(value, str):
        return value, None
    ((name, contents),) = value.items()
    return name, contents
