"""The expressions that queries are made of. `<symbol>` stands for one of that symbol's lines.

The first line of a symbol ends the recursion. A line marked `!` gives a determined answer only if
the row order is determined, and one marked `$` takes too long on a large table. `{a|b}` is a
choice. Only the `rounded` symbols may depend on the order of float additions, and nothing is
computed from their results.
"""

from polars_spmd.common.polars_compat import IS_POLARS_1

_RULES = {
    "number": """
        <number column>
        (<number> {+|-} <number>)
        (<number> {* 2|+ 1|% 3|// 2})
        (<number> {+|-} <number scalar>)
        (<number scalar> + <number>)
        <number>.{abs()|fill_null(0)|clip(0, 3)|cast(pl.Float64)|cast(pl.Int16, strict=False)}
        <number>.fill_null(<number scalar>)
        <number>.fill_null(strategy='{min|max|zero}')
        pl.when(<boolean>).then(<number>).otherwise({<number>|<number scalar>|None|1})
        pl.{sum_horizontal|max_horizontal|coalesce}(<number>, <number>)
        (<number column> {+|*} pl.when(<boolean>).then(1).otherwise(2).{max()|max().over(<keys>)})
        <text column>.cast(pl.String).str.len_chars()
        <list column>.list.len()
        <number scalar>.over(<keys>)
        <number>.over(<keys>)
        <number column>.map_batches(lambda s: s + s, pl.self_dtype(), is_elementwise=True)
        <column>.map_elements(lambda _: 1, pl.Int8)
        <value>.rank('{min|max|dense|average}', descending=<flag>)
        # Polars breaks ties between nested values in no fixed order.
        !{<flat column>|<number>}.rank('ordinal', descending=<flag>)
        !<number>.cum_{sum|min|max}(reverse=<flag>)
        !<value>.cum_count(reverse=<flag>)
        !<number>.{diff()|diff(2)|diff(-1)|shift(<offset>)|shift(<offset>, fill_value=1)}
        !<number>.rolling_{sum|min|max|median}(<window>)
        !pl.int_range(pl.len())
        !<literal>
        !<value>.rle_id()
        !<number>.{shuffle(1)|shift(<boolean>.sum() % 3)|shift(fill_value=pl.len().clip(0, 9))}
        !<integer column>.cumulative_eval(pl.element().{first|last|count|max|n_unique}())
        <number column>.sort(nulls_last=<flag>).search_sorted(<number column>, '{left|right}')
        (<number> {+|-} {pl.Series([2])|pl.int_range(1, 2)|pl.repeat(1, pl.len())})
        !<number column>.{sum|max|cum_sum}().over(<literal>)
        !<number column>.{cum_sum()|shift()|first()}.over(<keys>, <order>)
        !<number column>.{cum_sum()|shift()|last()}.over(<order>)
    """,
    "boolean": """
        <column>.is_not_null()
        (<number> {>|<=|!=|>=} {0|1|2})
        (<number column> {>|<=|!=|==} {0|1|2})
        (<number> {>|<=|==|!=} <number>)
        (<number> {>=|<} <number scalar>)
        (<number column> {>=|<} <number column>.mean())
        (<boolean> {&|<or>|^} <boolean>)
        ((<boolean> & <boolean>) <or> (<boolean> & <boolean>))
        (~<boolean>)
        <boolean column>
        <value>.is_null()
        <comparison>
        <bounds>
        <integer column>.is_in({pl.Series([0, 1, 3])|pl.int_range(3)}.implode())
        !(<literal> {>|==} <number>)
        <number>.is_in([0, 1, 3])
        <number>.is_between(0, 5)
        <integer column>.is_in(<integer column>.implode(), nulls_equal=<flag>)
        <value>.{is_unique|is_duplicated}()
        <boolean>.{any|all}().over(<keys>)
        !<value>.is_{first|last}_distinct()
        !<number column>.peak_{min|max}()
    """,
    "value": """
        <column>
        <column>
        <number>
        <boolean>
        pl.struct(p=<value>, q=<value>)
        pl.concat_list(<number>, <number>)
        pl.when(<boolean>).then(<value>)
        <text column>.cast(pl.{String|Categorical})
        <time column>.dt.{date()|month()|truncate('1d')}
        <list column>.list.{first()|reverse()|eval(pl.element().is_null())}
        <struct column>.struct.field('p')
        <scalar>.over(<keys>)
        <finite column>.qcut({2|[0.25, 0.5]}, allow_duplicates=True).cast(pl.String)
        !pl.struct(p=<number column>).struct.with_fields(q=pl.field('p').{shift|max|cum_count}())
        <flat column>.fill_null(strategy='{min|max}')
        pl.int_ranges(<integer column> % 3)
        $<column>.sort().over(<column>, mapping_strategy='join')
        !<value>.shift(<offset>)
        !<value>.{forward|backward}_fill({|1|2})
        !<value>.cum_{min|max|sum}(reverse=<flag>)
        # Polars 1.44 declares another type for the product of 128-bit integers than it gives.
        !{<column>.diff|<number column>.cum_prod}().cast(pl.Int64, strict=False).is_null()
        !<value>.reverse()
        !<value>.sort(descending=<flag>, nulls_last=<flag>)
        !<column>.sort_by(<keys>, descending=<flag>, maintain_order=True)
        !<value>.over(<keys>)
    """,
    "number scalar": """
        <number column>.{sum|min|max}()
        <number>.{sum|min|max|nan_min|nan_max|median}()
        <number>.quantile({0.0|0.25|0.5|0.75|1.0}, '{linear|midpoint}')
        <number>.quantile({0.1|0.3|0.5|0.9}, '{nearest|lower|higher|equiprobable}')
        <number>.filter(<boolean>).{sum|min|max|len}()
        <boolean>.sum()
        pl.len()
        <value>.{count|null_count|n_unique|len}()
        <bag>.{count|n_unique|len}()
        (<number scalar> {+|-} {<number scalar>|1})
        <integer column>.bitwise_{and|or|xor}()
        <constants>.{sum|max|first|len|n_unique}()
        !<number>.{first|last}()
        # No ties: which of them Polars picks depends on whether it knows the column to be sorted.
        # So does whether it finds one in a group of nulls.
        !<number>.fill_null(0).rank('ordinal').arg_{min|max}()
    """,
    "scalar": """
        <flat column>.{min|max}()
        <number scalar>
        <number scalar>
        # Polars 1.44 has the extremes of nested values in one of its engines only.
        {<flat column>|<number>|<boolean>}.{min|max|sum}()
        <flat column>.{unique()|drop_nulls()|filter(<boolean>)}.{min|max}()
        <boolean>.{any|all}(ignore_nulls=<flag>)
        <column>.has_nulls()
        # An estimate is only compared with the count.
        <integer column>.pipe(lambda x: (x.approx_n_unique() + 9) / (x.n_unique() + 9)).round()
        !<flat column>.shift(0).is_sorted(descending=<flag>)
        !$<text column>.cast(pl.String).str.join('-', ignore_nulls=<flag>)
        <bag>.sort().{first|last}()
        $<bag>.sort().implode()
        <boolean>.bitwise_{and|or|xor}()
        pl.when(<number scalar> > 1).then(<scalar>)
        pl.struct(p=<scalar>, q=<scalar>)
        !<value>.{first|last}(ignore_nulls=<flag>)
        !<sequence>.{first|last}()
        !${<sequence>|<value>}.implode()
        # No nulls: with them, Polars' answer in a time window depends on the windows before it.
        !<column>.{min|max}_by(<number column>.fill_null(0).rank('ordinal'))
        !<value>.get({0|2|-1}, null_on_oob=True)
    """,
    # Of any length; the values are determined, their order is not.
    "bag": """
        <column>.drop_nulls()
        <value>.{unique|drop_nulls|mode}()
        <value>.filter(<boolean>)
        <number>.drop_nans()
        <value>.{top_k|bottom_k}({1|3})
        <column>.value_counts(name='n')
        <list column>.explode(empty_as_null=<flag>)
        <number>.pipe(lambda x: x.{top_k_by|bottom_k_by}(x, 3))
        <sequence>
    """,
    # Of any length, in a determined order.
    "sequence": """
        <column>.sort(descending=<flag>, nulls_last=<flag>)
        <bag>.sort(descending=<flag>, nulls_last=<flag>)
        <sequence>.{head(3)|tail(2)|slice(<offset>, 4)|reverse()|gather_every(2, 1)}
        <sequence>.{shift(<offset>)|cum_count()|is_null()|is_first_distinct()|forward_fill()}
        !<value>.{head(3)|tail(2)|slice(<offset>, 4)|gather_every(3)|drop_nulls()}
        !<value>.filter(<boolean>)
        !<value>.{unique(maintain_order=True)|unique_counts()|arg_unique()}
        <constants>
        pl.date_range(date(2024, 2, 27), date(2024, 3, 2))
        !<column>.gather(<constants>, null_on_oob=True)
        !$<value>.filter(<literal> > 0)
        !<boolean>.arg_true()
        !<value>.{rle()|sample(fraction=0.5, seed=1)}
        !<column>.sample(pl.len(), with_replacement=True, seed=2)
        !<number>.{extend_constant(1, 2)|head(pl.len() // 2)|reshape((-1, 1))}
        <finite column>.hist({bin_count=3|[0, 1, 3]}, include_breakpoint=<flag>)
        !<column>.gather({[0, 0]|[2, -1, 1]}, null_on_oob=True)
        !<number>.append({<number>|<number scalar>})
        !<list column>.explode(empty_as_null=<flag>)
    """,
    # As long as the table, but read from none of its columns.
    "literal": """
        pl.lit(pl.Series([row % 3 for row in range(<height>)], dtype=pl.Int64))
        (pl.int_range(<height>) {% 2|// 3 % 4})
        (pl.int_range(pl.len(), 0, -1) % 3)
        pl.repeat(1, {<height>|pl.len()})
    """,
    # Of a length of their own.
    "constants": """
        pl.lit(pl.Series({[2, 0, 1, 0]|[1]|[None, 3]}))
        pl.int_range({3|1|0|4, 0, -2})
        pl.repeat(2, 3)
    """,
    "rounded scalar": """
        <number column>.mean()
        <number>.{mean()|std()|var()|std(0)|var(2)}
        <boolean>.mean()
        <finite column>.{skew()|kurtosis()|abs().add(1).entropy()}
        pl.{cov|corr}(<finite column>, <finite column>)
        pl.corr(<finite column>, <finite column>, method='spearman')
        <number>.filter(<boolean>).mean()
        (<number>.sum() / pl.len())
        <number column>.clip(0, 2).product()
        <decimal column>.{mean|median|std}()
        <time column>.{mean|median}().dt.epoch('ms').cast(pl.Float64)
    """,
    "rounded": """
        (<number column> - <rounded scalar>)
        (<number> {-|+} <rounded scalar>)
        <rounded scalar>.over(<keys>)
        (<number> / 3)
        <number>.cast(pl.Float64).fill_null(strategy='mean')
        !<number>.rolling_mean(<window>)
        !<finite column>.interpolate('{linear|nearest}')
        !<finite column>.rolling_var(<window>)
        !pl.rolling_{cov|corr}(<finite column>, pl.int_range(pl.len()), window_size=4)
        !<number>.cast(pl.Float64).ewm_{mean|var|std}(<decay>, adjust=<flag>, min_samples={1|3})
        !<number>.cast(pl.Float64).ewm_sum(<decay>)
        !<number>.cast(pl.Float64).ewm_{mean|sum}_by(<times>, half_life='2i')
        !<number>.cast(pl.Float64).interpolate_by(<times>)
        !<finite column>.{pct_change()|clip(0, 2).cum_prod()}
    """,
    "key": """
        <column>
        <column>
        <integer column>
        <value>
        (<integer column> % 2)
        {pl.lit(1)|<number scalar>|<column>|<column>}
        !{<literal>|<column>}
    """,
    "keys": """
        <key>
        <key>
        <key>.alias('first key'), <key>.alias('second key')
    """,
    "selector": """
        cs.exclude('^rounded.*$')
        (cs.{integer()|string()|temporal()|numeric()|first()|last()} - cs.starts_with('rounded'))
        col(<name>, <name>)
        col('^k.*$')
    """,
    "many": """
        <selector>.is_null()
        <selector>.{n_unique()|null_count()|is_duplicated()|rank('min')}
        <selector>.{n_unique()|count()}.over(<keys>)
        pl.when(<boolean>).then(<selector>).name.keep()
        (cs.integer().exclude('^rounded.*$') - <number scalar>)
        <struct column>.struct.unnest()
        !<selector>.{shift(<offset>)|forward_fill()|first()|reverse()|cum_count()}
    """,
    # Flat, because Polars breaks ties between nested values in no fixed order.
    "order": "order_by=<flat column>, descending=<flag>, nulls_last=<flag>",
    "window": "{1|2|3|6}, min_samples={1|None}, center=<flag>",
    "decay": "alpha={0.5|0.05}, ignore_nulls=<flag>",
    "times": "{pl.int_range(pl.len())|<integer column>.fill_null(0).rank('ordinal')}",
    "offset": "{1|1|2|5|0|-1|-3|-30|30}",
    "flag": "{False|True}",
}

if not IS_POLARS_1:
    _RULES["number"] += """
        <number>.bin_{intervals|quantiles}({2|3}, labels=False, right_closed=<flag>)
        !<number>.bin_ranks({3|[0.25, 0.9]}, labels=False)
    """
    _RULES["number scalar"] += """
        <number>.quantile([0.5, 1.0]).list.first()
        $<number>.approx_quantile({0.0|0.3|1.0})
    """

RULES = {
    symbol: [line for line in map(str.strip, lines.splitlines()) if line and line[0] != "#"]
    for symbol, lines in _RULES.items()
}
