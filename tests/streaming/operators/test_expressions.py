"""Each of Polars' public expressions on three ranks, in each place where it can stand.

With `POLARS_SPMD_ALL_EXPRESSIONS=1`, every place is tried with every division of the rows, and
every operand is replaced by a column, a Series, a range, an aggregate and a literal.
"""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, replace

import msgspec
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.streaming.dsl import operations
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.translate import probes
from tests.streaming.operators.expressions import (
    NOT_EXAMPLES,
    TABLE,
    Example,
    examples,
    public_functions,
)
from tests.support.ranks import check, cut, on_ranks

IS_FULL = os.environ.get("POLARS_SPMD_ALL_EXPRESSIONS") == "1"
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(3000 if IS_FULL else 300)]

EXAMPLES = list(examples())
FAILURES = (Exception, pl.exceptions.PanicException)
DIVISIONS = {"even": (4, 4), "one null row and none": (1, 0)}
BATCH = 40


def test_every_public_function_has_an_example():
    assert public_functions() - NOT_EXAMPLES == {each.function for each in EXAMPLES}


def variants(wrapped):
    """The variants of an enum of the plan format, which Polars lists when it meets another."""
    with pytest.raises(pl.exceptions.PolarsError) as error:
        pl.Expr.deserialize(msgspec.msgpack.encode(wrapped("?")))
    _, _, expected = str(error.value).partition("unknown variant `?`")
    return re.findall(r"`(\w+)`", expected)


def test_the_reader_knows_every_function_of_the_plan_format():
    def call(function):
        return {"Function": {"input": [], "function": function}}

    names = {f"Agg.{name}" for name in variants(lambda name: {"Agg": name})}
    names |= {*variants(lambda name: {"BinaryExpr": {"op": name}})}
    for outer in variants(call):
        inner = variants(lambda name, outer=outer: call({outer: name}))
        names |= {f"{outer}.{name}" for name in inner} or {outer}
    assert {"Agg.Sum", "Plus", "Abs", "StringExpr.Strptime"} <= names
    assert not names - operations.ROW_WISE - operations.WHOLE_COLUMN - {*operations.REFUSED}


@pytest.mark.parametrize("place", ["select", "agg", "list.eval"])
def test_an_unknown_function_falls_back(place, monkeypatch):
    query = {
        "select": lambda t: t.select(pl.col("x").abs()),
        "agg": lambda t: t.group_by("k", maintain_order=True).agg(pl.col("x").abs()),
        "list.eval": lambda t: t.select(pl.col("l").list.eval(pl.element().abs())),
    }[place]
    monkeypatch.setattr(operations, "ROW_WISE", operations.ROW_WISE - {"Abs"})
    with pytest.raises(spmd.FallbackError, match="does not know the function Abs"):
        check(query, cut(TABLE, 4, 4))


@dataclass(frozen=True, eq=False)
class Case:
    """An example, with the shape that it has in a plain `select`."""

    example: Example
    height: int
    dtype: pl.DataType

    @property
    def for_each_row(self):
        expression = self.example.expression
        return expression if self.height in (1, len(TABLE)) else expression.last()

    @property
    def hashable(self):
        if self.dtype.is_float():  # Sums may differ in their last bits.
            return self.for_each_row.cast(pl.Float64).round(5)
        is_text = isinstance(self.dtype, pl.Categorical)
        return self.for_each_row.cast(pl.String) if is_text else self.for_each_row

    @property
    def windowed(self):
        keeps_rows = self.height in (1, len(TABLE))
        mapping = "group_to_rows" if keeps_rows else "join"
        return self.example.expression.over("k", mapping_strategy=mapping)


def named(expressions):
    return [expression.alias(f"out {at}") for at, expression in enumerate(expressions)]


def in_filter(table, cases):
    # Any wrong value changes about half of the decisions.
    return table.filter(pl.struct("row", *named(c.hashable for c in cases)).hash() % 2 == 0)


def as_key(table, cases):
    keys = named(case.for_each_row for case in cases)
    return table.group_by(keys, maintain_order=True).agg("row")


def in_agg(table, cases):
    values = named(case.example.expression for case in cases)
    return table.group_by(pl.col("k").alias("key"), maintain_order=True).agg(values)


PLACES = {
    "select": lambda table, cases: table.select(named(c.example.expression for c in cases)),
    "filter": in_filter,
    "agg": in_agg,
    "over": lambda table, cases: table.select(named(case.windowed for case in cases)),
    "key": as_key,
}


def plain(query, engine="in-memory"):
    try:
        return query.collect(engine=engine)
    except FAILURES:
        return None


def cases_of(examples):
    results = ((each, plain(TABLE.lazy().select(each.expression))) for each in examples)
    return [Case(each, len(rows), rows.dtypes[0]) for each, rows in results if rows is not None]


