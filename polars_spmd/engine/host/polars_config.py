"""Lists the settings of Polars that belong to a process and can change a query's result."""

import os

import polars as pl

# Polars prints values with these where it turns a struct into text, or a number into a label.
FORMATTING = (
    "set_decimal_separator",
    "set_float_precision",
    "set_fmt_float",
    "set_thousands_separator",
    "POLARS_FMT_TABLE_CELL_LIST_LEN",
    "POLARS_FMT_TABLE_FORMATTING",
)
_ENVIRONMENT = (
    "POLARS_AUTO_STRUCTIFY",
    "POLARS_GEOPARQUET_READ",
    "POLARS_GEOPARQUET_WRITE",
    "POLARS_IGNORE_TIMEZONE_PARSE_ERROR",
    "POLARS_IMPORT_INTERVAL_AS_STRUCT",
    "POLARS_UNKNOWN_EXTENSION_TYPE_BEHAVIOR",
)


def result_settings() -> dict[str, object]:
    """By the name of their `pl.Config` method, or of their environment variable."""
    state = pl.Config.state()
    settings: dict[str, object] = {
        name: state[name] for name in (*FORMATTING, "set_trim_decimal_zeros")
    }
    return settings | {name: os.environ.get(name) for name in _ENVIRONMENT}
