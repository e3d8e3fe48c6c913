"""An example of each operator, named as in the tables of `docs/reference/operators.md`."""

import warnings
from datetime import datetime, timedelta

import polars as pl
import polars.selectors as cs

import polars_spmd as spmd
from polars_spmd.common.polars_compat import IS_POLARS_1

c = pl.col

TABLE = pl.DataFrame(
    {
        "row": range(14),
        "k": ["b", "a", None, "b", "a", "c", None, "b", "c", "a", "b", "b", "d", "a"],
        "x": [5, None, 7, -1, 4, None, None, 9, 2, 0, 3, 9, None, 4],
        "y": [0.5, 2.0, -1.5, 8.0, None, 3.25, 1.0, 0.5, 7.0, 4.0, -2.0, 6.5, 1.5, 0.25],
        "t": [
            datetime(2026, 1, 1) + timedelta(hours=hours)
            for hours in (0, 1, 1, 5, 5, 5, 6, 30, 31, 33, 33, 70, 71, 72)
        ],
        "l": [[1, 2], [], None, [3], [4, None], [5], [], [6, 7], [8], [9], None, [1], [2], [3]],
    }
)


def select(*expressions):
    return lambda t: t.select(e.alias(f"out {at}") for at, e in enumerate(expressions))


def each(*expressions):
    """One query for each, since their lengths differ."""
    return [select(expression) for expression in expressions]


def in_row_order(query):
    return lambda t: query(t).sort(~cs.nested(), maintain_order=True)


def other(t):
    return t.filter(c("row") % 3 > 0).select("k", "t", "x", w=c("row") * 10)


def joins(*hows, **options):
    return [in_row_order(lambda t, how=how: t.join(other(t), how=how, **options)) for how in hows]


def terciles(values):
    with warnings.catch_warnings(action="ignore"):
        return values.qcut(3).cast(pl.String)


ALL_JOINS = ("inner", "left", "right", "full", "semi", "anti")

