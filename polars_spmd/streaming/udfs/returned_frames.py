"""Checks the frames that a user's function returns against the schema that was declared for it."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from polars_spmd.common.schemas import Schema, empty_frame
from polars_spmd.common.text import listed


def declared_schema(schema: Mapping[str, Any], caller: str) -> pl.Schema:
    if not (checked := pl.Schema(schema)):
        raise ValueError(f"{caller} needs a schema of at least one column")
    return checked


def with_schema(result: object, schema: Schema, what: str) -> pl.DataFrame:
    """A frame that the function cannot change any more, or an error that starts with `what`."""
    if not isinstance(result, pl.DataFrame):
        raise TypeError(
            f"{what} returned {type(result).__name__}; return a DataFrame, if need be an empty one"
        )
    if result.shape == (0, 0):
        return empty_frame(schema)
    # As from an empty list, or one of None.
    untyped = {n: schema[n] for n, t in result.schema.items() if t == pl.Null and n in schema}
    rows = result.cast(untyped) if untyped else result.clone()  # type: ignore[arg-type]
    if [*rows.schema.items()] != [*schema.items()]:
        raise pl.exceptions.SchemaError(
            f"{what} returned the columns {_shown(rows.schema)}, but its schema has "
            f"{_shown(schema)}; select and cast them, or correct the schema"
        )
    return rows


def _shown(schema: Mapping[str, Any]) -> str:
    return listed(schema, limit=50, show=lambda name: f"{name}: {schema[name]}")
