"""Generated queries, run on thread ranks and compared with plain Polars.

`python -m tests.integration.differential --help` runs any number of them.
"""
