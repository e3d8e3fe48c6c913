"""An example of each of Polars' public expressions, as source text.

A word is one call, with `()` left out. Its first name is the function that it stands for.
"""

import inspect
import operator
import re
import warnings
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta

import polars as pl

from polars_spmd.common.polars_compat import IS_POLARS_1


def _column(values, dtype=None):
    """Twelve rows, of which the first is null."""
    return pl.Series([None, *(values * 11)[:11]], dtype=dtype)


_TIMES = [datetime(2026, 1, 30) + timedelta(hours=7 * at * at, seconds=at) for at in range(12)]
TABLE = pl.DataFrame(
    {
        "row": range(12),
        "k": [None, 1, 2, 1, 3, 2, 1, None, 3, 2, 1, 3],
        "t": _TIMES,
        "x": _column([5, 7, 2, 4, None, 9, 2, 1, 3, 8, 6]),
        "y": _column([0.5, 2.0, -1.5, 0.125, 3.25, None, 1.0, 0.75, 7.0, 4.0, -2.0]),
        "b": _column([True, False, True, None, True]),
        "s": _column(["ab c", "é,b", "", None, "bab", "a1", " B "]),
        "digits": _column(["12", "7", "-3"]),
        "day": _column(["02/03/2026", "2026-03-04", "05/06/2026"]),
        "clock": _column(["10:20", "11:30:40", "12:00"]),
        "json": _column(['{"p": 1}', '{"p": null}', '{"p": 3}']),
        "bytes": _column([b"ab", b"61", b"ff"]),
        "cat": _column(["zb", "a", "mb", None], pl.Categorical),
        "enum": _column(["a", "z", None], pl.Enum(["z", "a"])),
        "at": _column(_TIMES[::-1]),
        "zoned": _column(_TIMES).dt.replace_time_zone("Europe/Paris"),
        "span": _column([timedelta(days=2, seconds=5), timedelta(hours=-3), None]),
        "l": _column([[1, 2], [3, None], None, [5, 4], [2, 2]]),
        "ls": _column([["a", "b"], [], ["c"]]),
        "lb": _column([[True, False], [], [True]]),
        "a": _column([[1, 2], [4, None], None, [6, 5]], pl.Array(pl.Int64, 2)),
        "st": _column([{"p": 1, "q": "a"}, {"p": None, "q": "b"}, None, {"p": 4, "q": "a"}]),
    }
)

