"""Brings rows into a table's columns and types, or says why that would lose something."""

from collections.abc import Callable, Collection
from typing import Any

import polars as pl

from polars_spmd.common.dtypes import inner_dtypes, with_inner
from polars_spmd.common.schemas import Schema
from polars_spmd.common.text import escaped, listed
from polars_spmd.streaming.dsl.expression import column

_SHORT = (pl.Int8, pl.UInt8, pl.Int16, pl.UInt16)
# The integer types of which a float holds every value.
_HELD_BY: dict[Any, Any] = {pl.Float32: _SHORT, pl.Float64: (*_SHORT, pl.Int32, pl.UInt32)}


def stored_as(dtype: Any, leaf: Callable[[Any], Any]) -> Any:
    """The type that a new column gets, given that of each value which is not nested."""
    if isinstance(dtype, pl.List | pl.Array):
        return pl.List(stored_as(dtype.inner, leaf))
    if isinstance(dtype, pl.Struct):
        return with_inner(dtype, [stored_as(each, leaf) for each in inner_dtypes(dtype)])
    if isinstance(dtype, pl.Categorical | pl.Enum):
        return pl.String()
    if isinstance(dtype, pl.Datetime):
        return pl.Datetime("us", dtype.time_zone and "UTC")
    return pl.Float32() if dtype == pl.Float16 else leaf(dtype)


def conformed(
    given: Schema, wanted: Schema, *, fills: bool, may_round: bool, keys: Collection[str] = ()
) -> list[pl.Expr]:
    """One for each column of `wanted`. With `fills`, one that is not given is null.

    `keys` are never rounded, since they would then match other rows.
    """
    _check_names(given, wanted, "the table", fills=fills)
    return [
        _Caster(fills, may_round and name not in keys)
        .field(column(name), given.get(name), dtype, name)
        .alias(name)
        for name, dtype in wanted.items()
    ]


def _check_names(given: Schema, wanted: Schema, owner: str, *, fills: bool) -> None:
    if extra := [name for name in given if name not in wanted]:
        raise pl.exceptions.SchemaError(
            f"the rows have {escaped(listed(extra))}, which {owner} does not have. Drop that, or "
            "add it to the table with a write that has schema_mode='merge'"
        )
    if not fills and (missing := [name for name in wanted if name not in given]):
        raise pl.exceptions.SchemaError(
            f"the rows lack {escaped(listed(missing))} of {owner}. Add that, if need be as null"
        )


class _Caster:
    def __init__(self, fills: bool, may_round: bool) -> None:
        self._fills, self._may_round = fills, may_round

    def field(self, value: pl.Expr, given: Any, wanted: Any, name: str) -> pl.Expr:
        return pl.lit(None, wanted) if given is None else self._cast(value, given, wanted, name)

    def _cast(self, value: pl.Expr, given: Any, wanted: Any, name: str) -> pl.Expr:
        if given == wanted:
            return value
        if isinstance(wanted, pl.BaseExtension):
            return self._cast(value, given, wanted.ext_storage(), name).ext.to(wanted)
        if isinstance(given, pl.List | pl.Array) and isinstance(wanted, pl.List):
            inner = self._cast(pl.element(), given.inner, wanted.inner, name)
            return value.cast(pl.List(given.inner)).list.eval(inner)
        if isinstance(given, pl.Struct) and isinstance(wanted, pl.Struct):
            return self._struct(value, given.to_schema(), wanted, name)
        if not self._keeps_values(given, wanted):
            raise pl.exceptions.SchemaError(
                f"{escaped(name)} is {given} in the rows but {wanted} in the table, and a cast "
                "could change its values. Cast it yourself"
            )
        return value.cast(wanted)

    def _struct(self, value: pl.Expr, given: Any, wanted: pl.Struct, name: str) -> pl.Expr:
        types: Any = wanted.to_schema()
        _check_names(given, types, f"the table's {escaped(name)}", fills=self._fills)
        at = {field: position for position, field in enumerate(given)}
        fields = [
            self.field(
                value.struct[at.get(field, 0)], given.get(field), dtype, f"{name}.{field}"
            ).alias(field)
            for field, dtype in types.items()
        ]
        return pl.when(value.is_not_null()).then(pl.struct(fields))

    def _keeps_values(self, given: Any, wanted: Any) -> bool:
        """A value that is out of range makes the cast itself fail."""
        if given.is_integer() and wanted.is_float():
            return self._may_round or given in _HELD_BY.get(type(wanted), ())
        if given == pl.Null or (given.is_integer() and wanted.is_numeric()):
            return True
        if given.is_float() and wanted.is_float():
            return self._may_round or given != pl.Float64
        if isinstance(given, pl.Decimal) and isinstance(wanted, pl.Decimal):
            return given.scale <= wanted.scale
        if isinstance(given, pl.Datetime) and isinstance(wanted, pl.Datetime):
            is_exact = given.time_unit != "ns" or wanted.time_unit == "ns"
            return self._may_round or (is_exact and bool(given.time_zone) == bool(wanted.time_zone))
        return isinstance(given, pl.Categorical | pl.Enum) and wanted == pl.String
