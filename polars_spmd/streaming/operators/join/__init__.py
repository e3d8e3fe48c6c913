"""Joins, their strategies and their runtime filters."""
