"""Starts an MPI launcher and supervises its ranks."""
