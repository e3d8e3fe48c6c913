"""Keeps a rank within `memory_limit`: the memory pool, spill files and materialised tables."""
