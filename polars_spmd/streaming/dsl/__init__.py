"""Polars' serialised plans and expressions as Python values.

This package and `reader` are the only code that knows how Polars spells a plan.
"""
