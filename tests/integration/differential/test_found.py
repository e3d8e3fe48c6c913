"""Faults that generated queries have found, each with its right answer."""

from datetime import date

import polars as pl
import polars.selectors as cs
import pytest

from polars_spmd.streaming.memory.tables import MemoryTable
from polars_spmd.streaming.out_of_core.key_ranges import Ranges, SortKey, sample_keys
from tests.support.ranks import check, cut, on_ranks

c = pl.col


def test_a_slice_without_a_length_runs_to_the_end():
    table = cut(pl.DataFrame({"x": range(5)}), 1, 2)
    assert check(lambda rows: rows.slice(2), table)["x"].to_list() == [2, 3, 4]


@pytest.mark.parametrize(("low", "high"), [("a", "b"), (date(2024, 1, 1), date(2024, 2, 1))])
def test_nulls_of_any_ordered_type_are_filled_with_the_smallest_value(low, high):
    table = cut(pl.DataFrame({"x": [None, high, low]}), 1, 1)
    result = check(lambda rows: rows.select(pl.col("x").fill_null(strategy="min")), table)
    assert result["x"].to_list() == [low, high, low]


def test_name_keep_after_a_selector_under_when():
    table = cut(pl.DataFrame({"keep": [True, False, True], "x": [1, 2, 3]}), 1, 1)
    result = check(lambda rows: rows.select(pl.when("keep").then(cs.integer()).name.keep()), table)
    assert result.to_dict(as_series=False) == {"x": [1, None, 3]}


def test_concat_takes_a_column_of_the_type_null():
    numbers, nulls = (cut(pl.DataFrame({"x": values}), 1, 0) for values in ([1, 2], [None]))
    assert check(lambda *tables: pl.concat(tables), numbers, nulls)["x"].to_list() == [1, 2, None]


def test_reverse_keeps_the_type_of_lists_that_are_all_null_on_one_rank():
    table = cut(pl.DataFrame({"x": [[1], None, [2]]}), 1, 1)
    result = check(lambda rows: rows.reverse(), table, local_engine="in-memory")
    assert result["x"].to_list() == [[2], None, [1]]


def test_rolling_by_time_over_values_that_were_reordered():
    table = cut(pl.DataFrame({"t": [1, 2, 3], "x": [1, 2, 4]}), 1, 1)
    total = pl.col("x").reverse().rolling_sum_by("t", "2i")
    assert check(lambda rows: rows.with_columns(total), table)["x"].to_list() == [4, 6, 3]


def test_a_full_join_merges_keys_of_two_types_into_one_that_holds_both():
    left = cut(pl.DataFrame({"k": [1, 300]}, {"k": pl.UInt32}), 1, 0)
    right = cut(pl.DataFrame({"k": [-1, 1]}, {"k": pl.Int8}), 0, 1)
    result = check(lambda a, b: a.join(b, "k", "full", coalesce=True).sort("k"), left, right)
    assert result["k"].to_list() == [-1, 1, 300]


def test_a_filter_still_guards_a_strict_cast_after_it_has_moved_into_a_concat():
    def query(rows):
        positive = pl.concat([rows, rows]).filter(pl.col("k") >= 0)
        return positive.filter(pl.col("k").cast(pl.UInt8) != 1)

    assert check(query, cut(pl.DataFrame({"k": [-1, 1, 2]}), 1, 1))["k"].to_list() == [2, 2]


def test_counting_a_slice_of_an_unpivot_on_one_rank_heeds_the_offset():
    table = [pl.DataFrame({"a": range(7), "b": range(7)})]
    assert check(lambda rows: rows.unpivot().slice(1, 4).select(pl.len()), table).item() == 4


def test_a_join_carries_arrays_although_one_rank_finds_no_match():
    keys = cut(pl.DataFrame({"k": [1, 8, 9]}), 1, 1)
    arrays = pl.DataFrame({"k": [1, 2], "a": [[1], [2]]}).cast({"a": pl.Array(pl.Int8, 1)})
    result = check(lambda a, b: a.join(b, "k"), keys, cut(arrays, 1, 1), local_engine="in-memory")
    assert result.rows() == [(1, [1])]


