"""Runs fragments on Polars' GPU engine. The GPU packages are imported only when used."""
