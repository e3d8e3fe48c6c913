"""Keeps a rank within `memory_limit`: the budget, spill files, and work in pieces."""