def test_top_k_over_a_constant_column_that_has_no_rows_on_some_ranks():
    def query(numbers, others):
        return pl.concat([numbers, others], how="diagonal").select(pl.col("x").bottom_k(2).sort())

    numbers, others = cut(pl.DataFrame({"x": range(9)}), 3, 3), cut(pl.DataFrame({"y": [1]}), 0, 0)
    assert check(query, numbers, others)["x"].to_list() == [0, 1]


@pytest.mark.parametrize("step", [lambda rows: rows.group_by("k").agg(), pl.LazyFrame.unique])
def test_lists_of_categories_as_keys_when_a_rank_has_one_row(step):
    table = pl.DataFrame({"k": [["a"], ["b"], ["a"]]}, {"k": pl.List(pl.Categorical)})
    assert sorted(check(step, cut(table, 1, 1), ordered=False)["k"].to_list()) == [["a"], ["b"]]


def test_structs_of_categories_as_keys_when_they_lie_in_several_chunks():
    schema = {"k": pl.Struct({"name": pl.Categorical})}
    chunks = [pl.DataFrame({"k": keys}, schema) for keys in ([{"name": "a"}] * 2, [None])]
    table = [pl.concat(chunks, rechunk=False), chunks[0].clear()]
    result = check(
        lambda rows: rows.select(pl.col("k").is_unique()), table, local_engine="in-memory"
    )
    assert result["k"].to_list() == [False, False, True]


def test_equal_values_of_the_whole_table_keep_their_own_types():
    schema = {"k": pl.Int64, "a": pl.Int32, "b": pl.Date}
    table = cut(pl.DataFrame({"k": [1, 2], "a": [None] * 2, "b": [None] * 2}, schema), 1, 0)
    result = check(lambda rows: rows.with_columns(pl.col("a", "b").min()), table)
    assert result.schema == schema


@pytest.mark.parametrize("local_engine", ["streaming", "in-memory"])
def test_a_cross_join_compares_null_structs_whichever_side_is_shorter(local_engine):
    table = pl.DataFrame({"w": [{"p": 1}, None, {"p": 2}, None, {"p": 1}]})
    query = table.lazy().join(table.lazy(), how="cross").filter(c("w") != c("w_right"))
    results = on_ranks(lambda engine: query.collect(engine=engine), local_engine=local_engine)
    assert results[0].height == 4


def test_a_sort_does_not_trust_a_sorted_flag():
    table = pl.DataFrame({"t": [5, 1, 4, 2, 6, 0] * 3}).with_columns(c("t").set_sorted())
    ranges = Ranges(
        sample_keys(MemoryTable(table), [SortKey("t")], 18), [SortKey("t")], 2, splits_ties=False
    )
    assert ranges(table).to_list() == [1, 0, 1, 0, 1, 0] * 3


def test_null_keys_do_not_fail_validation_on_a_rank_where_their_side_is_shorter():
    left = cut(pl.DataFrame({"a": [None] * 9 + [1], "b": 1}), 3, 3)
    right = cut(pl.DataFrame({"a": [None, None, *range(20)], "b": 1}), 8, 8)
    check(
        lambda a, b: a.join(b, on=["a", "b"], how="full", validate="m:1"),
        left,
        right,
        ordered=False,
    )


def test_an_outer_join_where_carries_arrays_although_one_rank_finds_no_match():
    table = pl.DataFrame({"k": range(8), "w": [[1, 2]] * 8}).cast({"w": pl.Array(pl.Int32, 2)})
    check(
        lambda a, b: a.join_where(b, c("k") < c("k_right"), how="right"),
        cut(table, 4, 0),
        cut(table.with_columns(k=pl.when(c("k") < 4).then("k")), 4, 0),
        ordered=False,
    )


