"""The keys of a window, and the window whose groups follow each other in its result."""

from typing import TYPE_CHECKING

import polars as pl

from polars_spmd.common.schemas import schema_of
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.operators.aggregate import Aggregate
from polars_spmd.streaming.operators.aggregations import Aggregation
from polars_spmd.streaming.operators.base import Operator, named
from polars_spmd.streaming.operators.positional import RowIndex
from polars_spmd.streaming.operators.rowwise import EachRow, Project
from polars_spmd.streaming.operators.sort import Sort
from polars_spmd.streaming.out_of_core.key_ranges import SortKey
from polars_spmd.streaming.translate import probes, shapes
from polars_spmd.streaming.translate.operands import sorted_by

if TYPE_CHECKING:
    from polars_spmd.streaming.translate.evaluator import Evaluator


def partition_keys(over: Expression) -> tuple[Expression, ...]:
    return over.children[1 : 1 + len(over.fields["partition_by"])]


def order_key(over: Expression) -> Expression:
    """Polars packs several keys into one, of a type that a Python schema cannot hold."""
    key = over.children[-1]
    return key.cast(pl.Binary()) if key.operation.startswith("RowEncode") else key


def exploded(evaluator: "Evaluator", source: Operator, name: str, part: Expression) -> Operator:
    """`over(mapping_strategy="explode")`: each group's values, in the order of their first rows."""
    if all(shapes.is_single_constant(source, key) for key in partition_keys(part)):
        raise Unsupported(f"{shapes.function_name(part)} has no keys to spread the rows by")
    if not part.children[0].reads_rows:  # Polars may drop the window around it.
        raise Unsupported(f"{shapes.function_name(part)} is a window of a constant")
    table, keys = evaluator.columns(source, partition_keys(part))
    keys, first = list(dict.fromkeys(keys)), evaluator.new_name()
    table = RowIndex(table, index := evaluator.new_name())
    if part.fields["order_by"] is not None:
        table, (order,) = evaluator.columns(table, [order_key(part)])
        table = sorted_by(table, order, part.fields["order_by"][1])
    outputs = {name: part.children[0], first: Expression.of(pl.col(index).first())}
    schema = schema_of(table.empty.group_by(map(column, keys)).agg(named(outputs)))
    aggregations = {new: Aggregation(each, observes_order=True) for new, each in outputs.items()}
    groups = Sort(Aggregate(table, keys, aggregations, schema), [SortKey(first)], stable=False)
    values, result = Project.keeping(groups, [name]), probes.schema(source, {name: part})
    if values.schema == result:
        return values
    return EachRow(values, result, "explode", lambda rows: rows.explode(name, empty_as_null=True))
