"""Which Polars is installed. Search for this name to find the workarounds for its faults."""

import polars as pl

IS_POLARS_1 = pl.__version__.startswith("1.")
