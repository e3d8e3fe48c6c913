"""Restricts cudf-polars' translator to the plan nodes that give Polars' answer."""

import functools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import polars as pl
from cudf_polars.containers import DataType
from cudf_polars.dsl import expr, ir
from cudf_polars.dsl.to_ast import insert_colrefs
from cudf_polars.dsl.translate import set_node
from cudf_polars.dsl.traversal import traversal
from cudf_polars.dsl.utils.naming import unique_names
from pylibcudf.binaryop import BinaryOperator
from pylibcudf.expressions import TableReference
from pylibcudf.stream_compaction import DuplicateKeepOption

from polars_spmd.common import polars_compat
from polars_spmd.streaming.gpu.calls import ExpressionCall, read_call
from polars_spmd.streaming.gpu.conditions import Differs
from polars_spmd.streaming.gpu.equivalence import is_flat
from polars_spmd.streaming.gpu.expression_translator import BOOLEAN, ExpressionTranslator
from polars_spmd.streaming.gpu.stored_types import require_readable
from polars_spmd.streaming.storage.paths import local_path

_KEEP_HEIGHT = ("Cache", "MapFunction", "Select", "SimpleProjection")
_COMPARISONS = frozenset(
    getattr(BinaryOperator, name)
    for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
)


class PlanTranslator(ExpressionTranslator):
    """Translates Polars' optimised plan for cuDF. Use the result only if `errors` is empty."""

    def __init__(
        self, visitor: Any, engine: pl.GPUEngine, upload: Callable[[pl.DataFrame], pl.DataFrame]
    ) -> None:
        """`upload` gives what is copied to the device for an in-memory frame."""
        super().__init__(visitor, engine)
        self._upload = upload

    def translate_ir(self, *, n: int | None = None) -> ir.IR:
        with nullcontext() if n is None else set_node(self.visitor, n):
            try:
                node = self.visitor.view_current_node()
            except Exception:  # cuDF notes it in `errors`, as it does any other.
                return super().translate_ir()
            kind = type(node).__name__
            try:
                if kind == "Join" and node.options[0][0] == "IEJoin":
                    return self._inequality_join(node)
                step = super().translate_ir()
                return step if self.errors else self._checked(step, kind, node)
            except Exception as error:
                self.errors.append(error)
                return ir.ErrorNode({}, str(error))

    def _checked(self, step: ir.IR, kind: str, node: Any) -> ir.IR:
        if kind not in _KEEP_HEIGHT and not all(child.schema for child in step.children):
            raise Differs("cuDF loses the rows of a table without columns")
        match kind:
            case "Cache" | "Filter" | "HStack" | "PythonScan" | "Select" | "SimpleProjection":
                return step
            case "DataFrameScan":
                rows = polars_compat.wrap_df(step.df)
                if not step.schema:
                    return step
                rows = pl.DataFrame([rows.get_column(name) for name in step.schema])
                uploaded = polars_compat.unwrap_df(self._upload(rows))
                return ir.DataFrameScan(step.schema, uploaded, None)
            case "Scan":
                return _scan(step)
            case "GroupBy" if isinstance(step, ir.Select):
                return step.reconstruct([_grouping(step.children[0])])
            case "Distinct" | "GroupBy":
                return _grouping(step)
            case "Join":
                return _join(step)
            case "Sort":
                _require_flat_keys(each.value.dtype for each in step.by)
                return _from_row_zero(step, step.zlice)
            case "Slice":
                return _from_row_zero(step, (step.offset, step.length))
            case "Union":
                return _from_row_zero(step, step.zlice)
            case "MapFunction":
                return _map_function(step, node.function)
        raise Differs(f"cuDF's {kind} is not known to equal Polars'")

    def _inequality_join(self, node: Any) -> ir.IR:
        """Each side computes its operands first. In a join's condition, cuDF drops casts."""
        if node.options[5] != "none":
            raise Differs("cuDF keeps no order in a join on a condition")
        schema = {name: DataType(dtype) for name, dtype in self.visitor.get_schema().items()}
        inputs = [node.input_left, node.input_right]
        sides = [self.translate_ir(n=number) for number in inputs]
        names = unique_names([*schema, *sides[0].schema, *sides[1].schema])
        comparisons = []
        for operator, *keys in zip(node.options[0][1:], node.left_on, node.right_on, strict=False):
            calls, references = [], []
            for number, key in zip(inputs, keys, strict=True):
                with set_node(self.visitor, number):
                    calls.append(read_call(self.visitor, key.node, "table"))
            with self.operands_of(ExpressionCall(str(operator), pl.Boolean(), tuple(calls))):
                for at, table in enumerate((TableReference.LEFT, TableReference.RIGHT)):
                    with set_node(self.visitor, inputs[at]):
                        value = self.translate_expr(n=keys[at].node, schema=sides[at].schema)
                    name = next(names)
                    wider = sides[at].schema | {name: value.dtype}
                    sides[at] = ir.HStack(wider, [expr.NamedExpr(name, value)], True, sides[at])
                    column, index = expr.Col(value.dtype, name), {name: len(wider) - 1}
                    references.append(insert_colrefs(column, table_ref=table, name_to_index=index))
            comparisons.append(expr.BinOp(BOOLEAN, expr.BinOp._MAPPING[operator], *references))
        left, right = (each.schema for each in sides)
        suffix = node.options[3]
        both = left | {name + suffix * (name in left): dtype for name, dtype in right.items()}
        joined = ir.ConditionalJoin(both, _all_of(comparisons), node.options, *sides)
        return _from_row_zero(ir.Projection(schema, joined), node.options[2])


