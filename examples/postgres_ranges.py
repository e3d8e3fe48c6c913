"""Copies a PostgreSQL table to Parquet. Every rank reads ranges of a column, from one snapshot.

polars-spmd run -n 4 examples/postgres_ranges.py "host=db dbname=shop" public.orders id out.parquet

It needs psycopg 3. Give the password in ~/.pgpass or PGPASSWORD, which process lists do not show.
"""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise

import polars as pl
import psycopg
from psycopg import sql

import polars_spmd as spmd

BATCH_ROWS = 50_000
SAMPLE_ROWS = 100_000
# Columns of any other type are read as text.
DTYPES = {
    "bool": pl.Boolean,
    "bytea": pl.Binary,
    "date": pl.Date,
    "float4": pl.Float32,
    "float8": pl.Float64,
    "int2": pl.Int16,
    "int4": pl.Int32,
    "int8": pl.Int64,
    "timestamp": pl.Datetime("us"),
    "timestamptz": pl.Datetime("us", "UTC"),
}


def connect(conninfo: str) -> psycopg.Connection:
    """Each of its transactions sees one state of the database."""
    connection = psycopg.connect(conninfo)
    connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    connection.read_only = True
    return connection


def schema_of(connection: psycopg.Connection, table: sql.Identifier) -> pl.Schema:
    columns = connection.execute(sql.SQL("SELECT * FROM {} LIMIT 0").format(table)).description
    by_oid = {psycopg.postgres.types[name].oid: dtype for name, dtype in DTYPES.items()}
    return pl.Schema({each.name: by_oid.get(each.type_code, pl.String) for each in columns})


def ranges_of(
    connection: psycopg.Connection, table: sql.Identifier, key: sql.Identifier, count: int
) -> list[str]:
    """Conditions that each row meets exactly one of. A poor sample only makes them uneven."""
    (rows,) = connection.execute(
        "SELECT reltuples FROM pg_class WHERE oid = %s::regclass", [table.as_string(connection)]
    ).fetchone()
    fractions = [number / count for number in range(1, count)]
    percent = 100 * SAMPLE_ROWS / max(rows, SAMPLE_ROWS)
    # As text, so that a cut of any type goes back to the server unchanged.
    query = sql.SQL(
        "SELECT (percentile_disc({}::float8[]) WITHIN GROUP (ORDER BY {}))::text[] "
        "FROM {} TABLESAMPLE SYSTEM ({})"
    )
    (cuts,) = connection.execute(query.format(fractions, key, table, percent)).fetchone()

    # The first and the last range are open. No comparison is true of null, so nulls come apart.
    conditions = []
    for low, high in pairwise([None, *dict.fromkeys(cuts or ()), None]):
        terms = [sql.SQL("{} IS NOT NULL").format(key)]
        if low is not None:
            terms.append(sql.SQL("{} >= {}").format(key, low))
        if high is not None:
            terms.append(sql.SQL("{} < {}").format(key, high))
        conditions.append(sql.SQL(" AND ").join(terms))
    conditions.append(sql.SQL("{} IS NULL").format(key))
    return [each.as_string(connection) for each in conditions]


@contextmanager
def scan_ranges(
    comm: spmd.Communicator, conninfo: str, table: str, key: str
) -> Iterator[pl.LazyFrame]:
    """Collective: the table as it is now, for queries inside the block. `table` may be `a.b`."""
    name = sql.Identifier(*table.split("."))
    with ExitStack() as stack:
        plan = None
        if comm.rank == 0:
            # A snapshot can be imported for as long as the transaction that exported it is open.
            first = stack.enter_context(connect(conninfo))
            # Without the lock, TRUNCATE would empty the table under the snapshot too.
            first.execute(sql.SQL("LOCK {} IN ACCESS SHARE MODE").format(name))
            (snapshot,) = first.execute("SELECT pg_export_snapshot()").fetchone()
            ranges = ranges_of(first, name, sql.Identifier(key), 4 * comm.size)
            plan = snapshot, schema_of(first, name), ranges
        snapshot, schema, ranges = comm.broadcast(plan)

        def load(condition: str) -> Iterator[pl.DataFrame]:
            columns = sql.SQL(", ").join(
                sql.SQL("{}::text" if dtype == pl.String else "{}").format(sql.Identifier(column))
                for column, dtype in schema.items()
            )
            query = sql.SQL("SELECT {} FROM {} WHERE {}").format(columns, name, sql.SQL(condition))
            with connect(conninfo) as connection:
                connection.execute(sql.SQL("SET TRANSACTION SNAPSHOT {}").format(snapshot))
                # Behind an ALTER TABLE that waits for rank 0's lock, this would wait for ever.
                connection.execute(sql.SQL("LOCK {} IN ACCESS SHARE MODE NOWAIT").format(name))
                # A named cursor leaves the rows on the server until they are fetched.
                with connection.cursor("range") as cursor:
                    cursor.execute(query)
                    while rows := cursor.fetchmany(BATCH_ROWS):
                        yield pl.DataFrame(rows, schema=schema, orient="row")

        yield spmd.from_map(load, ranges, schema=schema)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for argument in ("conninfo", "table", "key", "output"):
        parser.add_argument(argument)
    given = parser.parse_args()
    with (
        spmd.SPMDEngine(fallback="raise") as engine,
        scan_ranges(engine.comm, given.conninfo, given.table, given.key) as rows,
    ):
        rows.sink_parquet(given.output, engine=engine)
