"""Benchmarks of Delta and Iceberg tables."""
