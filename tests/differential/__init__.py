"""Generated queries, run on thread ranks and compared with plain Polars.

`python -m tests.differential --help` runs any number of them.
"""
