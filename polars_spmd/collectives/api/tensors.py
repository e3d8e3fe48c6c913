"""Collectives on NumPy, CuPy and torch arrays. docs/arrays.md explains the algorithms."""

from polars_spmd.collectives.algorithms.torch_backend import use_torch_backend

__all__ = ["use_torch_backend"]
