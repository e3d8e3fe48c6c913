"""Steps on one table. Each says how much of its result's order Polars guarantees."""

import polars as pl

from tests.integration.differential.frames import ORDERED, UNORDERED, Frame, Order, Unfit, pick
from tests.integration.differential.query import Query


def outputs(query: Query, symbols: list[str], taken: list[str] | None = None) -> str:
    """A template for a few named expressions, some of which replace a column of `taken`."""
    named = {}
    for symbol in query.random.choices(symbols, k=query.random.choice([1, 1, 2, 3])):
        name = query.new_name(rounded="rounded" in symbol)
        if taken and "rounded" not in symbol and query.random.random() < 0.3:
            name = query.random.choice(taken)
        named[name] = f"{symbol}.alias({name!r})"
    return ", ".join(named.values())


def some(query: Query, names: list[str], most: int) -> list[str]:
    if not names:
        raise Unfit
    return query.random.sample(names, query.random.randint(1, min(most, len(names))))


def small(frame: Frame) -> Frame:
    if frame.is_large:
        raise Unfit
    return frame


def with_columns(query: Query, frame: Frame) -> Frame:
    symbols = ["<number>", "<value>", "<value>", "<scalar>", "<rounded>", "pl.lit(1)"]
    return query.then(frame, f"with_columns({outputs(query, symbols, frame.exact)})")


def select(query: Query, frame: Frame) -> Frame:
    symbols = ["<number>", "<value>", "<scalar>", "<rounded>"]
    return query.then(frame, f"select(<column>, {outputs(query, symbols)})")


def reduce(query: Query, frame: Frame) -> Frame:
    values = outputs(query, ["<scalar>", "<scalar>", "<rounded scalar>"])
    return query.then(frame, f"select({values})")


def select_own_length(query: Query, frame: Frame) -> Frame:
    if query.random.random() < 0.3:
        return query.then(frame, "select(k=<bag>)", UNORDERED)
    return query.then(frame, "select(k=<sequence>{||, x=<scalar>|, x=<sequence>})", ORDERED)


def selectors(query: Query, frame: Frame) -> Frame:
    suffixed = f"with_columns(<many>.name.suffix('_{query.new_name()}'))"
    choices = ["select(<many>)", "with_columns(<many>)", suffixed]
    choices.append("filter(pl.{any|all}_horizontal(<selector>.is_not_null()))")
    return query.then(frame, query.random.choice(choices))


def project(query: Query, frame: Frame) -> Frame:
    kept = some(query, frame.rows.columns, 4)
    name, other = pick(query.random, frame), pick(query.random, frame)
    swap = f"rename(dict([{(name, other)}, {(other, name)}]))"
    choices = [f"select({kept})", f"select({kept})", f"drop({name!r})", swap, "select(pl.len())"]
    return query.then(frame, query.random.choice(choices))


def filter_rows(query: Query, frame: Frame) -> Frame:
    template = query.random.choices(
        [
            "{filter|filter|filter|remove}(<boolean>{||, <boolean>})",
            # These are the kind that the optimiser moves.
            "filter(<number column> {>|<=|!=} {0|1|2})",
            "{drop_nulls(<name>)|filter(<column>.is_null())}",
            # The cast fails if it overtakes the filter.
            "filter(col('k') >= 0).filter(col('k').cast(pl.UInt64) != 1)",
        ],
        weights=[8, 4, 3, 1],
    )[0]
    return query.then(frame, template)


def whole_frame(query: Query, frame: Frame) -> Frame:
    numbers = query.then(frame, f"select({some(query, frame.exact, 3)})")
    methods = "{min()|max()|sum()|count()|null_count()|fill_nan(1)|fill_null(0)|drop_nulls()}"
    return query.then(numbers, methods)


def slice_rows(query: Query, frame: Frame) -> Frame:
    length = query.random.randrange(9)
    methods = f"head({length})|tail({length})|slice(<offset>, {length})|slice(<offset>)"
    if not frame.order.total and query.random.random() < 0.3:  # Only the count is determined.
        return query.then(frame, f"{{{methods}}}.select(pl.len())")
    return query.then(query.in_order(frame), f"{{{methods}|gather_every(2)|last()}}")


def by_position(query: Query, frame: Frame) -> Frame:
    index = f"with_row_index({query.new_name()!r}, {{0|5}})"
    method = query.random.choice([index, index, "reverse()", "shift(<offset>)"])
    return query.then(query.in_order(frame), method)


def sort(query: Query, frame: Frame) -> Frame:
    names = some(query, frame.exact, 3)
    flags = f"[{', '.join('<flag>' for _ in names)}]"
    options = f"descending={flags}, nulls_last={{<flag>|{flags}}}"
    if frame.order.total and query.random.random() < 0.5:
        keys = query.random.choice([str(names), f"[{', '.join('<key>' for _ in names)}]"])
        return query.then(frame, f"sort({keys}, {options}, maintain_order=True)")
    has_ties = frame.rows.select(names).is_duplicated().any()
    order = Order(total=False, by=tuple(names)) if has_ties else ORDERED
    return query.then(frame, f"sort({names}, {options})", order)


