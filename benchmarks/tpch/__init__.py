"""The TPC-H queries as ordinary Polars code, their data, and the benchmark that times them."""
