"""A stand-in for libcudf's kernels: it runs one of cuDF's translated plans with Polars on the CPU.

It follows the plan as translated, guards included, and has the differences that libcudf's source
shows: casts wrap, NaN compares as in C, sums of nulls are null, hash aggregation takes a variance
from sums of squares, and sorted flags outlive the order. Rows whose order is not promised come
out reversed. It says nothing about any other difference.
"""

import polars as pl

from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.gpu.conditions import Differs
from polars_spmd.streaming.gpu.expression_translator import VALUE

E = pl.Expr
_COMPARISONS = {
    "EQUAL": E.eq, "NOT_EQUAL": E.ne, "LESS": E.lt, "LESS_EQUAL": E.le, "GREATER": E.gt,
    "GREATER_EQUAL": E.ge, "NULL_EQUALS": E.eq_missing, "NULL_NOT_EQUALS": E.ne_missing,
}  # fmt: skip
_ARITHMETIC = {
    "ADD": E.add, "SUB": E.sub, "MUL": E.mul, "TRUE_DIV": E.truediv, "FLOOR_DIV": E.floordiv,
    "PYMOD": E.mod, "BITWISE_AND": E.and_, "BITWISE_OR": E.or_, "BITWISE_XOR": E.xor,
    "NULL_LOGICAL_AND": E.and_, "NULL_LOGICAL_OR": E.or_, "POW": E.pow, "LOG_BASE": E.log,
}  # fmt: skip
# By cuDF's name for it: a function of the options and the operands.
_FUNCTIONS = {
    "All": lambda o, x: x.all(ignore_nulls=o[0]),
    "Any": lambda o, x: x.any(ignore_nulls=o[0]),
    "AllHorizontal": lambda _, *xs: pl.all_horizontal(xs),
    "AnyHorizontal": lambda _, *xs: pl.any_horizontal(xs),
    "Not": lambda _, x: x.not_(),
    "negate": lambda _, x: x.neg(),
    "mask_nans": lambda _, x: x.fill_nan(None),
    "round": lambda o, x: x.round(*o),
    "rank": lambda o, x: x.rank(o[0], descending=o[1]),
    "shift_and_fill": lambda _, x, n, fill: x.shift(n, fill_value=fill),
    "fill_null_with_strategy": lambda o, x: x.fill_null(strategy=o[0]),
    "clip": lambda o, x, *ends: x.clip(ends[0] if o[0] else None, ends[-1] if o[1] else None),
    "coalesce": lambda _, *xs: pl.coalesce(xs),
    "min_horizontal": lambda _, *xs: pl.min_horizontal(xs),
    "max_horizontal": lambda _, *xs: pl.max_horizontal(xs),
    "sum_horizontal": lambda o, *xs: pl.sum_horizontal(xs, ignore_nulls=o[0]),
    "as_struct": lambda _, *xs: pl.struct([x.alias(str(at)) for at, x in enumerate(xs)]),
    "FieldByName": lambda o, x: x.struct.field(o[0]),
    "Contains": lambda o, x, pattern: x.str.contains(pattern, literal=o[0]),
    "Replace": lambda o, x, old, new: x.str.replace(old, new, literal=True, n=o[0]),
    "ConcatHorizontal": lambda o, *xs: pl.concat_str(xs, separator=o[0]),
    "Lowercase": lambda _, x: x.str.to_lowercase(),
    "Uppercase": lambda _, x: x.str.to_uppercase(),
    "WeekDay": lambda _, x: x.dt.weekday(),
    "ConvertTimeZone": lambda _, x: x,
    "CastTimeUnit": lambda o, x: x.dt.cast_time_unit(o[0]),
    **{
        name: lambda o, x, name=name: getattr(x, name)(reverse=o[0])
        for name in ("cum_sum", "cum_min", "cum_max", "cum_count")
    },
}
_NAMESPACES = {"StringFunction": "str", "TemporalFunction": "dt"}


def run(step):
    inputs = [run(child) for child in step.children]
    rows = _STEPS[type(step).__name__](step, *inputs)
    options = getattr(step, "options", None) if "Join" in type(step).__name__ else None
    span = options[2] if options else getattr(step, "zlice", None)
    return rows.slice(*span) if span else rows


