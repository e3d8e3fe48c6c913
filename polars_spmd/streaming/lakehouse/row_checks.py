"""Looks at the rows on their way into a table's files."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import polars as pl
import pyarrow as pa

from polars_spmd.common.text import escaped, listed
from polars_spmd.streaming.dsl.batch_steps import visiting
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.lakehouse.target import Layout

# True for a row that must not be written.
IS_REFUSED = helper_name("is refused")


class RowChecks:
    """Refuses nulls in required columns and rows that are marked, and notes columns with NaN."""

    def __init__(self, layout: Layout, refusal: Exception | None) -> None:
        """With a `refusal`, the rows have the column `IS_REFUSED`."""
        self._required, self._refusal = layout.required, refusal
        self._may_be_nan = [name for name, dtype in layout.schema.items() if _has_floats(dtype)]
        self._stored = layout.file_schema or ()
        self._errors: list[BaseException] = []
        self.with_nan: set[str] = set()

    def checked(self, rows: pl.DataFrame | pl.LazyFrame) -> pl.LazyFrame:
        if isinstance(rows, pl.DataFrame):
            return self._check(rows).lazy()
        return visiting(rows, self._check, projections_pass=False)

    def _check(self, rows: pl.DataFrame) -> pl.DataFrame:
        with self.keeping_errors():
            if self._refusal is not None and rows[IS_REFUSED].any():
                raise self._refusal
            for name in self._required:
                if rows[name].has_nulls():
                    raise ValueError(
                        f"the column {escaped(name)} has a null, but is not nullable in the table. "
                        "Nothing was committed; fill or drop the nulls"
                    )
        self.with_nan.update(name for name in self._may_be_nan if has_nan(rows[name]))
        return rows

    @contextmanager
    def keeping_errors(self) -> Iterator[None]:
        """Around code that Polars calls, since it changes the type of an error."""
        try:
            yield
        except Exception as error:
            self._errors.append(error)
            raise

    @contextmanager
    def raising_errors(self) -> Iterator[None]:
        """Around the call of Polars."""
        try:
            yield
        except (Exception, pl.exceptions.PanicException) as error:
            if self._errors:
                raise self._errors[0] from None
            names = [each.name for each in self._stored if _has_required_part(each.type)]
            if names and "nullable is false" in str(error):
                raise ValueError(
                    f"a part of {escaped(listed(names))} that is not nullable in the table has a "
                    "null, or is in a null struct, which Polars cannot write either. Nothing was "
                    "committed; fill the nulls, or make that part nullable"
                ) from error
            raise


def _has_required_part(dtype: Any) -> bool:
    parts = (
        [dtype.item_field] if pa.types.is_map(dtype) else map(dtype.field, range(dtype.num_fields))
    )
    return any(not each.nullable or _has_required_part(each.type) for each in parts)


def _has_floats(dtype: pl.DataType) -> bool:
    """Where a format keeps bounds, which is not in lists and maps."""
    fields = dtype.fields if isinstance(dtype, pl.Struct) else ()
    return dtype.is_float() or any(_has_floats(each.dtype) for each in fields)  # type: ignore[arg-type]


def has_nan(values: pl.Series) -> bool:
    values = values.alias("")  # Or Polars may take its name for a pattern.
    if isinstance(values.dtype, pl.Struct):
        return any(map(has_nan, values.struct.unnest().iter_columns()))
    return values.dtype.is_float() and values.is_nan().any()
