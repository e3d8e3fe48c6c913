"""Queries with large results on keys in random order, which TPC-H lacks, and their benchmark."""