def test_join_where_compares_text_with_an_enum_as_text():
    text = cut(pl.DataFrame({"s": ["a", "b"]}), 1, 0)
    enum = cut(pl.DataFrame({"e": ["a", "b"]}, {"e": pl.Enum(["b", "a"])}), 0, 1)
    result = check(lambda a, b: a.join_where(b, pl.col("s") < pl.col("e")), text, enum)
    assert result.rows() == [("a", "b")]


def test_a_filter_that_moves_into_a_scan_of_128_bit_integers(tmp_path):
    pl.DataFrame({"k": [1, 2, 2, 3], "wide": 2**100}).write_parquet(tmp_path / "table")
    query = pl.scan_parquet(tmp_path / "table").unique(["k", "wide"], keep="none").drop_nulls()
    results = on_ranks(lambda engine: query.filter(c("k") > 1).collect(engine=engine))
    assert results[0].rows() == [(3, 2**100)]


def test_a_filtered_aggregation_keeps_its_groups_on_every_run():
    """Polars 1.44's streaming engine gets this wrong about once in thirty runs."""
    table = pl.LazyFrame({"k": [None, None, 1, 3, None] * 2, "t": [6, 5, 11, 6, 20] * 2})
    filtered = c("t").filter(c("k").is_not_null()).len()
    query = table.group_by("t", "k").agg(n=filtered, low=c("t").unique().min()).select("n")
    (results,) = on_ranks(lambda engine: [query.collect(engine=engine) for _ in range(150)], 1)
    assert {tuple(each["n"].sort()) for each in results} == {(0, 0, 0, 2, 2)}


@pytest.mark.parametrize("how", ["left", "full"])
def test_unmatched_rows_of_an_ordered_join_keep_their_order_on_one_rank(how):
    left, right = pl.DataFrame({"k": [7, 3, 9, 1, 8, 2, 6] * 3}), pl.DataFrame({"k": [1] * 30})
    query = left.lazy().join(right.lazy(), on="k", how=how, maintain_order="right_left")
    (result,) = on_ranks(lambda engine: query.collect(engine=engine), 1)
    assert result["k"].tail(18).to_list() == [7, 3, 9, 8, 2, 6] * 3


@pytest.mark.parametrize("wrap", [lambda value: value, pl.struct])
def test_the_minimum_of_no_enum_values_can_be_sent(wrap, tmp_path):
    table = pl.DataFrame({"v": ["b", "a", "b"]}, schema={"v": pl.Enum(["b", "a"])})
    table.write_parquet(tmp_path / "table", row_group_size=2)
    query = pl.scan_parquet(tmp_path / "table").select(wrap(c("v").min()))
    results = on_ranks(lambda engine: query.collect(engine=engine), 5, "stealing")
    assert results[0].equals(query.collect())


@pytest.mark.parametrize("how", ["inner", "left", "right", "semi", "anti"])
def test_a_join_carries_arrays_in_several_chunks_although_one_rank_finds_no_match(how):
    array = pl.Array(pl.Int8, 1)
    rows = pl.DataFrame({"k": [1, 2, 8, 9], "a": [[1], None, [None], [4]]}).cast({"a": array})
    table = cut(rows.with_columns(s=pl.struct("a")), 2, 1)

    def query(arrays, keys):
        return pl.concat([arrays, arrays]).join(keys, "k", how)

    keys = cut(pl.DataFrame({"k": [1, 2]}), 1, 1)
    options = {"strategies": ("all-gather", "shuffle"), "local_engine": "in-memory"}
    check(query, table, keys, ordered=False, **options)


def test_xor_of_booleans_that_are_equal_on_all_ranks():
    query = pl.LazyFrame(
        {"b": [True] * 3, "none": [None] * 3}, {"b": pl.Boolean, "none": pl.Boolean}
    )
    query = query.select(pl.all().bitwise_xor())
    assert on_ranks(lambda engine: query.collect(engine=engine))[0].rows() == [(True, None)]