# By what stands before the call.
_DISTRIBUTED = {
    "x.": """
    abs add(1) alias("z") and_(3) append(row) arg_max arg_min arg_sort arg_unique backward_fill
    bin_intervals([2,5],labels=False) bitwise_and bitwise_count_ones bitwise_count_zeros
    bitwise_leading_ones bitwise_leading_zeros bitwise_or bitwise_trailing_ones
    bitwise_trailing_zeros bitwise_xor bottom_k(3).sort() cast(pl.String) clip(2,5) count cum_count
    cum_max cum_min cum_prod cum_sum cut([2,5]) diff(2) dot(row) drop_nulls eq(2) eq_missing(2)
    fill_null(0) fill_null(strategy="one") fill_null(strategy="mean") filter(b) first
    first(ignore_nulls=True) floordiv(2) forward_fill gather([1,0]) gather_every(2) ge(4) get(1)
    gt(4) has_nulls hash(1) head(7) implode index_of(2) interpolate is_between(2,5) is_duplicated
    is_empty is_first_distinct is_in([2,5]) is_in(row.implode()) is_last_distinct is_not_null
    is_null is_unique last le(4) len limit(7) lower_bound lt(4) max max_by(y) mean median min
    min_by(y) mod(3) mode().sort() mul(2) n_unique ne(2) ne_missing(2) neg null_count or_(8)
    map_batches(pl.Series.abs,pl.Int64,is_elementwise=True) map_elements(abs,pl.Int64) pct_change(1)
    peak_max peak_min pipe(abs) pow(2) product quantile(0.3) rank rechunk reinterpret(signed=False)
    repeat_by(2) replace([2,5],[0,1]) replace_strict([2,5],[0,1],default=7) reverse set_sorted
    shift(2) shift(-1,fill_value=0) shrink_dtype sign slice(2,7) sort sort_by(row%3,row) std sub(1)
    sum tail(7) to_physical top_k(3).sort() truediv(2) truncdiv(2) unique(maintain_order=True)
    unique_counts upper_bound value_counts().sort() var where(b) xor(1) over(row%2)
    approx_n_unique approx_quantile(0.5) bin_intervals(2,labels=False)
    bin_quantiles([0.5],labels=False) bin_ranks([0.5],labels=False) bottom_k_by(row,3).sort()
    cumulative_eval(it.sum()) diff(1,"drop") entropy extend_constant(1,2) hist([0,4,9])
    interpolate_by(t) is_sorted qcut(2,allow_duplicates=True) reshape((-1,1)) rle rle_id
    sample(2,seed=1) shuffle(1) top_k_by(row,3).sort()
    """,
    "x.sum().": 'over(pl.Series([0,1]*6)) over(pl.int_range(12).alias("r")%3)',
    "x.max().": 'rolling(t,period="9d")',
    "x.cum_sum().": "over(order_by=pl.Series([1,0]*6)) over(pl.lit(2).alias('c'))",
    "x.head(1).": "item",
    "row.": """
    kurtosis search_sorted(5) skew
    rolling_kurtosis(4) rolling_map(pl.Series.sum,2) rolling_max(2) rolling_mean(2)
    rolling_median(2) rolling_min(2) rolling_quantile(0.3) rolling_rank(2) rolling_skew(3)
    rolling_std(2) rolling_sum(2) rolling_var(2) rolling_max_by(t,"9d") rolling_mean_by(t,"9d")
    rolling_median_by(t,"9d") rolling_min_by(t,"9d") rolling_quantile_by(t,"9d",quantile=0.3)
    rolling_rank_by(t,"9d") rolling_std_by(t,"9d") rolling_sum_by(t,"9d") rolling_var_by(t,"9d")
    """,
    "y.": """
    arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil cos cosh cot cum_prod degrees drop_nans
    erf erfc exp fill_nan(0.0) floor is_close(0.5) is_finite is_infinite is_nan is_not_nan log(2)
    log10 log1p nan_max nan_min product radians round(1) round_sig_figs(1) sin sinh sqrt tan tanh
    truncate(1) x_log_y(2) ewm_mean(alpha=0.5) ewm_mean_by(t,half_life="1d") ewm_std(alpha=0.5)
    ewm_sum(alpha=0.5) ewm_sum_by(t,half_life="1d") ewm_var(alpha=0.5)
    """,
    "b.": "all any arg_true not_",
    "l.": "explode(empty_as_null=True) flatten",
    'pl.col("x","y").': 'exclude("y")',
    "a.arr.": """
    agg(it.sum()) arg_max arg_min contains(2) count_matches(2) dot(a) eval(it.rank())
    explode(empty_as_null=True) first get(1) head(1) last len max mean median min n_unique reverse
    shift(1) slice(1,1) sort std sum tail(1) to_list to_struct unique(maintain_order=True) var
    """,
    "a.cast(pl.Array(pl.Boolean,2)).arr.": "all any",
    "a.cast(pl.Array(pl.String,2)).arr.": 'join("-")',
    "bytes.bin.": """
    contains(b"a") decode("hex") encode("base64") ends_with(b"b") find(b"b") find_many([b"a",b"f"])
    get(1) head(1) reinterpret(dtype=pl.Int16) size slice(1,1) starts_with(b"a") tail(1)
    """,
    "cat.cat.": 'ends_with("b") len_bytes len_chars slice(1) starts_with("a")',
    "enum.cat.": "physical",
    "(x%2).cast(pl.UInt8).cat.": 'to(pl.Enum(["p","q"]))',
    "at.dt.": """
    add_business_days(2,roll="forward") cast_time_unit("ms") century combine(time(3)) date datetime
    day days_in_month epoch hour is_business_day(holidays=[date(2026,1,30)]) is_leap_year iso_year
    microsecond millennium millisecond minute month month_end month_start nanosecond offset_by("1d")
    ordinal_day quarter replace(day=2) replace_time_zone("UTC") round("1d") second strftime("%F")
    time timestamp to_string truncate("1d") week weekday with_time_unit("ns") year
    """,
    "zoned.dt.": 'base_utc_offset convert_time_zone("UTC") dst_offset',
    "span.dt.": """
    total_days total_hours total_microseconds total_milliseconds total_minutes total_nanoseconds
    total_seconds
    """,
    "x.ext.": 'storage to(pl.Extension("tests.unit",pl.Int64)).ext.storage()',
    "l.list.": """
    agg(it.sum()) arg_max arg_min concat(l) contains(2) count_matches(2) diff drop_nulls
    eval(it-it.mean()) eval(it.lower_bound()) explode(empty_as_null=True) filter(it>1) first
    gather([1,0]) gather_every(2) get(1) head(1) last len max mean median min n_unique reverse
    sample(1,seed=1) set_difference([2]) set_intersection([2]) set_symmetric_difference([2])
    set_union([2]) shift(1) slice(1,1) sort std sum tail(1) to_array(2) to_struct(fields=["p","q"])
    unique(maintain_order=True) var
    """,
    "l.list.head(1).list.": "item",
    "ls.list.": 'join("-")',
    "lb.list.": "all any",
    "pl.concat_list(pl.struct(key=row,value=s)).list.": "to_map",
    "pl.concat_list(pl.struct(key=row,value=s)).list.to_map().map.": """
    contains_key(1) entries get(1) keys len values
    """,
    "st.name.": """
    keep map(str.upper) map_fields(str.upper) prefix("a") prefix_fields("a") replace("s","z")
    strip_prefix("s") strip_suffix("t") suffix("a") suffix_fields("a") to_lowercase to_uppercase
    """,
    "s.str.": """
    contains("b") contains_any(["a","c"]) count_matches("b") decode("hex",strict=False)
    encode("hex") ends_with("b") escape_regex extract("(b)") extract_all("b") extract_groups("(b)")
    extract_many(["a","c"]) find("b") find_many(["a","c"]) head(1) len_bytes len_chars normalize
    pad_end(4) pad_start(4) replace("b","x") replace_all("b","x") replace_many(["a","c"],["x","y"])
    reverse slice(1,2) split("b") split_exact("b",1) splitn("b",2) starts_with("a") strip_chars("a")
    strip_chars_end("b") strip_chars_start("a") strip_prefix("a") strip_suffix("b") tail(1)
    to_lowercase to_titlecase to_uppercase zfill(4) explode concat join("-")
    """,
    "(x+64).str.": "from_code_point",
    "digits.str.": "to_decimal(scale=1) to_integer(base=10)",
    "day.str.": """
    strptime(pl.Date,"%F",strict=False) to_date(strict=False) to_datetime(strict=False)
    """,
    "clock.str.": "to_time(strict=False)",
    "json.str.": 'json_decode(pl.Struct({"p":pl.Int64})) json_path_match("$.p")',
    "st.struct.": """
    drop(["q"]) eval(pl.field("p")+1) field("p") json_encode rename_fields(["u","v"])
    with_fields(pl.field("p")+x) with_fields(pl.field("p").cum_sum()) with_fields(n=pl.len())
    with_fields(x.max())
    """,
    "pl.struct(x).struct.": "unnest",
    "pl.": """
    approx_n_unique("x") corr(x,y) corr(x,y,method="spearman") cov(x,y)
    dtype_of("x").default_value() rolling_corr(x,y,window_size=3) rolling_cov(x,y,window_size=3)
    struct_with_fields({"p":pl.Int8}).default_value()
    all("b") all_horizontal(b,x>2) any("b") any_horizontal(b,x>2) arange(0,5) arctan2(y,x)
    arctan2d(y,x) arg_sort_by(-row) arg_where(b) business_day_count(date(2026,1,1),at.dt.date())
    coalesce(x,0) col("x") concat_arr(x,row) concat_list(x,1) concat_str(s,x) count("x")
    cum_count("x") cum_sum("x") date(2026,x,1) date_diff(t,at,"day")
    date_range(date(2026,1,1),at.min().dt.date()) date_ranges(date(2026,1,30),at.dt.date(),"9d")
    datetime(2026,x,1) datetime_range(t.min(),t.max(),"9d") datetime_ranges(t,at,"9d")
    duration(days=x) exclude(TABLE.columns[1:]) first("x") format("{}-{}",s,x) from_epoch(x)
    head("x",7) implode("x") int_range(pl.len()) int_range(x.min(),x.max()) int_ranges(0,x)
    last("x") len linear_space(0,y.max(),3) linear_spaces(0,y,3) list(x,1) lit(1)
    lit(pl.Series(range(12))) map_batches([x,y],added,pl.Float64,is_elementwise=True) max("x")
    max_horizontal(x,4) mean("x") mean_horizontal(x,4) median("x") min("x") min_horizontal(x,4)
    n_unique("x") nth(3) ones(3) quantile("x",0.3) repeat(1,pl.len()) repeat(x.max(),3) row_index
    sql_expr("x+1") std("x") struct(x,s) sum("x") sum_horizontal(x,4) tail("x",7) time(x)
    time_range(time(1),time(4)) time_ranges(time(20),at.dt.time()) var("x") when(b).then(x)
    zeros(pl.len()) cum_sum_horizontal(x,row)
    """,
}

