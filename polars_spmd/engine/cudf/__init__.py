"""cudf-polars' own streaming engine, on our ranks and with our operation IDs."""
