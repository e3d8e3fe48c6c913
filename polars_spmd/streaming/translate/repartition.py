"""Translates `repartition`."""

import polars as pl

from polars_spmd.common.text import listed
from polars_spmd.streaming.dsl.repartition import KEY_PREFIX, Scheme
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.repartition import (
    EvenRepartition,
    HashRepartition,
    RankRepartition,
)
from polars_spmd.streaming.operators.rowwise import Project
from polars_spmd.streaming.translate.context import StepContext


def translate_repartition(context: StepContext, scheme: Scheme) -> Operator:
    source = context.source
    if scheme == "evenly":
        return EvenRepartition(source)
    added = [name for name in source.schema if name.startswith(KEY_PREFIX)]
    if not added:
        raise pl.exceptions.ColumnNotFoundError(f"repartition's `{scheme}` selects no column")
    keys, labels = zip(*(_key(source, name) for name in added), strict=True)
    label = f"{scheme} {listed(labels)}"
    if scheme == "by":
        return Project.keeping(
            HashRepartition(source, [*dict.fromkeys(keys)], label), context.schema
        )
    dtypes = [source.schema[name] for name in added]
    if len(dtypes) > 1 or not (dtypes[0].is_integer() or dtypes[0] == pl.Null):
        raise pl.exceptions.InvalidOperationError(
            f"repartition's `to` must give one integer for each row, not {listed(dtypes)}; "
            "cast it, or use `by` to have equal values meet"
        )
    return Project.keeping(RankRepartition(source, keys, label), context.schema)


def _key(source: Operator, name: str) -> tuple[str, str]:
    """The column to go by, which is the user's own if this is a copy of one; and its label."""
    if isinstance(source, Project):
        if name in source.computed:
            return name, str(source.computed[name].without_alias())
        copies = source.copies()
        if (old := copies[name]) in source.schema and copies.get(old) == old:
            return old, old
    return name, name.split("_", KEY_PREFIX.count("_") + 2)[-1]
