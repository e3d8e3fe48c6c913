"""Replaces an SQL step, which only Polars 2 has, with the steps that it stands for.

Polars translates the SQL itself, so no SQL is parsed here.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.common.caching import cached_property
from polars_spmd.common.graph import inputs_first
from polars_spmd.streaming.dsl.references import wrapped
from polars_spmd.streaming.dsl.unsupported import Unsupported

if TYPE_CHECKING:
    from polars_spmd.streaming.dsl.steps import Step, StepReader

_VIEW = "__spmd_query"


class _SqlTable:
    """Stands for an input in the translated plan, so that it is not serialised and read again."""

    def __init__(self, step: "Step") -> None:
        self.step = step

    @cached_property
    def _frame(self) -> pl.LazyFrame:
        if self.step.kind == "DataFrameScan" and self.step.frame is not None:
            return self.step.frame.lazy()
        return self.step.subplan()

    def __call__(self, *_: object) -> pl.LazyFrame:
        return self._frame


def table_behind(callback: Any) -> "Step | None":
    """The input of an SQL step that this callback of `pipe_with_schema` stands for."""
    return next((each.step for each in wrapped(callback) if isinstance(each, _SqlTable)), None)


def resolve_sql(step: "Step", reader: "StepReader") -> "Step":
    """The ordinary steps; or `step` itself, with the reason why it must run on one rank."""
    tables = [pl.LazyFrame().pipe_with_schema(_SqlTable(each)) for each in step.inputs]
    try:
        _dry_run(step, [pl.LazyFrame(schema=t.collect_schema()) for t in tables], type(reader)())
        return reader.read(_translate(step.fields, tables))
    except Unsupported as reason:
        step.reason = str(reason)
    except pl.exceptions.PolarsError as error:
        # If the query is at fault, checking the step raises what plain Polars raises.
        step.reason = f"Polars did not translate it: {str(error).splitlines()[0]}"
    return step


def _dry_run(step: "Step", empty_tables: Sequence[pl.LazyFrame], reader: "StepReader") -> None:
    """Raise unless every rank, translating for itself, gets the same known steps."""
    frame = _translate(step.fields, empty_tables)
    frame.collect_schema()
    result = reader.read(frame)
    for each in inputs_first([result]):
        if each.kind == "Recursive":
            raise Unsupported("it has a recursive CTE")
        if not each.known:
            raise Unsupported(f"it translates to {each.kind}, and {each.reason}")
    # Translating fixes the time and the random seeds. Equal plans are read as one step.
    if reader.read(_translate(step.fields, empty_tables)) is not result:
        raise Unsupported("it reads the clock or draws random numbers, which differ between ranks")


def _translate(fields: Mapping[str, Any], frames: Sequence[pl.LazyFrame]) -> pl.LazyFrame:
    """Make Polars 2 translate the query now, where it would keep the text until the plan runs.

    `frames` are the step's registered tables, then its catalog tables.
    """
    query, remaining = fields["query"], iter(frames)
    tables = {name: next(remaining) for name in fields["tables"]}
    full_names = [full_name for _, full_name in fields["catalog_names"]]
    scans = list(zip(full_names, map(polars_compat.unwrap_ldf, remaining), strict=True))

    def execute(*statements: str, **options: Any) -> pl.LazyFrame:
        # The public context would ask the catalogs for their tables again, and may get newer ones.
        context = polars_compat.unwrap_sql_context(pl.SQLContext(tables, **options))
        _attach_catalogs(context, fields["catalog_names"])
        results = [context.execute_with_catalog_tables(each, scans) for each in statements]
        return polars_compat.wrap_ldf(results[-1])

    try:
        # Polars never puts off a query of a context that may not read files,
        return execute(query, allow_file_reads=False)
    except pl.exceptions.SQLInterfaceError:
        # nor one that reads a view. This way serves `FROM read_parquet(...)`.
        create = f"CREATE VIEW {_VIEW} AS {query}"
        return execute(create, f"SELECT * FROM {_VIEW}", allow_file_reads=True)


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