def claim_sorted(query: Query, frame: Frame) -> Frame:
    """A `set_sorted` that is true where it stands."""
    name = pick(query.random, frame, "flat")
    flags = {each: query.random.random() < 0.3 for each in ("descending", "nulls_last")}
    options = ", ".join(f"{flag}={value}" for flag, value in flags.items())
    if not (frame.order.total and frame.rows[name].is_sorted(**flags)):
        order = frame.order if frame.order.total else Order(total=False, by=(name,))
        frame = query.then(frame, f"sort({name!r}, {options}, maintain_order={order.total})", order)
    claims = [
        f"set_sorted({name!r}, {options})",
        f"with_columns(col({name!r}).set_sorted({options}))",
    ]
    return query.then(frame, query.random.choice(claims), frame.order)


def top_k(query: Query, frame: Frame) -> Frame:
    names = some(query, frame.exact, 3)
    if frame.rows.select(names).is_duplicated().any():  # Which of the tied rows is not determined.
        frame = query.then(frame, f"select({names})")
    if query.random.random() < 0.5:
        method = f"{{top_k|bottom_k}}({{1|3|6}}, by={names}, reverse=<flag>)"
        return query.then(frame, method, UNORDERED)
    ordering = f"sort({names}, descending=<flag>, nulls_last=<flag>)"
    return query.then(frame, ordering + ".{head(4)|slice(2, 3)|tail(3)}", ORDERED)


def unique(query: Query, frame: Frame) -> Frame:
    names = some(query, frame.exact, 2)
    keep = query.random.choice(["first", "last", "none", "any"])
    if keep == "any" or (keep != "none" and not frame.order.total):
        return query.then(frame, f"select({names}).unique(keep={keep!r})", UNORDERED)
    maintain_order, order = maintained(query, frame)
    return query.then(frame, f"unique({names}, keep={keep!r}, {maintain_order})", order)


def maintained(query: Query, frame: Frame) -> tuple[str, Order]:
    maintains = query.random.random() < 0.5
    return f"maintain_order={maintains}", Order(maintains and frame.order.total)


def aggregations(query: Query, frame: Frame) -> str:
    symbols = ["<scalar>", "<scalar>", "<number scalar>", "<rounded scalar>", "<sequence>"]
    return outputs(query, symbols + ["<value>"] * frame.order.total)


def group_by(query: Query, frame: Frame) -> Frame:
    maintain_order, order = maintained(query, frame)
    keys = query.random.choice(["<keys>", str(some(query, frame.exact, 2))])
    if frame.rows.is_empty():  # There Polars makes one group of an aggregate key, out of no rows.
        keys = "<name>"
    having = "{||||.having(<number scalar> > 1)}"
    values = f"agg({aggregations(query, frame)})"
    if query.random.random() < 0.15:
        values = "{len()|agg()|agg(<selector>.n_unique())|agg(<selector>.count().name.suffix('_'))}"
    if "order_by" in (values := query.expand(frame, values)):
        # Polars breaks such a window's ties one way under a scalar key, and another under a column.
        keys = str(some(query, frame.exact, 2))
    return query.then(frame, f"group_by({keys}, {maintain_order}){having}.{values}", order)


def map_groups(query: Query, frame: Frame) -> Frame:
    frame = query.in_order(small(frame))
    maintain_order, order = maintained(query, frame)
    # Not `reverse`: it changes the type of a list column of nulls, and so breaks the schema given.
    function = "lambda group: group.{head(2)|tail(1)|gather_every(2)|slice(1)}"
    groups = f"group_by({some(query, frame.exact, 2)}, {maintain_order})"
    if frame.rows.is_empty():  # Polars refuses that.
        raise Unfit
    return query.then(frame, f"{groups}.map_groups({function}, {frame}.collect_schema())", order)


def map_batches(query: Query, frame: Frame) -> Frame:
    return query.then(frame, "map_batches(lambda rows: rows.clone(), streamable=True)")


def repartition(query: Query, frame: Frame) -> Frame:
    if query.random.random() < 0.3:
        return query.then(frame, "pipe(spmd.repartition)")
    keys = some(query, frame.exact, 2)
    return query.then(frame, f"pipe(spmd.repartition, {{{keys}|{keys}|<key>|to=0}})", UNORDERED)


def map_partitions(query: Query, frame: Frame) -> Frame:
    arguments = f"lambda rows, _: rows, schema={frame}.collect_schema()"
    return query.then(frame, f"pipe(spmd.map_partitions, {arguments})")


