"""What cuDF accepts and would answer otherwise is corrected, guarded, or run on the CPU.

No kernel runs here: `kernels` stands in for them, with the differences that their source shows.
"""

import math
import warnings
from datetime import date, datetime, timedelta
from decimal import Decimal

import polars as pl
import pyarrow
import pyarrow.parquet
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from tests.streaming.gpu.support import plain_translation
from tests.support.ranks import check, cut, on_ranks

c = pl.col
NAN = math.nan
TABLE = pl.DataFrame(
    {
        "k": [1, 1, 1, 2, 2, 2, 3, 3],
        "i": [1, 2, 300, -4, None, 6, None, None],
        "huge": [2**62, 2**62, 2**62, 1, 2, 3, 4, 5],
        "f": [1.5, NAN, 3.0, NAN, NAN, NAN, None, 2.0],
        "far": [1e12 + at % 7 for at in range(8)],
        "s": ["a", "ß", "b1", None, "", "c", "d\n", "e"],
        "day": [date(2020, 1, 1 + at) for at in range(8)],
        "time": [datetime(2020, 1, 1, 23, at, 0, 7 * at) for at in range(8)],
        "span": [timedelta(seconds=at) for at in range(8)],
        "money": pl.Series([Decimal(at) / 100 for at in range(8)], dtype=pl.Decimal(9, 2)),
    }
).set_sorted("k")
PARTS = cut(TABLE, 4, 0)


def select(*values):
    return lambda rows: rows.select(*values)


def by_key(*values):
    return lambda rows: rows.group_by("k").agg(*values).sort("k")


def warnings_of(query, *tables):
    """The texts of the fallbacks with which three ranks give Polars' answer."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", spmd.FallbackWarning)
        check(query, *tables, strategies=["by size"], local_engine="gpu", fallback="warn")
    return [str(each.message) for each in caught if each.category is spmd.FallbackWarning]


def assert_cudf_alone_is_wrong(query):
    from tests.streaming.gpu import kernels

    frame = query(TABLE.lazy())
    with pytest.raises(AssertionError):
        assert_frame_equal(kernels.run(plain_translation(frame)), frame.collect())


@pytest.mark.parametrize(
    "value",
    [
        c("i").cast(pl.Int8),
        c("i").cast(pl.UInt64),
        c("far").cast(pl.Int32),
        c("f").cast(pl.Int64),
        c("huge").cast(pl.Decimal(12, 2)),
        c("huge").cast(pl.Int32).sum().over("k"),
    ],
    ids=str,
)
@pytest.mark.parametrize("fallback", ["warn", "raise"])
def test_a_strict_cast_that_overflows_raises_polars_error(gpus, value, fallback):
    def work(engine):
        query = engine.partitioned(PARTS[engine.rank]).select(value)
        with pytest.raises(pl.exceptions.InvalidOperationError, match="conversion from"):
            query.collect(engine=engine)

    on_ranks(work, local_engine="gpu", fallback=fallback)
    assert gpus.launches


GUARDED = {
    "lenient cast": (select(c("i").cast(pl.Int8, strict=False)), "fits Int8"),
    "min of NaN": (lambda rows: rows.filter(c("k") == 2).select(c("f").min()), "min treats NaN"),
    "max of NaN in groups": (by_key(c("f").max()), "max treats NaN"),
    "max of NaN in windows": (select(c("f").max().over("k")), "max treats NaN"),
    "NaN is the largest": (lambda rows: rows.filter(c("f") > 2), "compares NaN"),
    "NaN equals itself": (select(c("f") == c("f") * 1.0), "compares NaN"),
    "NaN in a join's condition": (
        lambda rows: rows.join_where(rows, c("f") < c("f_right")).select(pl.len()),
        "compares NaN",
    ),
}


@pytest.mark.parametrize("name", GUARDED)
def test_a_guard_sends_only_unsafe_values_to_the_cpu(gpus, name):
    query, reason = GUARDED[name]
    assert_cudf_alone_is_wrong(query)
    messages = warnings_of(query, PARTS)
    assert messages
    assert all(each.startswith("a step of the query") and reason in each for each in messages)

    safe = TABLE.with_columns(c("f").fill_nan(0), c("i").clip(0, 9))
    assert not warnings_of(query, cut(safe, 4, 0))


def test_a_guard_follows_the_fallback_policy(gpus):
    with pytest.raises(spmd.FallbackError, match="changes the case of text beyond ASCII"):
        check(select(c("s").str.to_uppercase()), PARTS, local_engine="gpu")
    check(select(c("s").str.to_uppercase()), cut(TABLE[2:], 4, 0), local_engine="gpu")


def test_the_guard_itself_hands_on_its_column_or_raises(gpus, monkeypatch):
    """Its `do_evaluate`, on frames that hold Polars' Series in place of device memory."""
    from types import SimpleNamespace

    from cudf_polars.containers import DataType
    from cudf_polars.dsl import expr

    from polars_spmd.streaming.gpu import expression_translator
    from polars_spmd.streaming.gpu.conditions import Differs, InRange
    from polars_spmd.streaming.gpu.expression_translator import guarded
    from tests.streaming.gpu import kernels

    def reduced(node, rows, **_):
        answer = SimpleNamespace(to_py=lambda stream: kernels.evaluated(node, rows).item())
        return SimpleNamespace(obj_scalar=lambda stream: answer)

    monkeypatch.setattr(
        expression_translator, "DataFrame", lambda columns, stream: pl.DataFrame(columns)
    )
    monkeypatch.setattr(expr.BooleanFunction, "do_evaluate", reduced)
    rows = SimpleNamespace(column_map={"i": TABLE["i"]}, stream=None)
    monkeypatch.setattr(expr.Col, "do_evaluate", lambda node, rows, **_: rows.column_map[node.name])
    operand = expr.Col(DataType(pl.Int64()), "i")
    assert guarded(operand, InRange(None, -4, 300, "")).evaluate(rows).equals(TABLE["i"])
    with pytest.raises(Differs, match="too large"):
        guarded(operand, InRange(None, -4, 299, "too large")).evaluate(rows)