@pytest.fixture(scope="module")
def cases():
    cases = cases_of(EXAMPLES)
    assert [each.text for each in EXAMPLES] == [case.example.text for case in cases]
    return cases


def batches(place, cases, engine):
    """Cases share a query, unless one would change how another is run."""
    alike = defaultdict(list)
    for case in cases:
        query = PLACES[place](TABLE.lazy(), [case])
        if place != "select" and plain(query) is None:
            continue
        kind = [case.height if place == "select" else None, case.example.is_distributed]
        # Polars takes a window over a range for one over a literal, if one query has both.
        kind.append(".over(pl.int_range" in case.example.text)
        if case.example.is_distributed is None or (place in ("agg", "over") and case.height == 1):
            plan = engine.explain(query)
            kind += ["FALLBACK" in plan, "partial results" in plan]
        alike[*kind].append(case)
    return [each[at : at + BATCH] for each in alike.values() for at in range(0, len(each), BATCH)]


def difference(query, result):
    """From both of Polars' engines, which now and then differ from each other."""
    if isinstance(result, BaseException):
        return repr(result)
    for engine in ("in-memory", "streaming"):
        try:
            assert_frame_equal(result, plain(query, engine))
        except AssertionError as error:
            found = str(error)
        else:
            return None
    return found


def differences(place, cases, heights):
    parts = cut(TABLE, *heights)

    def compare(batches, fallback):
        def work(engine):
            table, results = engine.partitioned(parts[engine.rank]), []
            for batch in batches:
                query = PLACES[place](table, batch)
                try:
                    results.append(query.collect(engine=engine))
                except FAILURES as error:
                    results.append(error)
            return results

        results = on_ranks(work, fallback=fallback)[0]
        queries = (PLACES[place](TABLE.lazy(), batch) for batch in batches)
        return zip(batches, map(difference, queries, results), strict=True)

    (pending,) = on_ranks(lambda engine: batches(place, cases, engine), ranks=1)
    found = {}
    while pending:  # Halve a batch that differs, to name the expression.
        strict = [each for each in pending if each[0].example.is_distributed]
        lenient = [each for each in pending if each not in strict]
        outcomes = [*compare(strict, "raise"), *compare(lenient, "silent")]
        failed, pending = [each for each in outcomes if each[1]], []
        for batch, what in failed:
            found.pop(next((key for key in found if batch[0] in key), None), None)
            found[tuple(batch)] = what
            if half := len(batch) // 2:
                pending += [batch[:half], batch[half:]]
    return "\n".join(
        f"{[case.example.text for case in batch]}: {' '.join(what.split())[:300]}"
        for batch, what in found.items()
    )


@pytest.mark.parametrize(
    ("place", "division"),
    [(p, d) for p in PLACES for d in DIVISIONS if IS_FULL or d == "even" or p == "select"],
)
def test_expressions(cases, place, division):
    found = differences(place, cases, DIVISIONS[division])
    assert not found, found


def stand_ins(operand):
    """Values of the operand's type, in each shape that an argument can have."""
    value = operand.polars
    dtype = TABLE.select(value).dtypes[0]
    column = value
    if not operand.reads_rows:
        varied = value + pl.col("row") % 2 if dtype.is_integer() else value
        column = pl.when(pl.col("row") != 5).then(varied)
        yield "column", column
    series = TABLE.select(column).to_series()
    yield "Series", pl.lit(series)
    yield "aggregate", column.last()
    if dtype.is_integer():
        yield "range", pl.int_range(len(TABLE)) % 2 + series[-1]
    if operand.reads_rows:
        yield "literal", pl.lit(series.tail(1)).first()


def with_other_arguments(example):
    """The example with one operand replaced at a time. It may then fall back."""
    original = Expression.of(example.expression)
    if original.kind in ("DataTypeFunction", "PipeWithDtype"):
        return
    for at, operand in enumerate(original.operands):
        if operand.kind != "Column" and not probes.is_single_literal(operand):
            continue
        for kind, value in stand_ins(operand) if IS_FULL or at else ():
            if IS_FULL or kind == "Series":
                changed = original.with_children([*original.operands[:at], Expression.of(value)])
                text = f"{example.text} with a {kind} as operand {at}"
                yield replace(example, text=text, expression=changed.polars, is_distributed=None)


@pytest.fixture(scope="module")
def argument_cases():
    return cases_of([other for each in EXAMPLES for other in with_other_arguments(each)])


@pytest.mark.parametrize("place", ["select", "agg", "over"] if IS_FULL else ["select"])
def test_arguments(argument_cases, place):
    assert len(argument_cases) > 100
    found = differences(place, argument_cases, DIVISIONS["even"])
    assert not found, found