def evaluated(node, rows):
    kind, dtype = type(node).__name__, node.dtype.polars_type
    match kind:
        case "Col":
            shared = vars(rows).get("shared", {})
            return shared[node.name] if node.name in shared else rows.get_column(node.name)
        case "Literal":
            return pl.Series([node.value]).cast(dtype)
        case "LiteralColumn":
            return node.value
        case "Len":
            return pl.Series([rows.height], dtype=dtype)
        case "GroupedWindow":
            return _window(node, rows)
    operands = [evaluated(child, rows) for child in node.children]
    if kind == "Guard":
        if not evaluated(node.is_met, operands[0].to_frame(VALUE)).item():
            raise Differs(node.reason)
        return operands[0]
    if kind == "Agg" and node.name == "n_unique" and operands[0].is_empty():
        return pl.Series([None], dtype=dtype)
    if kind == "Agg" and node.name in ("min", "max") and dtype.is_float() and not node.options:
        operands[0] = operands[0].fill_nan(None)
    return _typed(pl.select(_call(node, *map(_broadcast, operands))).to_series(), dtype)


def _broadcast(values):
    return pl.lit(values).first() if len(values) == 1 else pl.lit(values)


def _typed(values, dtype):
    if dtype == pl.Struct:
        values = values.struct.rename_fields([field.name for field in dtype.fields])
    return values.cast(dtype, strict=False, wrap_numerical=dtype.is_integer())


def _call(node, *operands):
    kind = type(node).__name__
    match kind:
        case "Cast":
            return operands[0]
        case "Ternary":
            return pl.when(operands[0]).then(operands[1]).otherwise(operands[2])
        case "BinOp":
            return _binary(node, *operands)
        case "Agg":
            return _reduction(node, operands[0])
        case "Filter":
            return operands[0].filter(operands[1])
        case "Sort":
            return operands[0].sort(nulls_last=node.options[1], descending=node.options[2])
        case "SortBy" | "SortedAgg":
            _, nulls_last, descending = node.options
            options = {"nulls_last": nulls_last, "descending": descending, "maintain_order": True}
            values = operands[0].sort_by(operands[1:], **options)
            return values if kind == "SortBy" else getattr(values, node.name)()
    name = getattr(node.name, "name", node.name)
    if name == "IsIn":
        return operands[0].is_in(node.children[1].value.implode())
    if name == "Truncate":
        return operands[0].dt.truncate(node.children[1].value)
    if name in _FUNCTIONS:
        return _FUNCTIONS[name](node.options, *operands)
    owner = getattr(operands[0], _NAMESPACES[kind]) if kind in _NAMESPACES else operands[0]
    method = "".join(f"_{c.lower()}" if c.isupper() else c for c in name).lstrip("_")
    return getattr(owner, method)(*operands[1:])


def _binary(node, left, right):
    name, types = node.op.name, [child.dtype.polars_type for child in node.children]
    if name in _ARITHMETIC:
        if name == "MUL" and node.dtype.polars_type.is_decimal():
            left = left.cast(node.dtype.polars_type)  # Or Polars would round the product.
        return _ARITHMETIC[name](left, right)
    result = _COMPARISONS[name](left, right)
    if not all(each.is_float() for each in types):
        return result
    has_nan = (left.is_nan() | right.is_nan()) & left.is_not_null() & right.is_not_null()
    return pl.when(has_nan).then("NOT" in name).otherwise(result)


def _reduction(node, values, *, in_groups=False, is_hashed=False):
    match node.name:
        case "sum" if in_groups:
            return pl.when(values.count() > 0).then(values.sum())
        case "mean" if in_groups and node.children[0].dtype.polars_type.is_integer():
            return values.sum() / values.count()
        case "std" | "var" if is_hashed:
            count = values.count().cast(pl.Int64)
            squares = (values * values).sum() - values.sum() * values.sum() / count
            variance = pl.when(count > node.options).then(squares / (count - node.options))
            return variance if node.name == "var" else variance.sqrt()
        case "std" | "var":
            return getattr(values, node.name)(node.options)
        case "count":
            return values.len() if node.options else values.count()
        case "n_unique":
            return (values.drop_nulls() if node.options else values).n_unique()
        case "first_non_null":
            return values.first(ignore_nulls=True)
        case "quantile":
            return values.quantile(node.children[1].value, node.options)
    return getattr(values, node.name)()


