"""Lowers operators to a physical plan, and shows it."""