# Outside a group.
_FALLS_BACK = {
    "x.": """
    agg_groups().over(k,mapping_strategy="join") cumulative_eval(it.median()) inspect("")
    map_batches(pl.Series.cum_sum,pl.Int64) pipe_with_dtype(running_sum) rank("random",seed=1)
    """,
    "(row%2).": 'rolling_rank(5,"random",seed=1)',
    "enum.cat.": "get_categories",
    "pl.concat_list(day).list.": "eval(it.str.to_date(strict=False))",
    "pl.concat_list(cat).list.": "eval(it.to_physical())",
    "pl.": """
    cum_fold(0,add,[x,row]) cum_reduce(add,[x,row]) fold(0,add,[x,row],return_dtype=pl.Int64)
    groups("x").over(k,mapping_strategy="join") map_groups([x,y],added,pl.Float64)
    pipe_with_dtype([x],first_input) reduce(add,[x,row])
    """,
}

# They make no expression of their own, or stand only inside the examples above.
NOT_EXAMPLES = {
    "deserialize", "from_json", "register_plugin", "pl.element", "pl.field", "pl.self_dtype",
}  # fmt: skip

_NAMES = {
    **{name: pl.col(name) for name in TABLE.columns},
    **{"pl": pl, "it": pl.element(), "TABLE": TABLE, "date": date, "time": time},
    "add": operator.add,
    "added": lambda columns: columns[0] + columns[1],
    "first_input": lambda inputs: inputs[0][0],
    "running_sum": lambda values, _: values.cum_sum(),
}


