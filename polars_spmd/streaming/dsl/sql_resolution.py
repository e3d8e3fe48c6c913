"""Replaces an SQL step, which only Polars 2 has, with the steps that it stands for."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import polars as pl

from polars_spmd.common.caching import cached_property
from polars_spmd.common.graph import inputs_first
from polars_spmd.streaming.dsl.references import wrapped
from polars_spmd.streaming.dsl.sql_translation import translate
from polars_spmd.streaming.dsl.unsupported import Unsupported

if TYPE_CHECKING:
    from polars_spmd.streaming.dsl.steps import Step, StepReader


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
        _rehearse(step, [pl.LazyFrame(schema=t.collect_schema()) for t in tables], type(reader)())
        return reader.read(translate(step.fields, tables))
    except Unsupported as reason:
        step.reason = str(reason)
    except pl.exceptions.PolarsError as error:
        # If the query is at fault, checking the step raises what plain Polars raises.
        step.reason = f"Polars did not translate it: {str(error).splitlines()[0]}"
    return step


def _rehearse(step: "Step", empty_tables: Sequence[pl.LazyFrame], reader: "StepReader") -> None:
    """Raise unless every rank, translating for itself, gets the same known steps."""
    frame = translate(step.fields, empty_tables)
    frame.collect_schema()
    result = reader.read(frame)
    for each in inputs_first([result]):
        if each.kind == "Recursive":
            raise Unsupported("it has a recursive CTE")
        if not each.known:
            raise Unsupported(f"it translates to {each.kind}, and {each.reason}")
    # Translating fixes the time and the random seeds. Equal plans are read as one step.
    if reader.read(translate(step.fields, empty_tables)) is not result:
        raise Unsupported("it reads the clock or draws random numbers, which differ between ranks")
