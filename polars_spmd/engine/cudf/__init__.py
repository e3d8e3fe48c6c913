"""Runs cudf-polars' own streaming engine on our ranks, with our operation IDs."""
