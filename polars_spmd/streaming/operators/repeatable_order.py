"""Gives a table an order that is the same in every run, which a seeded shuffle starts from."""

from collections.abc import Sequence

import polars as pl

from polars_spmd.collectives.serialization.partitioning import hash_keys
from polars_spmd.common.dtypes import holds
from polars_spmd.common.schemas import Schema
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.operators.base import AddsColumns, Operator
from polars_spmd.streaming.operators.cached import ExecutedScan
from polars_spmd.streaming.operators.concat import Union
from polars_spmd.streaming.operators.positional import Reverse, RowIndex, Slice
from polars_spmd.streaming.operators.repartition import EvenRepartition
from polars_spmd.streaming.operators.rowwise import Project, RowWise
from polars_spmd.streaming.operators.sort import Sort
from polars_spmd.streaming.operators.sources import Source
from polars_spmd.streaming.out_of_core.key_ranges import SortKey

_EXACT, _REST = helper_name("exact_hash"), helper_name("rest_hash")
_MOST_FLOAT_KEYS = 8
# Their rows are in an order that follows from that of their first input.
_FOLLOWING = RowWise | AddsColumns | RowIndex | Slice | Reverse | EvenRepartition


def in_repeatable_order(table: Operator) -> Operator:
    """The table itself if its order is known to repeat, and else its rows sorted by their values.

    From run to run, a sum of floats can differ in its last digits and a list in its order. Either
    would change a hash, so such columns only break ties, and floats do so by their size.
    """
    schema = table.schema
    names = [name for name, dtype in schema.items() if not holds(dtype, pl.Object)]
    if not names or _repeats_its_order(table):
        return table
    floats = [name for name in names if schema[name].is_float()]
    nested = [name for name in names if schema[name].is_nested()]
    inexact = {*floats, *nested}
    hashed = {
        _EXACT: [name for name in names if name not in inexact],
        _REST: floats[_MOST_FLOAT_KEYS:] + nested,
    }
    hashes = {key: _hash(each, schema) for key, each in hashed.items() if each}
    keyed = Project(table, schema | dict.fromkeys(hashes, pl.UInt64()), hashes)
    keys = [each for each in (_EXACT, *floats[:_MOST_FLOAT_KEYS], _REST) if each in keyed.schema]
    return Project.keeping(Sort(keyed, [*map(SortKey, keys)], stable=False), schema)


def _repeats_its_order(table: Operator) -> bool:
    pending, seen = [table], set[Operator]()
    while pending:
        if (each := pending.pop()) in seen:
            continue
        seen.add(each)
        if isinstance(each, _FOLLOWING):
            pending.append(each.inputs[0])
        elif isinstance(each, Union) and each.defines_order([True] * len(each.inputs)):
            pending += each.inputs
        # A result of `execute` keeps its order, but the next job may give it another.
        elif not isinstance(each, Source) or not each.repeatable or isinstance(each, ExecutedScan):
            return False
    return True


def _hash(names: Sequence[str], schema: Schema) -> Expression:
    """Of 64 bits, since a large table has different rows that agree in 32."""
    keys = [*map(column, names)], [schema[name] for name in names]
    high, low = (hash_keys(*keys, salt=salt).cast(pl.UInt64) for salt in (1, 2))
    return Expression.of(high * pl.lit(1 << 32, pl.UInt64) + low)
