"""File scans, of which each rank reads a contiguous partition. Polars does all the parsing."""