def _from_row_zero(step: ir.IR, span: tuple[int, int | None] | None) -> ir.IR:
    """A copy of a slice that starts further on. Some functions would misread its nulls."""
    return ir.Union(step.schema, None, True, step) if span and span[0] else step


def _require_flat_keys(dtypes: Any) -> None:
    if not all(is_flat(each.polars_type) for each in dtypes):
        raise Differs("cuDF is not known to compare lists and structs as Polars does")


def _grouping(step: ir.IR) -> ir.IR:
    if isinstance(step, ir.GroupBy):
        _require_flat_keys(each.value.dtype for each in step.keys)
        return _from_row_zero(step, step.zlice)
    if not isinstance(step, ir.Distinct):
        raise Differs("cuDF's rolling windows are not known to equal Polars'")
    _require_flat_keys(step.schema[name] for name in step.subset or step.schema)
    # Otherwise cuDF reorders the rows, and still marks sorted columns as sorted.
    is_any = step.keep == DuplicateKeepOption.KEEP_ANY
    keep = DuplicateKeepOption.KEEP_FIRST if is_any else step.keep
    stable = ir.Distinct(step.schema, keep, step.subset, step.zlice, True, *step.children)
    return _from_row_zero(stable, step.zlice)


def _join(step: ir.Join) -> ir.IR:
    how, _, span, _, coalesces, order = step.options
    keys = (step.left_on, step.right_on)
    if how == "Cross":
        if order.startswith("right"):
            raise Differs("cuDF always orders a cross join by its left side")
        if not all(is_flat(each.polars_type) for each in step.schema.values()):
            raise Differs("cuDF's cross join fails on lists and structs if a side has no rows")
    _require_flat_keys(each.value.dtype for each in step.left_on)
    for pair in zip(*keys, strict=True):
        if pair[0].value.dtype.plc_type != pair[1].value.dtype.plc_type:
            raise Differs("cuDF joins only keys of one type")
        if not all(any(isinstance(n, expr.Col) for n in traversal([k.value])) for k in pair):
            raise Differs("cuDF does not repeat a literal key for each row")
    if how == "Full" and coalesces:
        # It pairs the keys in the order of each side's columns.
        left, right = (
            [[*side.schema].index(key.name) for key in on]
            for side, on in zip(step.children, keys, strict=True)
        )
        paired = set(zip(sorted(set(left)), sorted(set(right)), strict=False))
        if paired != set(zip(left, right, strict=True)):
            raise Differs("cuDF coalesces the wrong keys if the sides have them in other orders")
    return _from_row_zero(step, span)


def _map_function(step: ir.MapFunction, function: tuple[Any, ...]) -> ir.IR:
    (source,) = step.children
    if step.name == "hint_sorted":  # cuDF would mark each of several keys as sorted by itself.
        return source
    if step.name == "explode":
        _, (name,), empty_as_null, _ = function
        is_known = empty_as_null and source.schema[name].polars_type == pl.List
    elif step.name == "unpivot":
        _, columns, _, value = step.options
        is_known = columns and all(source.schema[name] == step.schema[value] for name in columns)
    else:
        is_known = step.name in ("rechunk", "row_index")
    if not is_known:
        raise Differs(f"cuDF's {step.name} is not known to equal Polars' with these options")
    return step


def _scan(step: ir.IR) -> ir.IR:
    if not isinstance(step, ir.Scan):  # It has no files.
        return step
    if step.typ != "parquet" or any(local_path(path) is None for path in step.paths):
        raise Differs("only local Parquet files are read on the GPU")
    if step.include_file_paths is not None:
        raise Differs("cuDF loses count of each file's rows for include_file_paths")
    index = step.row_index[0] if step.row_index else None
    stored = {name: each.polars_type for name, each in step.schema.items() if name != index}
    require_readable(step.paths, stored, is_whole=step.with_columns is None)
    if step.predicate is None:
        return step
    # The reader has an evaluator of its own, and rounds literals to a Decimal column's scale.
    conjuncts = [*_conjuncts(step.predicate.value)]
    inside = [each for each in conjuncts if _suits_reader(each)]
    after = [each for each in conjuncts if not _suits_reader(each)]
    arguments = {name: getattr(step, name) for name in step._non_child}
    arguments["predicate"] = step.predicate.reconstruct(_all_of(inside)) if inside else None
    scan = ir.Scan(**arguments)
    if not after:
        return scan
    return ir.Filter(step.schema, step.predicate.reconstruct(_all_of(after)), scan)


def _conjuncts(predicate: expr.Expr) -> Iterator[expr.Expr]:
    if isinstance(predicate, expr.BinOp) and predicate.op == BinaryOperator.NULL_LOGICAL_AND:
        for each in predicate.children:
            yield from _conjuncts(each)
    else:
        yield predicate


def _suits_reader(predicate: expr.Expr) -> bool:
    """Whether it compares a column of integers, times or text with a value."""
    if not isinstance(predicate, expr.BinOp) or predicate.op not in _COMPARISONS:
        return False
    column, value = predicate.children
    kind = column.dtype.polars_type
    return bool(
        isinstance(column, expr.Col)
        and isinstance(value, expr.Literal)
        and value.value is not None
        and value.dtype == column.dtype
        and (kind.is_integer() or kind in (pl.Date, pl.Datetime, pl.String))
    )


def _all_of(predicates: list[expr.Expr]) -> expr.Expr:
    both = functools.partial(expr.BinOp, BOOLEAN, BinaryOperator.LOGICAL_AND)
    return functools.reduce(both, predicates)
