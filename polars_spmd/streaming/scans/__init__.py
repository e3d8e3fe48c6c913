"""Scans of files, of which each rank reads a contiguous share. Polars does all the parsing."""
