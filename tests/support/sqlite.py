"""SQLite databases for `pl.scan_database`."""

import sqlite3
from contextlib import closing

import polars as pl
import pytest

needs_scan_database = pytest.mark.skipif(
    not hasattr(pl, "scan_database"), reason="Polars 1 has no scan_database"
)


def write_table(path, rows):
    """Makes the table `t` of numbers and text, and gives the database's URI."""
    types = {pl.Int64: "INTEGER", pl.Float64: "REAL", pl.String: "TEXT"}
    columns = ", ".join(f'"{name}" {types[type(dtype)]}' for name, dtype in rows.schema.items())
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(f"CREATE TABLE t ({columns})")
        connection.executemany(f"INSERT INTO t VALUES ({', '.join('?' * rows.width)})", rows.rows())
    return f"sqlite:///{path}"
