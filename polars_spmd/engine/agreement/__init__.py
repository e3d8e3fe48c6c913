"""Checks that the ranks that meet under one ID run the same query, and tells queries apart."""