def _requests(requests, rows, columns):
    """An expression for each, which reads what this adds to `columns`."""

    def operand(node):
        if type(node).__name__ == "Literal":
            return pl.lit(node.value, node.dtype.polars_type)
        columns.append(evaluated(node, rows).alias(f"operand {len(columns)}"))
        return pl.col(columns[-1].name)

    hashed = {"sum", "count", "min", "max", "mean", "std", "var"}
    is_hashed = all(getattr(each.value, "name", "count") in hashed for each in requests)
    for request in requests:
        node = request.value
        if type(node).__name__ == "Len":
            value = pl.len()
        elif type(node).__name__ == "Agg":
            value = _reduction(node, operand(node.children[0]), in_groups=True, is_hashed=is_hashed)
        elif node.is_pointwise and getattr(node, "name", "") != "fill_null_with_strategy":
            yield operand(node).alias(request.name)
            continue
        else:
            value = _call(node, *map(operand, node.children))
        yield value.cast(node.dtype.polars_type, wrap_numerical=True).alias(request.name)


def _keys(rows, nodes):
    keys = {f"key {at}": _broadcast(evaluated(node, rows)) for at, node in enumerate(nodes)}
    return rows.with_columns(**keys).select(*keys)


def _window(node, rows):
    _, is_ordered, descending, nulls_last = node.options
    keys = _keys(rows, node.children[: node.by_count + is_ordered])
    options = {"descending": descending, "nulls_last": nulls_last}
    options = {"order_by": keys.columns[-1], **options} if is_ordered else {}
    columns = []
    values = [*_requests(node.named_aggs, rows, columns)]
    over = [each.over(keys.columns[: node.by_count], **options) for each in values]
    return evaluated(node.post.value, keys.hstack(columns).with_columns(over))


def _group_by(step, rows):
    keys, columns = _keys(rows, [key.value for key in step.keys]), []
    values = [*_requests(step.agg_requests, rows, columns)]
    groups = keys.hstack(columns).group_by(keys.columns, maintain_order=True).agg(values)
    groups = groups.rename(dict(zip(keys.columns, (key.name for key in step.keys), strict=True)))
    return groups if step.maintain_order else groups.reverse()


def _distinct(step, rows):
    keep = {"KEEP_FIRST": "first", "KEEP_NONE": "none"}.get(step.keep.name, "last")
    subset = [*map(column, step.subset or rows.columns)]
    kept = rows.unique(subset, keep=keep, maintain_order=True)
    if step.stable:
        return kept
    flagged = [each.name for each in rows if each.flags["SORTED_ASC"]]
    return pl.DataFrame([c.set_sorted() if c.name in flagged else c for c in kept.reverse()])


def _sort(step, rows):
    rows = rows if step.stable else rows.reverse()
    keys = _keys(rows, [key.value for key in step.by])
    descending = [each.name == "DESCENDING" for each in step.order]
    nulls_last = [
        (n.name == "AFTER") != d for n, d in zip(step.null_order, descending, strict=True)
    ]
    options = {"descending": descending, "nulls_last": nulls_last, "maintain_order": True}
    return rows[keys.select(pl.arg_sort_by(keys.columns, **options)).to_series()]


