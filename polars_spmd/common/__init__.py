"""Errors, logging, types and Polars' private names: what every layer may import."""