def test_xor_of_the_booleans_in_an_empty_window():
    def query(rows):
        return rows.rolling("x", period="3i", offset="1i").agg(
            (c("x") > 0).bitwise_xor().alias("b")
        )

    table = cut(pl.DataFrame({"x": [1, 1, 10, 10, 11]}), 2, 0)
    assert check(query, table)["b"].to_list() == [False] * 5


def test_a_part_made_of_plain_numbers_takes_the_type_of_the_column_beside_it():
    schema = {"u": pl.UInt8, "f": pl.Float32}
    table = cut(pl.DataFrame({"u": [0, None, 2], "f": [0.1, 2, 3]}, schema), 1, 1)
    choice = pl.when(c("f") > 1).then(1).otherwise(2)
    parts = [pl.repeat(1, pl.len()), choice.sum(), choice.shift(), choice.max().over("u")]
    uses = [c("u").sub, c("f").mul, c("u").fill_null, pl.when(c("f") > 2).then("u").otherwise]
    values = [use(part) for part in parts for use in uses]
    values.append(c("f") == pl.when(c("f") > 1).then(0.1).max())
    result = check(lambda rows: rows.select(e.alias(str(n)) for n, e in enumerate(values)), table)
    assert set(result.dtypes) == {pl.UInt8, pl.Float32, pl.Boolean}


def test_a_null_struct_and_a_struct_of_nulls_are_duplicates_where_polars_says_so():
    values = [None, {"p": None, "*": None}, {"p": 1, "*": None}, {"p": 2, "*": 2}]
    table = cut(pl.DataFrame({"w": values}), 1, 1)
    tests = {"a": c("w").is_duplicated(), "b": c("w").is_unique(), "c": c("w").is_first_distinct()}
    check(lambda rows: rows.select(**tests), table)


@pytest.mark.parametrize("zone", ["UTC", None])
@pytest.mark.parametrize("coalesce", [False, True])
def test_an_asof_join_by_times_in_two_zones(zone, coalesce):
    rows = pl.DataFrame({"by": [1, 2, 3, 1], "on": range(4)})
    left = rows.cast({"by": pl.Datetime("ns", "Europe/Berlin")})
    right = rows.cast({"by": pl.Datetime("ns", zone)}).with_columns(v="on")

    def query(left, right):
        return left.join_asof(right, on="on", by="by", coalesce=coalesce, check_sortedness=False)

    assert check(query, cut(left, 1, 1), cut(right, 3, 0))["v"].to_list() == [0, 1, 2, 3]


def test_decimals_of_another_scale_are_stacked_as_polars_does():
    narrow, wide = (
        cut(pl.DataFrame({"d": ["1.25", last]}).cast(dtype), 1, 0)
        for dtype, last in [(pl.Decimal(4, 2), "2"), (pl.Decimal(38, 4), "1.2345")]
    )
    result = check(lambda *tables: pl.concat(tables), narrow, wide)
    assert result["d"].cast(pl.String).to_list() == ["1.25", "2.00", "1.25", "1.23"]


def test_a_join_with_a_scan_whose_files_are_all_ruled_out(tmp_path):
    pl.DataFrame({"id": range(40), "part": [1, 2] * 20}).write_parquet(
        tmp_path, partition_by="part"
    )
    table = pl.scan_parquet(tmp_path)
    query = table.filter(c("part") < 0).join(table, on="id", how="semi")
    assert check(lambda: query, strategies=["by range"]).shape == (0, 2)


def test_a_list_s_elements_keep_their_order_although_its_row_has_none():
    table = cut(pl.DataFrame({"l": [[9, 0, 7, 3, 5, 1]] * 3}), 1, 1)

    def query(rows):
        elements = rows.unique().explode("l", empty_as_null=True)
        return elements.group_by("l", maintain_order=True).len()

    assert check(query, table)["l"].to_list() == [9, 0, 7, 3, 5, 1]
