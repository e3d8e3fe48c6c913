"""Translates expressions that give each row a value from other rows: `over`, `shift`, `rank`."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import polars as pl

from polars_spmd.common.schemas import Schema
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.dsl.randomness import seeds
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.concat import Zip
from polars_spmd.streaming.operators.group_totals import GroupTotals
from polars_spmd.streaming.operators.inferred_format import InferredFormat
from polars_spmd.streaming.operators.neighbours import Cumulative, NearestValues
from polars_spmd.streaming.operators.positional import RowIndex
from polars_spmd.streaming.operators.rowwise import Project
from polars_spmd.streaming.operators.sort import RankRows, Sort
from polars_spmd.streaming.operators.temporal import NearbyTimes
from polars_spmd.streaming.operators.window import Window
from polars_spmd.streaming.out_of_core.key_ranges import SortKey
from polars_spmd.streaming.translate import (
    checks,
    durations,
    nearby,
    prefixes,
    probes,
    reductions,
    shapes,
)
from polars_spmd.streaming.translate.cumulative import as_running
from polars_spmd.streaming.translate.operands import sorted_by
from polars_spmd.streaming.translate.over import order_key, partition_keys
from polars_spmd.streaming.translate.partials import Decomposer, observes_order
from polars_spmd.streaming.translate.prefixes import Family, Parts
from polars_spmd.streaming.translate.shapes import function_name

if TYPE_CHECKING:
    from polars_spmd.streaming.translate.evaluator import Evaluator


_CUMULATIVE = ("CumCount", "CumMax", "CumMin", "CumProd", "CumSum")
_FILLS = ("FillNullWithStrategy.Backward", "FillNullWithStrategy.Forward")
_FILL_VALUES: dict[str, Callable[[pl.Expr], pl.Expr]] = {
    "FillNullWithStrategy.Max": pl.Expr.max,
    "FillNullWithStrategy.Mean": pl.Expr.mean,
    "FillNullWithStrategy.Min": pl.Expr.min,
}
_DUPLICATE_TESTS = ("IsDuplicated", "IsFirstDistinct", "IsLastDistinct", "IsUnique")


def add_columns(evaluator: "Evaluator", source: Operator, parts: Parts) -> Operator:
    """`source` with a column for each part. Parts that need the same exchange use one."""
    batches: defaultdict[tuple[Family, Hashable], Parts] = defaultdict(dict)
    for name, part in parts.items():
        batches[_family(source, part)][name] = part
    for (family, _), batch in batches.items():
        source = family(evaluator, source, batch)
    return source


def _family(source: Operator, part: Expression) -> tuple[Family, Hashable]:
    operation = part.operation
    if part.kind == "Function" and {*seeds(part.fields["function"])} - {None}:
        raise Unsupported(f"{function_name(part)} draws from one sequence of random numbers")
    if family := prefixes.family(part):
        return family
    if part.kind == "Eval":
        return _cumulative_eval, None
    if part.kind == "Over":
        if all(shapes.is_single_constant(source, key) for key in partition_keys(part)):
            return _over_everything, part
        return _over, partition_keys(part)
    if operation.removeprefix("Boolean.") in _DUPLICATE_TESTS:
        return _duplicate_tests, part.operands
    if operation in _CUMULATIVE or (operation in _FILLS and part.options is None):
        return _running, (_runs_backward(part), operation == "CumProd")
    if operation == "StringExpr.Strptime":
        return _inferred_format, None
    if operation.startswith("Interpolate."):
        return _interpolation, part
    if operation == "Rank":
        return _rank, part
    if shapes.first_row_number(part) is not None:
        return _row_number, part
    if shapes.is_repeated_for_each_row(part):
        return _repeated, None
    if operation in _FILL_VALUES:
        return _filled_with_statistic, None
    if operation in ("Rolling", "RollingExprBy"):
        return _nearby_times, part.operands[1]
    if shapes.pairs_rows(part):
        return _nearby_pairs, None
    if operation in nearby.SHIFTS and not shapes.has_constant_arguments(source, part):
        return _nearby_rows_by_arguments, part
    return _nearby_rows, None


def _over(evaluator: "Evaluator", source: Operator, parts: Parts) -> Operator:
    keys = partition_keys(next(iter(parts.values())))
    table, names = evaluator.columns(source, keys)
    outputs = {}
    for name, part in parts.items():
        if part.fields["mapping"] not in ("GroupsToRows", "Join"):
            raise Unsupported(f"the mapping of {function_name(part)} is not known")
        order: list[str] = []
        if part.fields["order_by"] is not None:
            table, order = evaluator.columns(table, [order_key(part)])
        columns = [Expression.column(each) for each in [*names, *order]]
        outputs[name] = part.with_children([part.children[0], *columns])
    ordered = any(_sees_order(source, part) for part in parts.values())
    keys_once = list(dict.fromkeys(names))
    dtypes = probes.schema(table, outputs)
    totals = _as_totals(evaluator, table, outputs, keys_once, dtypes)
    return Window(table, outputs, dtypes, keys_once, ordered, totals)


def _as_totals(
    evaluator: "Evaluator", table: Operator, windows: Parts, keys: list[str], dtypes: Schema
) -> GroupTotals | None:
    if any(table.schema[name].is_nested() or table.schema[name] == pl.Null for name in keys):
        return None
    for over in windows.values():
        is_plain = over.fields["mapping"] == "GroupsToRows" and over.fields["order_by"] is None
        if not is_plain or not over.is_repeatable:
            return None
    parts, formulas = evaluator.split(table, [over.children[0] for over in windows.values()])
    if not all(map(shapes.is_reduction, parts.values())):
        return None
    aggregations = Decomposer(table, grouped=True).aggregations(parts)
    halves = {name: each.halves for name, each in aggregations.items() if each.halves}
    if len(halves) < len(parts):
        return None
    both = Operator([], table.schema | {name: each.dtype for name, each in halves.items()})
    if probes.dtypes(both, formulas) != list(dtypes.values()):  # As with a literal's dynamic type.
        return None
    return GroupTotals(halves, dict(zip(windows, formulas, strict=True)))


def _sees_order(source: Operator, over: Expression) -> bool:
    """Unlike a group's list, a value that goes back to its own row does not show their order."""
    if over.fields["mapping"] != "GroupsToRows":
        return observes_order(source, over.children[0])
    parts, _ = shapes.parts_of(source, over.children[0])
    return any(observes_order(source, each) for each in parts if not _ranks_by_value(source, each))


