"""Translates a write to a table into casts, the joins that find replaced rows, and its sink.

A write that replaces some rows reads the table twice. First it reads a few columns of the files
that could hold such a row, to find those that do. Then it copies their other rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import polars as pl

from polars_spmd.common import polars_tables
from polars_spmd.common.graph import inputs_first
from polars_spmd.common.schemas import Schema, empty_frame
from polars_spmd.common.text import escaped, listed
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.dsl.steps import TableScanStep
from polars_spmd.streaming.lakehouse.casts import conformed
from polars_spmd.streaming.lakehouse.commit import WriteBase
from polars_spmd.streaming.lakehouse.provider import SnapshotProvider
from polars_spmd.streaming.lakehouse.replacement import (
    FILE,
    HAS_OTHERS,
    PATH,
    ChosenFilesScan,
    Replacement,
)
from polars_spmd.streaming.lakehouse.request import DELETE, TableWrite
from polars_spmd.streaming.lakehouse.row_checks import IS_REFUSED, RowChecks
from polars_spmd.streaming.lakehouse.sink import SkippedTableSink, TableSink
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.translate import probes
from polars_spmd.streaming.translate.sink_steps import TableWriteStep

_MATCHES, _COUNT = helper_name("matches"), helper_name("count")
_CANDIDATES = "the files that could hold a replaced row"


class Extend(Protocol):
    """The operator for `build(*frames)`, where the frames stand for the inputs."""

    def __call__(self, build: Callable[..., pl.LazyFrame], *inputs: Operator) -> Operator: ...


def resolve_write(step: TableWriteStep) -> WriteBase:
    write, target = step.write, step.write.target
    scans = (each for each in inputs_first(step.inputs) if isinstance(each, TableScanStep))
    latest = [e.resolution.version for e in scans if not polars_tables.travels_in_time(e.handle)]
    base = WriteBase.of(write, latest)
    if base.version is None or base.done_by is not None or not write.replaces_some:
        return base
    columns = [*write.on] if write.on else None
    if write.is_dynamic:
        columns = target.partition_columns(base.definition)
    return replace(base, snapshot=target.snapshot_of(base.table, columns))


def translate_write(step: TableWriteStep, rows: Operator, extend: Extend) -> Operator:
    write: TableWrite = step.write
    base: WriteBase = step.resolution
    table = f"the {write.target.format} table {write.target.shown}"
    if base.done_by is not None or (base.version is not None and write.mode == "ignore"):
        return SkippedTableSink(extend(lambda frame: frame.head(0), rows), write, base)
    if base.version is not None and write.mode == "error":
        raise FileExistsError(f"{table} already exists. Use mode='append' or 'overwrite'")
    if base.version is None and write.mode == "upsert":
        raise FileNotFoundError(f"{table} does not exist. Create it with engine.sink_delta")
    if not rows.schema:
        raise ValueError(f"the rows for {table} have no columns")
    return _Translation(write, base, rows, extend).sink()


class _Translation:
    """The operators of one write."""

    def __init__(self, write: TableWrite, base: WriteBase, rows: Operator, extend: Extend) -> None:
        self._write, self._base, self._extend = write, base, extend
        self._given = {name: dtype for name, dtype in rows.schema.items() if name != DELETE}
        if base.snapshot is not None:
            for name in {*(write.delete_reads or ())} - base.snapshot.schema.keys():
                self._given.pop(name, None)
        self._layout = write.target.layout(base.definition, write, self._given)
        self._rows = rows
        self._replacement = Replacement(write.target, base.snapshot) if base.snapshot else None
        self._refusal: Exception | None = None

    def sink(self) -> TableSink:
        write, layout, extend = self._write, self._layout, self._extend
        if write.mode == "upsert":
            rows = self._upserted()
        else:
            rows = self._overwritten(self._conformed(self._rows, self._given))
        if layout.sort_by:
            rows = extend(lambda f: f.sort(**layout.sort_by, maintain_order=write.in_order), rows)
        checks = RowChecks(layout, self._refusal)
        return TableSink(rows, write, self._base, layout, self._given, checks, self._replacement)

    def _conformed(
        self, rows: Operator, given: Schema, *others: pl.Expr, fills: bool = False
    ) -> Operator:
        layout, fills = self._layout, fills or self._write.schema_mode == "merge"
        values = conformed(
            given, layout.schema, fills=fills, may_round=layout.may_round, keys=self._write.on
        )
        names = [*layout.schema, *(each.meta.output_name() for each in others)]
        # Not one `select`, in which constants alone would make a single row.
        return self._extend(
            lambda f: f.with_columns(*values, *others).select(map(column, names)), rows
        )

    def _overwritten(self, new: Operator) -> Operator:
        write, target, extend = self._write, self._write.target, self._extend
        if write.predicate is None:
            if not write.is_dynamic or self._replacement is None:
                return new
            names = target.partition_columns(self._base.definition)
            return self._with(self._without_partitions(new, names), new)
        if self._base.definition is None:  # An Iceberg table that this write creates.
            return new
        schema = self._replacement.snapshot.schema if self._replacement else self._layout.schema
        predicate = target.predicate(self._base.definition, write, schema)
        self._check_predicate(predicate, schema)
        if target.checks_predicate:
            self._refusal = ValueError(
                "a new row does not meet the predicate of this overwrite, so nothing was "
                "committed. Filter the rows by it"
            )
            new = extend(
                lambda f: f.with_columns((~predicate.fill_null(False)).alias(IS_REFUSED)), new
            )
        return self._with(self._without_matches(predicate), new) if self._replacement else new

    def _check_predicate(self, predicate: pl.Expr, schema: Schema) -> None:
        dtypes = empty_frame(schema).lazy().select(predicate).collect_schema().dtypes()
        table, expression = Operator([], schema), Expression.of(predicate)
        if (
            dtypes != [pl.Boolean]
            or not probes.is_row_wise(table, expression)
            or not expression.is_repeatable
        ):
            raise ValueError(
                "the predicate of an overwrite must be true or false for each row alone"
            )

    def _upserted(self) -> Operator:
        write, extend, layout = self._write, self._extend, self._layout
        on, given = [*write.on], self._given
        for owner, names in (("the table", layout.schema), ("the rows", given)):
            if missing := [name for name in on if name not in names]:
                raise pl.exceptions.ColumnNotFoundError(
                    f"the key {missing[0]!r} is not a column of {owner}: {escaped(listed(names))}"
                )
        deletes = write.delete_reads is not None
        if deletes and self._rows.schema[DELETE] not in (pl.Boolean, pl.Null):
            raise TypeError(f"delete must be true or false, not {self._rows.schema[DELETE]}")
        flag = [pl.col(DELETE).cast(pl.Boolean).fill_null(False)] if deletes else []
        # A row that only deletes needs no more than its key.
        rows = self._conformed(self._rows, given, *flag, fills=deletes)
        keys = extend(lambda f: f.select(map(column, on)).drop_nulls(), rows)
        twice = extend(
            lambda f: (
                f.group_by(map(column, on))
                .agg(pl.len().alias(_COUNT))
                .filter(pl.col(_COUNT) > 1)
                .drop(_COUNT)
                .head(1)
            ),
            keys,
        )
        new = extend(lambda f: f.filter(~pl.col(DELETE)).drop(DELETE), rows) if deletes else rows
        try:
            conformed(given, layout.schema, fills=False, may_round=layout.may_round)
        except pl.exceptions.SchemaError as error:
            self._refusal = error
            new = extend(lambda f: f.with_columns(pl.lit(True).alias(IS_REFUSED)), new)
        hits = extend(
            lambda old, keys: (
                old.join(keys, on=[*map(column, on)], how="semi")
                .group_by(FILE)
                .agg((pl.len() > 0).alias(HAS_OTHERS))
            ),
            self._candidates(on, keys, twice),
            keys,
        )
        return self._with(self._without_keys(hits, keys, nulls_equal=False), new)

    def _without_partitions(self, new: Operator, names: list[str]) -> Operator:
        extend, on = self._extend, [*map(column, names)]
        keys = extend(lambda f: f.select(on).unique(), new)

        def hits(old: pl.LazyFrame, keys: pl.LazyFrame) -> pl.LazyFrame:
            marked = keys.with_columns(pl.lit(True).alias(_MATCHES))
            found = old.unique().join(marked, on=on, how="left", nulls_equal=True)
            return _files_with(found, pl.col(_MATCHES))

        found = extend(hits, self._candidates(names, keys), keys)
        return self._without_keys(found, keys, nulls_equal=True)

    def _without_keys(self, hits: Operator, keys: Operator, *, nulls_equal: bool) -> Operator:
        on = [*map(column, keys.schema)]
        return self._extend(
            lambda old, keys: old.join(keys, on=on, how="anti", nulls_equal=nulls_equal),
            self._rewritten(hits),
            keys,
        )

    def _without_matches(self, predicate: pl.Expr) -> Operator:
        assert self._replacement is not None
        expression, table = Expression.of(predicate), self._table(PATH)
        self._replacement.conditions = [expression]
        kept = table.may_match([expression])
        paths = enumerate(table.snapshot.paths)
        positions = [at for at, path in paths if kept is None or path in kept]
        candidates = self._scan([], table, [*expression.columns], lambda *_: positions, _CANDIDATES)
        hits = self._extend(lambda old: _files_with(old, predicate), candidates)
        return self._extend(
            lambda old: old.filter(~predicate.fill_null(False)), self._rewritten(hits)
        )

    def _candidates(self, names: Sequence[str], *keys: Operator) -> Operator:
        assert self._replacement is not None
        choose = self._replacement.files_with_keys
        return self._scan(keys, self._table(PATH), names, choose, _CANDIDATES)

    def _rewritten(self, hits: Operator) -> Operator:
        assert self._replacement is not None
        table, choose = self._table(None), self._replacement.files_to_rewrite
        return self._scan([hits], table, [*table.schema], choose, "the files that do")

    def _scan(
        self,
        inputs: Sequence[Operator],
        table: SnapshotProvider,
        columns: Sequence[str],
        choose: Callable[..., Sequence[int]],
        purpose: str,
    ) -> Operator:
        assert self._replacement is not None
        return ChosenFilesScan(inputs, table, columns, self._replacement, choose, purpose)

    def _table(self, path_column: str | None) -> SnapshotProvider:
        assert self._base.snapshot is not None
        target = self._write.target
        access = target.access(self._base.definition)
        return SnapshotProvider(self._base.snapshot, target.shown, access, path_column)

    def _with(self, kept: Operator, new: Operator) -> Operator:
        """The rows that are copied from the replaced files, and the new ones."""
        flag = [pl.lit(False).alias(IS_REFUSED)] if self._refusal else []
        kept = self._conformed(kept, kept.schema, *flag)
        return self._extend(lambda *frames: pl.concat(frames), kept, new)


def _files_with(rows: pl.LazyFrame, matches: pl.Expr) -> pl.LazyFrame:
    """Each file that has a row which matches, and whether it has others."""
    flag = pl.col(_MATCHES)
    return (
        rows.with_columns(matches.fill_null(False).alias(_MATCHES))
        .group_by(FILE)
        .agg(flag.any(), (~flag.all()).alias(HAS_OTHERS))
        .filter(flag)
        .drop(_MATCHES)
    )
