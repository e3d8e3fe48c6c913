"""The `pl.Engine` that users hand to Polars."""