@pytest.mark.parametrize(
    "value", [c("day").mean(), c("time").mean(), c("span").median(), c("time").mean().dt.year()]
)
def test_a_temporal_mean_or_median_of_groups_runs_on_the_cpu(gpus, value):
    assert "is not known to equal Polars'" in warnings_of(by_key(value), PARTS)[0]
    assert "GroupBy" not in gpus.nodes


CORRECTED = {
    "a sum of nulls in an expression": by_key(c("i").sum() + 1),
    "a mean of large integers": by_key(c("huge").mean()),
    "a variance far from zero": by_key(c("far").var()),
    "a deviation in a window": select(c("far").std().over("k")),
    "keys without aggregations": lambda rows: (
        rows.select("k", "far").group_by("k", "far", maintain_order=True).agg()
    ).select(c("k").max(), "far"),
    "a cast in a join's condition": lambda rows: (
        rows.select("money")
        .join(rows.select(cents=c("money").cast(pl.Float64) - 0.004), how="cross")
        .filter(c("money") > c("cents"))
        .sort("money", "cents")
    ),
    "full join of keys in other orders": lambda rows: (
        rows.select("k", "huge")
        .join(rows.select("huge", "k"), on=["k", "huge"], how="full", coalesce=True)
        .sort("k", "huge")
    ),
    "a running sum": select(c("i").cum_sum(), c("f").forward_fill()),
    "microseconds of a literal": lambda rows: rows.filter(c("time") == TABLE["time"][3]),
}


@pytest.mark.parametrize("name", CORRECTED)
def test_what_can_be_corrected_stays_on_the_gpu(gpus, name):
    assert not warnings_of(CORRECTED[name], PARTS)
    assert gpus.launches


@pytest.mark.parametrize("name", [*CORRECTED][:4])
def test_those_corrections_are_needed(gpus, name):
    assert_cudf_alone_is_wrong(CORRECTED[name])