DISTRIBUTED = {
    "select": [select(c("x") * 2, c("k").str.to_uppercase(), c("l").list.eval(pl.element() + 1))],
    "with_columns": [
        lambda t: t.with_columns(cs.numeric() + 1, z=pl.sum_horizontal(cs.integer()), one=1),
        lambda t: t.with_columns((cs.numeric() - cs.numeric().mean()).name.suffix(" centred")),
        lambda t: t.with_columns(pl.struct(c("x").sum(), c("y").shift()).alias("s")),
        lambda t: t.with_columns(z=pl.Series(range(14)) + c("x")),
    ],
    "filter": [lambda t: t.filter(c("x") > 2, c("y") < c("y").max()), lambda t: t.drop_nulls()],
    "rename": [lambda t: t.rename({"x": "y", "y": "^x$"}).filter(c("y") > 0)],
    "explode": [
        lambda t: t.explode("l", empty_as_null=True),
        select(c("l").explode(empty_as_null=False)),
    ],
    "unnest": [lambda t: t.select(s=pl.struct("x", "k"), r="row").unnest("s").filter(c("r") > 3)],
    "match_to_schema": [
        lambda t: t.match_to_schema(
            {"x": pl.Int64, "z": pl.String}, missing_columns="insert", extra_columns="ignore"
        )
    ],
    "map_elements": [select(c("x").map_elements(int.bit_length, pl.Int64))],
    "map_batches(is_elementwise=True)": [
        select(c("x").map_batches(lambda s: s.abs(), pl.Int64, is_elementwise=True))
    ],
    "LazyFrame.map_batches(streamable=True)": [
        lambda t: t.map_batches(lambda d: d, streamable=True)
    ],
    "pipe_with_schema": [
        lambda t: t.pipe_with_schema(lambda lf, schema: lf.sort(*[*schema][2::-1]))
    ],
    "sum": [
        select(c("x").sum(), c("x").filter(c("y") > 1).sum(), c("x").unique().sum()),
        pl.LazyFrame.sum,
    ],
    "min": [select(c("k").min(), c("y").nan_min()), lambda t: t.drop("l").min()],
    "max": [select(c("t").max(), c("x").cum_sum().max())],
    "mean": [select(c("x").mean(), c("t").mean(), c("t").dt.date().mean()), pl.LazyFrame.mean],
    "std": [select((c("y") + 1e9).std()), pl.LazyFrame.std],
    "var": [select(c("x").var(0))],
    "count": [select(c("x").count(), c("x").null_count()), pl.LazyFrame.count],
    "len": [select(pl.len(), c("x").len())],
    "first": [select(c("x").first(), c("x").filter(c("row") > 4).first(ignore_nulls=True))],
    "last": [select(c("k").last(), c("x").filter(c("row") < 2).last())],
    "any": [select((c("x") > 8).any(), (c("x") > 9).any(ignore_nulls=False))],
    "all": [select((c("x") > -5).all(ignore_nulls=False))],
    "bitwise_xor": [select(c("row").bitwise_xor(), c("x").bitwise_or())],
    "product": [select(c("y").product())],
    "arg_min": [select(c("x").arg_min(), c("x").arg_max(), c("k").arg_max())],
    "min_by": [select(c("k").min_by("y"), c("row").max_by("y"))],
    "index_of": [select(c("x").index_of(9), c("k").index_of("z"), c("y").reverse().index_of(None))],
    "implode": [select(c("x").implode(), c("l").implode())],
    "n_unique": [select(c("k").n_unique(), c("x").n_unique())],
    "cov": [select(pl.cov("x", "y"))],
    "skew": [select(c("y").skew())],
    "kurtosis": [select(c("y").kurtosis())],
    "corr": [select(pl.corr("x", "y"), pl.corr("x", "y", method="spearman"))],
    "median": [select(c("x").median(), c("y").median(), c("t").median()), pl.LazyFrame.median],
    "quantile": [
        select(*(c("y").quantile(q, method) for q in (0, 0.3, 0.625, 1)))
        for method in ("nearest", "lower", "higher", "midpoint", "linear", "equiprobable")
    ],
    "is_in": [lambda t: t.filter(c("x").is_in(c("row").filter(c("y") > 3).implode()))],
    "group_by": [
        in_row_order(lambda t: t.group_by("k").agg(c("x").sum() / c("y").max(), n=pl.len())),
        lambda t: t.group_by(c("x") % 2, maintain_order=True).agg(c("x").max().alias("most")),
        lambda t: t.group_by("k", maintain_order=True).agg(pl.all().last(), m=c("y").median()),
        lambda t: t.group_by().agg("x", c("y").max(), pl.len()),
        in_row_order(lambda t: t.group_by("k").having(pl.len() > 2).agg(c("x").cum_sum())),
    ],
    "map_groups": [
        lambda t: t.group_by("k", maintain_order=True).map_groups(lambda g: g.tail(2), None)
    ],
    "pivot": [
        lambda t: t.pivot(
            "k", ["a", "b"], index="t", values="x", aggregate_function="sum", maintain_order=True
        )
    ],
    "unique": [
        *(
            lambda t, keep=keep: t.unique("x", keep=keep, maintain_order=True)
            for keep in ("first", "last", "none")
        ),
        select(c("k").unique(maintain_order=True)),
    ],
    "over": [
        select(c("x").sum().over("k"), c("x").shift().over("k", order_by="y"), c("row")),
        select(pl.when(c("x") > c("x").mean().over(c("row") % 2)).then(c("y").rank().over("k"))),
        select(c("x").cum_sum().over(order_by="y"), c("x").over(1, mapping_strategy="join")),
        select(c("x").over("k", mapping_strategy="explode")),
        lambda t: t.filter(pl.len().over("k") > 2).sort(c("y").max().over("k"), "row"),
    ],
    "is_duplicated": [select(c("x").is_duplicated(), c("x").is_unique())],
    "is_first_distinct": [select(c("k").is_first_distinct(), c("x").is_last_distinct())],
    "value_counts": [in_row_order(lambda t: t.select(c("k").value_counts()).unnest("k"))],
    "unique_counts": each(c("k").unique_counts(), c("k").arg_unique()),
    "mode": [select(c("x").mode().sort())],
    "join": [
        *joins(*ALL_JOINS, on="k"),
        *joins("right", "full", on=["k", "x"], coalesce=True, nulls_equal=True),
        *joins("inner", left_on=c("row") * 10, right_on="w", validate="1:1"),
        *(
            lambda t, order=order: t.join(other(t), on="k", how="full", maintain_order=order)
            for order in ("left_right", "right_left")
        ),
        lambda t: t.join(other(t), on="k", how="left", maintain_order="left_right"),
    ],
    'join(how="cross")': [
        *joins("cross"),
        lambda t: t.join(other(t), how="cross", maintain_order="left_right"),
    ],
    "join_where": [
        in_row_order(
            lambda t: t.join_where(other(t), c("x") < c("x_right"), c("k") == c("k_right"))
        )
    ],
    "join_asof": [
        lambda t, strategy=strategy, by=by: t.join_asof(
            other(t), on="t", by=by, strategy=strategy, check_sortedness=by is None
        )
        for strategy in ("backward", "forward", "nearest")
        for by in (None, "k")
    ],
    "merge_sorted": [
        lambda t: t.merge_sorted(t.with_columns(c("row") * 2 + 0), "row").select("row"),
    ],
    "sort": [
        lambda t: t.sort(c("x").abs(), "k", descending=[True, False], maintain_order=True),
        select(c("x").sort(descending=True), c("row").sort_by("y"), c("y").arg_sort()),
    ],
    "top_k": [lambda t: t.top_k(4, by=["y", "row"]).sort("row"), select(c("x").top_k(3).sort())],
    "rank": [
        select(*(c("x").rank(method, descending=down) for down in (False, True)))
        for method in ("average", "min", "max", "dense", "ordinal")
    ],
    "slice": [lambda t: t.slice(4, 7), lambda t: t.tail(9), select(c("x").head(8), c("y").tail(8))],
    "with_row_index": [lambda t: t.with_row_index(offset=3), select(pl.int_range(pl.len()))],
    "gather_every": [lambda t: t.gather_every(3, offset=2)],
    "arg_where": [select(pl.arg_where(c("x") > 3))],
    "gather": [
        select(c("k").gather([13, -1, 0, None, 5]), c("x").get(-3), c("k").get(c("x").arg_max())),
        select(c("row").gather(c("x") * 2, null_on_oob=True)),
        lambda t: t.gather([9, 2, 2]),
    ],
    "interpolate": [select(c("x").interpolate(), c("x").shift(9).interpolate("nearest"))],
    "repartition": [spmd.repartition, in_row_order(lambda t: spmd.repartition(t, "k"))],
    "map_partitions": [
        lambda t: spmd.map_partitions(t, lambda df, _: df.select("row"), schema={"row": pl.Int64})
    ],
    "str.to_datetime": [
        select(pl.when(c("row") > 4).then(c("t").dt.to_string("%d/%m/%Y %H:%M")).str.to_datetime())
    ],
    "reverse": [pl.LazyFrame.reverse],
    "concat": [
        lambda t: pl.concat([t, other(t), t.head(0)], how="diagonal"),
        lambda t: pl.concat([t.select("x"), t.select(x="y")], how="vertical_relaxed"),
        lambda t: pl.concat(
            [t.select("x"), t.reverse().select("y")], how="horizontal", strict=True
        ),
        lambda t: pl.concat([t.select("row", "x"), t.tail(4).select("row", "y")], how="align"),
        select(c("x").append(c("row"))),
    ],
    "unpivot": [
        in_row_order(lambda t: t.unpivot(["x", "y"], index="row")),
        lambda t: t.unpivot(cs.binary(), index="row"),
    ],
    "cum_sum": [
        select(c("x").cast(pl.Int8).cum_sum(reverse=back), c("y").cum_prod(reverse=back))
        for back in (False, True)
    ],
    "cum_min": [select(c("x").cum_min(), c("x").cum_max(), c("k").cum_count(reverse=True))],
    "fill_null": [
        select(*(c("x").fill_null(strategy=how) for how in ("forward", "backward", "mean", "min"))),
        select(c("x").forward_fill(1), c("x").backward_fill(1)),
    ],
    "shift": [select(c("k").shift(-7), c("x").shift(2, fill_value=0)), lambda t: t.shift(3)],
    "diff": [select(c("x").diff(2), c("y").pct_change(), c("y").peak_max())],
    "rolling_*": [
        select(c("y").rolling_max(4, center=True, min_samples=1), c("row").rolling_std(6))
    ],
    "rolling_*_by": [
        select(c("row").rolling_sum_by("t", "1d"), c("x").sum().rolling("t", period="5h"))
    ],
    "rolling": [
        lambda t: t.rolling("t", period="6h", offset="-2h").agg(c("x"), n=pl.len()),
        in_row_order(lambda t: t.rolling("t", period="30h", group_by="k").agg(c("x").sum())),
    ],
    "group_by_dynamic": [
        lambda t: t.group_by_dynamic("t", every="4h", period="7h", closed="both").agg("row"),
        lambda t: t.group_by_dynamic("t", every="5h", start_by="datapoint").agg("row"),
        in_row_order(lambda t: t.group_by_dynamic("t", every="1d", group_by="k").agg("row")),
    ],
    "entropy": [select(c("y").abs().entropy())],
    "is_sorted": [select(c("t").is_sorted(), c("x").is_sorted())],
    "str.join": [select(c("k").str.join("-"))],
    "approx_n_unique": [select(c("k").approx_n_unique())],
    "hist": [select(c("y").hist(bin_count=3, include_breakpoint=True))],
    "qcut": [select(terciles(c("y")))],
    "bin_*": [] if IS_POLARS_1 else [select(c("x").bin_ranks(3, labels=False))],
    "ewm_*": [select(c("y").ewm_mean(alpha=0.5), c("x").ewm_std(span=3, adjust=False))],
    "ewm_*_by": [select(c("y").ewm_mean_by("t", half_life="5h"))],
    "interpolate_by": [select(c("x").interpolate_by(c("row") * 5 % 14))],
    "rle": [lambda t: t.sort("t").select(c("t").rle())],
    "rle_id": [select(c("x").rle_id())],
    "cumulative_eval": [select(c("x").cumulative_eval(pl.element().sum()))],
    "search_sorted": each(c("row").search_sorted(5), c("row").search_sorted(c("x"))),
    "sample": [select(c("x").sample(5, seed=1), c("k").sample(5, seed=1))],
    "shuffle": [lambda t: t.select(pl.all().shuffle(1))],
    "reshape": [select(c("x").reshape((-1, 7)))],
}

FALLS_BACK = {
    "fold": [
        select(pl.fold(0, lambda total, more: total + more, ["x", "row"], return_dtype=pl.Int64))
    ],
    "to_physical": [select(c("k").cast(pl.Categorical).to_physical().n_unique())],
    "cumulative_eval": [select(c("x").cumulative_eval(pl.element().median()))],
    "map_batches": [select(c("x").map_batches(pl.Series.cum_sum, pl.Int64))],
    "LazyFrame.map_batches": [lambda t: t.map_batches(pl.DataFrame.reverse)],
    'rank("random", seed=...)': [select(c("x").rank("random", seed=1))],
}