def execute(query: Query, frame: Frame) -> Frame:
    """Later steps rely on the partitioning and order that it remembers."""
    return query.then(frame, "execute().lazy()")


def explode(query: Query, frame: Frame) -> Frame:
    return query.then(frame, "explode(<list name>, empty_as_null=<flag>, keep_nulls=<flag>)")


def unnest(query: Query, frame: Frame) -> Frame:
    return query.then(frame, "unnest(<struct name>{|, separator='_'})")


def unpivot(query: Query, frame: Frame) -> Frame:
    on = some(query, frame.names(query.random.choice(["number", "text"])), 3)
    index = [name for name in some(query, frame.exact, 2) if name not in on]
    names = f"variable_name={query.new_name()!r}, value_name={query.new_name()!r}"
    # The streaming engine unpivots batch by batch, so the order is not guaranteed.
    return query.then(frame, f"unpivot({on}, index={index}, {names})", UNORDERED)


def pivot(query: Query, frame: Frame) -> Frame:
    maintain_order, order = maintained(query, frame)
    function = "{sum|min|max|len|first|last}" if frame.order.total else "{sum|min|max|len}"
    arguments = f"index={some(query, frame.exact, 2)}, values=<number name>, {maintain_order}"
    method = f"pivot(<integer name>, [0, 1, 3], {arguments}, aggregate_function='{function}')"
    return query.then(frame, method, order)


def sorted_by(query: Query, frame: Frame, name: str, *, keep_nulls: bool = False) -> Frame:
    cleaning = "" if keep_nulls else f"drop_nulls({name!r})."
    return query.then(query.in_order(frame), f"{cleaning}sort({name!r}, maintain_order=True)")


def spans(frame: Frame, index: str) -> str:
    if frame.rows[index].dtype.is_integer():
        return "{1i|2i|3i|7i}"
    return "{1d|2d|1w|1mo}" if frame.rows[index].dtype == pl.Date else "{5h|12h|1d|3d|1mo}"


def time_windows(query: Query, frame: Frame) -> Frame:
    index = pick(query.random, small(frame), "index")
    frame, span = sorted_by(query, frame, index), spans(frame, index)
    if pl.__version__.startswith("1."):  # There a NaN can spill into the next window's maximum.
        frame = query.then(frame, "fill_nan(0)")
    options = f"period='{span}', closed='{{left|right|both|none}}'"
    if query.random.random() < 0.4:
        options += f", offset='{{|-}}{span}'"
    # With keys, only the order within each key is guaranteed.
    order = query.random.choice([ORDERED, UNORDERED])
    options += "" if order.total else ", group_by=<name>"
    method = f"rolling({index!r}, {options})"
    if query.random.random() < 0.5:
        more = "label='{left|right|datapoint}', include_boundaries=<flag>"
        # With keys, Polars 1.44 has windows from a data point that depend on the other keys' rows.
        is_plain = "mo" not in span and (order.total or not pl.__version__.startswith("1."))
        start = ", start_by='{window|datapoint}'" if is_plain else ""
        method = f"group_by_dynamic({index!r}, every='{span}', {options}, {more}{start})"
    values = outputs(query, ["<number column>.{sum|max|first}()", "<column>", "<scalar>"])
    return query.then(frame, f"{method}.agg({values})", order)


def rolling_by(query: Query, frame: Frame) -> Frame:
    index = pick(query.random, small(frame), "index")
    span = spans(frame, index)
    if query.random.random() < 0.3:  # These functions do not need a sorted index.
        value = f"<number>.rolling_{{sum|min|max}}_by({index!r}, '{span}')"
        return query.then(frame, f"with_columns({query.new_name()}={value})")
    frame = sorted_by(query, frame, index)
    closed = "closed='{left|right|both|none}'"
    value = query.random.choice(
        [
            f"<number>.rolling_{{sum|min|max}}_by({index!r}, '{span}', {closed})",
            f"<number column>.{{sum|last|len}}().rolling({index!r}, period='{span}', {closed})",
        ]
    )
    return query.then(frame, f"with_columns({query.new_name()}={value}{{||.over(<name>)}})")


WEIGHTS = {
    with_columns: 12,
    select: 4,
    reduce: 4,
    select_own_length: 4,
    selectors: 4,
    project: 7,
    filter_rows: 12,
    whole_frame: 1,
    slice_rows: 6,
    by_position: 4,
    sort: 6,
    claim_sorted: 4,
    top_k: 3,
    unique: 5,
    group_by: 10,
    map_groups: 1,
    map_batches: 1,
    repartition: 3,
    map_partitions: 1,
    execute: 6,
    explode: 3,
    unnest: 3,
    unpivot: 2,
    pivot: 2,
    time_windows: 4,
    rolling_by: 2,
}
