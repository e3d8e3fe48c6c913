"""Makes Polars 2 translate a query now, where it would keep the text until the plan runs."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from polars_spmd.common import polars_compat

_VIEW = "__spmd_query"


def translate(fields: Mapping[str, Any], frames: Sequence[pl.LazyFrame]) -> pl.LazyFrame:
    """An SQL step without SQL. `frames` are its registered tables, then its catalog tables."""
    query = fields["query"]
    try:
        # Polars never puts off a query of a context that may not read files,
        return _execute(fields, frames, [query], allow_file_reads=False)
    except pl.exceptions.SQLInterfaceError:
        # nor one that reads a view. This way serves `FROM read_parquet(...)`.
        statements = [f"CREATE VIEW {_VIEW} AS {query}", f"SELECT * FROM {_VIEW}"]
        return _execute(fields, frames, statements, allow_file_reads=True)


def _execute(
    fields: Mapping[str, Any],
    frames: Sequence[pl.LazyFrame],
    statements: Sequence[str],
    *,
    allow_file_reads: bool,
) -> pl.LazyFrame:
    remaining = iter(frames)
    tables = {name: next(remaining) for name in fields["tables"]}
    scans = [
        (full_name, polars_compat.unwrap_ldf(next(remaining)))
        for _, full_name in fields["catalog_names"]
    ]
    options: dict[str, Any] = {"allow_file_reads": allow_file_reads}  # Polars 1 lacks it.
    # The public context would ask the catalogs for their tables again, and may get newer ones.
    context = polars_compat.unwrap_sql_context(pl.SQLContext(tables, **options))
    _attach_catalogs(context, fields["catalog_names"])
    results = [context.execute_with_catalog_tables(each, scans) for each in statements]
    return polars_compat.wrap_ldf(results[-1])


def _attach_catalogs(context: Any, names: Sequence[Sequence[list[str]]]) -> None:
    """Attach catalogs under which each name, as the query writes it, has its full name again."""
    namespaces: dict[str, list[str] | None] = {}
    default = None
    for written, (catalog, *identifier) in names:
        if len(written) > 1 and written[0].lower() == catalog.lower():
            written = written[1:]
        else:
            default = catalog
        namespaces[catalog] = identifier[: -len(written)] or namespaces.get(catalog)
    for catalog, namespace in namespaces.items():
        context.register_catalog(catalog, namespace, catalog == default)