def _ranks_by_value(source: Operator, part: Expression) -> bool:
    if part.operation != "Rank" or part.options["options"]["method"] in ("Ordinal", "Random"):
        return False
    return bool(part.columns) and probes.is_row_wise(source, part.operands[0])


def _over_everything(evaluator: "Evaluator", source: Operator, parts: Parts) -> Operator:
    """A window without keys is its function on the whole table, sorted if it has `order_by`."""
    ((name, part),) = parts.items()
    function = part.children[0]
    if part.fields["mapping"] == "Join":
        function = reductions.as_one_value(source, function, probes.dtype(source, part))
    elif part.fields["mapping"] != "GroupsToRows":
        raise Unsupported(f"the mapping of {function_name(part)} is not known")
    table, index = source, evaluator.new_name()
    if part.fields["order_by"] is not None:
        table, (key,) = evaluator.columns(RowIndex(table, index), [order_key(part)])
        table = sorted_by(table, key, part.fields["order_by"][1])
    table, (value,) = evaluator.evaluate(table, [function])
    table = with_columns(table, {name: value})
    return Sort(table, [SortKey(index)], stable=False) if index in table.schema else table


def with_columns(table: Operator, columns: Parts) -> Operator:
    """`table` with a column for each of these row-wise expressions."""
    return Project(table, table.schema | probes.schema(table, columns), columns)


def _duplicate_tests(evaluator: "Evaluator", source: Operator, parts: Parts) -> Operator:
    table, outputs = evaluator.on_columns(source, parts)
    keys = list(next(iter(outputs.values())).columns)
    if isinstance(dtype := table.schema[keys[0]], pl.Struct) and dtype.fields:
        # For Polars 1.44, a null struct is a duplicate of one whose fields are all null.
        names = [str(at) for at in range(len(dtype.fields))]
        fields = map(column(keys[0]).struct.rename_fields(names).struct.field, names)
        table, keys = evaluator.columns(table, [*map(Expression.of, fields)])
    ordered = any(part.operation.endswith("Distinct") for part in parts.values())
    return Window(table, outputs, probes.schema(table, outputs), keys, is_ordered=ordered)


def _runs_backward(part: Expression) -> bool:
    return part.operation == _FILLS[0] if part.operation in _FILLS else part.options["reverse"]


def _running(evaluator: "Evaluator", source: Operator, parts: Parts) -> Operator:
    backward = _runs_backward(next(iter(parts.values())))
    dtypes = probes.schema(source, parts)
    narrow = {}  # The types of the results that are computed in a wider one.
    for name, part in parts.items():
        if part.operation in ("CumSum", "CumProd"):
            operand = probes.dtype(source, part.operands[0])
            if not (operand.is_numeric() or isinstance(operand, pl.Boolean | pl.Duration)):
                raise Unsupported(f"{function_name(part)} is on the type {operand}")
        dtype = dtypes[name]
        if part.operation == "CumSum" and isinstance(dtype, pl.Decimal):
            dtypes[name] = pl.Decimal(38, dtype.scale)  # Polars 1 declares the operand's.
        elif part.operation == "CumSum" and dtype in (pl.Float16, pl.Float32):
            narrow[name], dtypes[name] = dtype, pl.Float64()  # As Polars sums them.
        elif part.operation == "CumCount":
            # A sum would wrap in silence, where the cast back raises.
            narrow[name], dtypes[name] = dtype, pl.UInt64()
    uniform = {name: _in_result_type(part, dtypes[name], backward) for name, part in parts.items()}
    table, outputs = evaluator.on_columns(source, uniform)
    # A rank's own product may overflow, or round, where that of all rows so far does not.
    products = (name for name, part in parts.items() if part.operation == "CumProd")
    in_turn = not all(dtypes[name].is_integer() for name in products)
    table = Cumulative(table, outputs, dtypes, backward=backward, in_turn=in_turn)
    casts = {name: Expression.of(column(name).cast(dtype)) for name, dtype in narrow.items()}
    return with_columns(table, casts) if casts else table


