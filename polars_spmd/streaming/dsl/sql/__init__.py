"""SQL queries as ordinary steps.

Polars translates the SQL itself, so no SQL is parsed here and no function is re-implemented.
"""
