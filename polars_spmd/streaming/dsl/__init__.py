"""Polars' serialised plans and expressions as Python values.

This package and `translate` are the only code that knows how Polars serialises a plan.
"""