def _in_result_type(part: Expression, dtype: pl.DataType, backward: bool) -> Expression:
    """A carried result is put in front of the operand, so the two need one type and meaning."""
    if part.operation == "CumCount":
        return Expression.build(
            lambda x: x.is_not_null().cast(dtype).cum_sum(reverse=backward), *part.operands
        )
    if part.operation in ("CumSum", "CumProd"):
        return part.with_children([part.operands[0].cast(dtype)])
    return part


def _inferred_format(evaluator: "Evaluator", source: Operator, parts: Parts) -> Operator:
    table, outputs = evaluator.on_columns(source, parts)
    return InferredFormat(table, outputs, probes.schema(table, outputs))


def _interpolation(evaluator: "Evaluator", source: Operator, parts: Parts) -> Operator:
    table, outputs = evaluator.on_columns(source, parts)
    return NearestValues(table, outputs, probes.schema(table, outputs), 0, 0)


def _nearby_rows(evaluator: "Evaluator", source: Operator, parts: Parts) -> Operator:
    return nearby.with_nearby_rows(*evaluator.on_columns(source, parts))


def _nearby_pairs(evaluator: "Evaluator", source: Operator, parts: Parts) -> Operator:
    return nearby.with_nearby_rows(*evaluator.on_columns(source, parts, paired=True))


def _nearby_rows_by_arguments(evaluator: "Evaluator", source: Operator, parts: Parts) -> Operator:
    ((name, part),) = parts.items()
    values = nearby.by_arguments(evaluator, source, name, part)
    return Zip([source, values], "equal")


def _nearby_times(evaluator: "Evaluator", source: Operator, parts: Parts) -> Operator:
    table, (index,) = evaluator.columns(source, [next(iter(parts.values())).operands[1]])
    outputs, reaches = {}, []
    for name, part in parts.items():
        values = part.operands[0]
        if part.kind == "Rolling":
            checks.refuse_draws_for_each_row(values)
            spans = [part.fields["period"], part.fields["offset"]]
        else:
            spans = [part.options["options"]["window_size"]]
            table, (values,) = evaluator.evaluate(table, [values])
        outputs[name] = part.with_children([values, Expression.column(index)])
        reaches.append(durations.reach(spans, table.schema[index]))
    return NearbyTimes(table, outputs, probes.schema(table, outputs), index, max(reaches))


def _rank(evaluator: "Evaluator", source: Operator, parts: Parts) -> Operator:
    table, outputs = evaluator.on_columns(source, parts)
    (part,) = outputs.values()
    options = part.options["options"]
    key = SortKey(min(part.columns), options["descending"])
    return RankRows(table, outputs, probes.schema(table, outputs), key, options["method"].lower())


def _row_number(evaluator: "Evaluator", source: Operator, parts: Parts) -> Operator:
    ((name, part),) = parts.items()
    index = evaluator.new_name()
    number = pl.col(index).cast(pl.Int64) + shapes.first_row_number(part)
    typed = Expression.of(number.cast(probes.dtype(source, part)))
    return with_columns(RowIndex(source, index), {name: typed})


def _repeated(evaluator: "Evaluator", source: Operator, parts: Parts) -> Operator:
    return with_columns(source, {name: part.children[0] for name, part in parts.items()})


def _filled_with_statistic(evaluator: "Evaluator", source: Operator, parts: Parts) -> Operator:
    table, outputs = evaluator.on_columns(source, parts)
    filled = []
    for part in outputs.values():
        statistic, name = _FILL_VALUES[part.operation], min(part.columns)
        dtype = table.schema[name]
        is_number = dtype.is_integer() or dtype.is_float()
        if not is_number and (statistic is pl.Expr.mean or dtype.is_nested()):
            raise Unsupported(f"{function_name(part)} is on the type {dtype}")
        filled.append(Expression.of(column(name).fill_null(statistic(column(name)).cast(dtype))))
    table, values = evaluator.evaluate(table, filled)
    return with_columns(table, dict(zip(outputs, values, strict=True)))


def _cumulative_eval(evaluator: "Evaluator", source: Operator, parts: Parts) -> Operator:
    table, outputs = evaluator.on_columns(source, parts)
    table, values = evaluator.evaluate(table, [as_running(table, e) for e in outputs.values()])
    return with_columns(table, dict(zip(outputs, values, strict=True)))