@pytest.mark.parametrize("values", [[], [c("i").sum()]], ids=["none", "dropped"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_groups_of_a_sorted_key_leave_no_false_sorted_flag(gpus, values, ranks):
    query = TABLE.lazy().group_by("k", "far").agg(values).select("k", "far")

    def work(engine):
        keys = query.collect(engine=engine)["k"]
        assert not keys.flags["SORTED_ASC"] or keys.to_list() == sorted(keys)
        return keys.max(), query.select(c("k").max()).collect(engine=engine).item()

    assert on_ranks(work, ranks, local_engine="gpu") == [(3, 3)] * ranks
    assert "Distinct" in gpus.nodes


@pytest.mark.parametrize(
    "value", [c("far").std(), c("i").var(ddof=0), c("i").drop_nulls().first(), c("money").var()]
)
@pytest.mark.parametrize("strategy", ["shuffle", "spill"])
def test_the_combining_step_runs_on_the_gpu(gpus, cpu_work, value, strategy):
    check(by_key(value), PARTS, strategies=[strategy], local_engine="gpu")
    assert sum("GroupBy" in launch.nodes for launch in gpus.launches) > 3
    assert not cpu_work


TOKYO = c("time").cast(pl.Datetime("us", "Asia/Tokyo"))
REFUSED = {
    "rounds to decimal places": select(c("f").round(1)),
    "cast from Float64 to String": select(c("f").cast(pl.String)),
    "cast from String to Int8": select(c("s").cast(pl.Int8, strict=False)),
    "cast from Int64 to Date": select(c("k").cast(pl.Date)),
    "cuts off a Decimal's digits": select(c("money").cast(pl.Decimal(9, 1))),
    "TrueDivide of Decimal": select(c("money") / 3),
    "pow of Int64": select(c("huge") ** 1 + c("k") ** 2),
    "takes the Day of": select(TOKYO.dt.day()),
    "takes the Truncate of": select(TOKYO.dt.truncate("1d")),
    "without its nanoseconds": select(c("time").cast(pl.Datetime("ns")) > datetime(2020, 1, 1)),
    "only for plain patterns": select(c("s").str.contains("d$")),
    "StripChars of": select(c("s").str.strip_chars()),
    "ZFill of": select(c("s").str.zfill(3)),
    "ignores nulls_equal": select(c("i").is_in([1, None], nulls_equal=True)),
    "explode is not known": lambda rows: (
        rows.group_by("k").agg("i").sort("k").explode("i", empty_as_null=False)
    ),
    "condition of an outer join": lambda rows: rows.join_where(
        rows, c("k") < c("k_right"), how="left"
    ).select(pl.len()),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_is_not_known_to_be_equal_is_refused_while_planning(gpus, reason):
    assert plain_translation(REFUSED[reason](TABLE.lazy())) is not None
    messages = warnings_of(REFUSED[reason], PARTS)
    assert any(reason in each for each in messages), messages
    assert not any(each.startswith("a step of the query") for each in messages)


def test_a_join_inside_a_lazy_part_is_not_left_to_cudf(gpus):
    own = TABLE.lazy().join(TABLE.lazy(), on="k", validate="1:1")
    with pytest.raises(pl.exceptions.ComputeError, match="1:1 validation"):
        on_ranks(
            lambda engine: engine.partitioned(own).filter(c("i") > 1).collect(engine=engine),
            local_engine="gpu",
            fallback="silent",
        )
    assert not gpus.launches


NUMBERS = pyarrow.table({"k": [1, 2, 3], "x": [4, 5, 6]})
REQUIRED = pyarrow.schema([each.with_nullable(False) for each in NUMBERS.schema])
SECONDS = NUMBERS.set_column(1, "x", NUMBERS["x"].cast(pyarrow.duration("s")))


@pytest.mark.parametrize(
    ("first", "other", "options", "reason"),
    [
        (NUMBERS, NUMBERS.cast(REQUIRED), {}, "stored schemas are equal"),
        (NUMBERS, NUMBERS.select(["x", "k"]), {}, "stored schemas are equal"),
        (NUMBERS, NUMBERS, {"compression": "gzip"}, "GZIP pages"),
        (SECONDS, SECONDS, {}, "stored in a type"),
    ],
)
def test_files_that_cudf_reads_otherwise(gpus, tmp_path, first, other, options, reason):
    pyarrow.parquet.write_table(first, tmp_path / "0.parquet")
    pyarrow.parquet.write_table(other, tmp_path / "1.parquet", **options)
    query = pl.scan_parquet(tmp_path / "*.parquet").filter(c("k") > 1)
    assert reason in warnings_of(lambda: query)[0]
    assert not gpus.launches


def test_only_plain_comparisons_go_into_the_reader(gpus, tmp_path):
    TABLE.write_parquet(tmp_path / "table.parquet")
    query = pl.scan_parquet(tmp_path / "table.parquet").filter(c("k") > 1, c("money") > 0.055)
    assert not warnings_of(lambda: query)
    (step, *_) = (launch.plan for launch in gpus.launches if "Scan" in launch.nodes)
    while step.children:
        (step,) = step.children
    assert step.predicate.value.children[0].name == "k"
    assert "Filter" in gpus.nodes


@pytest.mark.parametrize("wrap", [lambda s: s, lambda s: pl.concat_list(s), pl.struct])
def test_a_slice_of_strings_uploads_only_its_own(gpus, wrap):
    text = pl.format("{} is too long for a view to hold", "k")
    table = pl.select(k=pl.int_range(30_000)).with_columns(s=wrap(text.alias("s")))
    parts = [table.slice(10_000 * rank, 100) for rank in range(3)]
    check(lambda rows: rows.filter(c("k") > 5), parts, strategies=["by size"], local_engine="gpu")
    assert len(gpus.launches) == 3
    for launch in gpus.launches:
        (source,) = launch.plan.children
        uploaded = pyarrow.table(pl.DataFrame._from_pydf(source.df))["s"]
        assert uploaded.get_total_buffer_size() < 20_000


@pytest.mark.parametrize("query", [*(q for q, _ in GUARDED.values()), *CORRECTED.values()])
def test_on_a_device(device, query):
    warnings_of(query, PARTS)
