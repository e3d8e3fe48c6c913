"""Runs a set of queries on several sides in turn, checks their answers and reports on them."""