@dataclass(frozen=True, eq=False)
class Example:
    text: str
    function: str
    expression: pl.Expr
    is_distributed: bool


def public_functions():
    """Such as `abs`, `str.len_chars` and `pl.struct`, from the installed Polars."""
    spaces = pl.Expr._accessors
    names = {name for name in dir(pl.Expr) if name not in spaces}
    for space in spaces - {"meta"}:  # That one describes an expression.
        names |= {f"{space}.{name}" for name in dir(getattr(pl.col("x"), space))}
    for name in pl.__all__:
        function = getattr(pl, name)
        returned = inspect.isfunction(function) and function.__annotations__.get("return")
        if name == "col" or re.search(r"Expr\b|When", str(returned)):
            names.add(f"pl.{name}")
    return {name for name in names if not name.rpartition(".")[2].startswith("_")}


def examples():
    """Those that the installed Polars has."""
    public = public_functions()
    for table in (_DISTRIBUTED, _FALLS_BACK):
        for before, calls in table.items():
            space = before.split(".")[-2]
            is_space = before == "pl." or (space.isalpha() and before.count(".") > 1)
            for call in calls.split():
                function = f"{space}." * is_space + call.partition("(")[0]
                if function in public:
                    text = before + call + "()" * ("(" not in call)
                    with warnings.catch_warnings(action="ignore"):
                        expression = eval(text, dict(_NAMES))
                    is_fold = IS_POLARS_1 and function == "pl.cum_sum_horizontal"
                    yield Example(text, function, expression, table is _DISTRIBUTED and not is_fold)