def _join(step, left, right):
    how, nulls_equal, _, suffix, coalesce, order = step.options
    if how == "Cross":
        return left.join(right, how="cross", suffix=suffix, maintain_order="left_right")

    sides = [left, right]
    named = [step.left_on, step.right_on]
    keys = [_keys(rows, [key.value for key in on]) for rows, on in zip(sides, named, strict=True)]
    pairs = (
        keys[0]
        .with_row_index("left")
        .join(
            keys[1].with_row_index("right"),
            on=keys[0].columns,
            how=how.lower(),
            nulls_equal=nulls_equal,
            maintain_order="left" if how in ("Semi", "Anti") else order,
        )
    )
    if order == "none" and how not in ("Semi", "Anti"):
        pairs = pairs.reverse()
    left = left.select(pl.all().gather(pairs["left"]))
    if how in ("Semi", "Anti"):
        return left
    right = right.select(pl.all().gather(pairs["right"]))
    # In the order of the columns, not of the keys.
    left_keys, right_keys = (
        [name for name in rows.columns if name in {key.name for key in on}]
        for rows, on in zip(sides, named, strict=True)
    )
    if coalesce and how == "Full":
        for own, other in zip(left_keys, right_keys, strict=True):
            left = left.with_columns(left[own].fill_null(right[other]))
    if coalesce:
        left, right = (
            (left.drop(left_keys), right) if how == "Right" else (left, right.drop(right_keys))
        )
    return pl.DataFrame(
        [*left, *(c.alias(c.name + suffix * (c.name in left.columns)) for c in right)]
    )


def _conditional_join(step, left, right):
    pairs = left.join(right, how="cross", suffix=step.options[3], maintain_order="left_right")

    def resolved(node):
        if type(node).__name__ != "ColRef":
            return node.reconstruct([*map(resolved, node.children)])
        at = node.index + left.width * (node.table_ref.name == "RIGHT")
        return type(node.children[0])(node.dtype, pairs.columns[at])

    return _filtered(pairs, resolved(step.predicate)).reverse()


def _filtered(rows, predicate):
    return rows if predicate is None else rows.filter(_broadcast(evaluated(predicate, rows)))


def _columns(named, rows):
    return [_broadcast(evaluated(each.value, rows)).alias(each.name) for each in named]


def _with_columns(step, rows):
    if step.should_broadcast:
        return rows.with_columns(_columns(step.columns, rows))
    # Common subexpressions, which may have any length.
    wider = rows.clone()
    shared = {each.name: evaluated(each.value, rows) for each in step.columns}
    vars(wider)["shared"] = vars(rows).get("shared", {}) | shared
    return wider


def _picked(rows, names):
    return pl.DataFrame([rows.get_column(name) for name in names])


def loaded_by(source):
    """The rows that a step without inputs brings to the device, before its filter."""
    match type(source).__name__:
        case "DataFrameScan":
            rows = pl.DataFrame._from_pydf(source.df)
        case "Scan":
            rows = pl.scan_parquet(source.paths, glob=False, hive_partitioning=False)
            rows = rows.with_row_index(*source.row_index) if source.row_index else rows
            length = None if source.n_rows < 0 else source.n_rows
            rows = rows.slice(source.skip_rows, length).collect()
        case "PythonScan":
            chunks = source.run_source_function(source.options, source.schema, context=None)[1]
            rows = pl.concat(chunks)
        case _:
            return pl.DataFrame(schema={n: each.polars_type for n, each in source.schema.items()})
    return _picked(rows, source.schema) if source.schema else pl.DataFrame(height=rows.height)


def _source(step):
    predicate = getattr(step, "predicate", None)
    return _filtered(loaded_by(step), predicate and predicate.value)


def _map_function(step, rows):
    match step.name:
        case "row_index":
            return rows.with_row_index(*step.options)
        case "explode":
            return rows.explode(step.options[0], empty_as_null=True)
        case "unpivot":
            index, on, variable, value = step.options
            return rows.unpivot(on, index=index, variable_name=variable, value_name=value)
    return rows


def _projection(step, rows):
    return _picked(rows, step.schema) if step.schema else pl.DataFrame(height=rows.height)


_STEPS = {
    **dict.fromkeys(("DataFrameScan", "Empty", "PythonScan", "Scan"), _source),
    "Cache": lambda _, rows: rows,
    "ConditionalJoin": _conditional_join,
    "Distinct": _distinct,
    "Filter": lambda step, rows: _filtered(rows, step.mask.value),
    "GroupBy": _group_by,
    "HStack": _with_columns,
    "Join": _join,
    "MapFunction": _map_function,
    "Projection": _projection,
    "Select": lambda step, rows: pl.select(_columns(step.exprs, rows)),
    "Slice": lambda step, rows: rows.slice(step.offset, step.length),
    "Sort": _sort,
    "Union": lambda _, *tables: pl.concat(tables),
}
