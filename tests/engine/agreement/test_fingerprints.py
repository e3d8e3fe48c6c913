"""Off the owner, a query is known by its fingerprint alone, so it must tell queries apart."""

import copy
import datetime as dt
import io
import itertools
from decimal import Decimal

import polars as pl
import pytest

from polars_spmd.streaming.dsl import fingerprint
from polars_spmd.streaming.dsl.steps import StepReader

TABLE = pl.LazyFrame({"a": [1, 2], "b": [3, 4]})
A = pl.col("a")


def identity(query):
    steps = [StepReader().read(query)]
    assert fingerprint.is_self_describing(steps)
    return fingerprint.describe(steps, frame_values=True)


def selected(*expressions):
    return [TABLE.select(expression) for expression in expressions]


def literals(*values):
    return selected(*map(pl.lit, values))


def frames(*columns, dtype=None):
    return [pl.Series("a", column, dtype).to_frame().lazy() for column in columns]


DIFFERENT = {
    "numbers": literals(1, -1, 2**40, 1.0, 0.0, -0.0, 1 + 1e-15, float("nan"), True, None, "1"),
    "typed numbers": selected(pl.lit(1, pl.Int8), pl.lit(1, pl.UInt8), pl.lit(2, pl.Int8)),
    "decimals": literals(Decimal("1.0"), Decimal("1.00"), Decimal("1.1")),
    "texts": literals("a", "b", b"a", b"b", "61", "x" * 999 + "a", "x" * 999 + "b", b"\0" * 99),
    "times": literals(
        dt.date(2020, 1, 1),
        dt.date(2020, 1, 2),
        dt.datetime(2020, 1, 1),
        dt.datetime(2020, 1, 1, tzinfo=dt.UTC),
        dt.timedelta(1),
        dt.time(1),
    ),
    "lists": literals([1, 2], [2, 1], [1, 2, None], [[1], [2]], [[1, 2]], [0.0], [-0.0], []),
    "structs": literals({"x": 1}, {"x": 2}, {"y": 1}, {"encryption": 1}, {"encryption": 2}),
    "series": literals(pl.Series("x", [1, 2]), pl.Series("x", [2, 1]), pl.Series("y", [1, 2])),
    "members": selected(
        A.is_in([1, 2]),
        A.is_in([1, 3]),
        A.is_in([1, 2, None]),
        A.is_in([1, 2], nulls_equal=True),
        A.is_in(pl.lit(pl.Series([[1], [2]]))),
        A.is_in(pl.lit(pl.Series([[2], [1]]))),
    ),
    "replacements": selected(A.replace({1: 5, 2: 6}), A.replace({1: 6, 2: 5})),
    "enums": selected(*(A.cast(pl.String).cast(pl.Enum(order)) for order in (["1"], ["1", "2"]))),
    "seeds": selected(A.shuffle(1), A.shuffle(2), A.hash(1), A.hash(2)),
    "steps": [
        TABLE,
        TABLE.head(1),
        TABLE.tail(1),
        TABLE.sort("a"),
        TABLE.sort("a", descending=True),
        TABLE.rename({"a": "x"}),
        TABLE.rename({"b": "x"}),
        TABLE.drop("a"),
        TABLE.drop("b"),
        TABLE.select(pl.col("a", "b")),
        TABLE.select(pl.col("b", "a")),
        *(TABLE.unique(keep=keep) for keep in ("first", "last")),
        *(TABLE.join(TABLE.head(1), on="a", how=how) for how in ("left", "inner")),
        TABLE.head(1).join(TABLE, on="a", how="left"),
        pl.concat([TABLE, TABLE.head(1)]),
        pl.concat([TABLE.head(1), TABLE]),
    ],
    "integer frames": frames([1, 2], [1, 3], [0, 3], [1, 1], [2, 2], [1], [0], [None], []),
    "float frames": frames([0.0], [-0.0], [float("nan")], [None], dtype=pl.Float64),
    "text frames": frames(["a", "b"], ["ab", ""], ["ab", None], dtype=pl.String),
    "categorical frames": frames(["a"], ["b"], dtype=pl.Categorical),
    "list frames": frames(
        [[1], [2]], [[1, 2], []], [[2, 1], []], [[1, 2], None], dtype=pl.List(pl.Int64)
    ),
    "struct frames": frames([None], [{"x": None}], [{"x": 0}], dtype=pl.Struct({"x": pl.Int64})),
    "paired values": [
        pl.LazyFrame(columns)
        for columns in (
            {"a": [1, 2], "b": [1, 2]},
            {"a": [1, 2], "b": [2, 1]},
            {"a": [1], "b": [2]},
            {"a": [2], "b": [1]},
            {"b": [1], "a": [2]},
        )
    ],
    "files": [
        pl.scan_parquet("a.parquet"),
        pl.scan_parquet("b.parquet"),
        pl.scan_parquet(["a.parquet", "b.parquet"]),
        pl.scan_parquet(["b.parquet", "a.parquet"]),
        pl.scan_parquet("a.parquet", n_rows=1),
        pl.scan_ipc("a.parquet"),
        pl.scan_csv("a.csv"),
        pl.scan_csv("a.csv", separator=";"),
    ],
}


@pytest.mark.parametrize("family", DIFFERENT)
def test_queries_with_different_answers_have_different_fingerprints(family):
    identities = enumerate(map(identity, DIFFERENT[family]))
    pairs = itertools.combinations(identities, 2)
    assert [(i, j) for (i, first), (j, second) in pairs if first == second] == []


@pytest.mark.parametrize(
    "query",
    [
        TABLE.select(A.map_elements(abs, pl.Int64)),
        TABLE.map_batches(lambda rows: rows),
        TABLE.map_batches(copy.copy),
        TABLE.group_by("a").map_groups(lambda rows: rows, schema=None),
        TABLE.select(pl.fold(0, lambda total, column: total + column, pl.all())),
        TABLE.select(pl.all().name.map(str.upper)),
        pl.defer(TABLE.collect, schema=TABLE.collect_schema()),
    ],
)
def test_a_query_that_calls_python_is_not_self_describing(query):
    assert not fingerprint.is_self_describing([StepReader().read(query)])


def test_buffers_with_other_bytes_are_never_taken_for_each_other():
    first, second = ([StepReader().read(pl.scan_csv(io.BytesIO(x)))] for x in (b"a\n1", b"a\n2"))
    is_same = fingerprint.describe(first) == fingerprint.describe(second)
    assert not (is_same and fingerprint.is_self_describing(first))
