"""Turns selectors into the columns they stand for, so that each expression is one column."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import polars as pl

from polars_spmd.common.graph import dicts_in
from polars_spmd.common.polars_compat import variant
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.unsupported import Unsupported

# These take all the columns of a selector as inputs; every other function is repeated.
_HORIZONTAL = frozenset(
    """
    ArrayExpr.Concat AsList AsStruct Boolean.AllHorizontal Boolean.AnyHorizontal Coalesce
    ConcatExpr CumFoldHorizontal CumReduceHorizontal FoldHorizontal ListExpr.Concat MaxHorizontal
    MeanHorizontal MinHorizontal ReduceHorizontal RowEncode StringExpr.ConcatHorizontal
    SumHorizontal
    """.split()  # noqa: SIM905
)
_TAKES_ALL_COLUMNS_FLAG = 1 << 2
_MARK = "\0"


def expand(
    raws: Sequence[Any], table: Callable[[], pl.LazyFrame], keys: Sequence[Expression] | None = None
) -> list[Expression]:
    """Expand expressions over the `table`, or in its groups if there are `keys`.

    Polars has the last word: an expansion that it does not read as the original is refused.
    """
    originals = [_with_types_resolved(Expression(raw), table) for raw in raws]
    if any(map(_hides_columns, dicts_in([e.raw for e in originals if b"OfExpr" in e.encoded]))):
        raise Unsupported("a data type is taken from another expression")
    if not any(_expands(node) for each in originals for node in each.walk()):
        return originals

    expander = _Expander(table(), keys)
    expanded = []
    for original in originals:
        columns = expander.expand(original)
        if columns != [original] and expander.text([original]) != expander.text(columns):
            raise Unsupported("a selector expands in an unknown way")
        expanded += columns
    return expanded


def _with_types_resolved(expression: Expression, table: Callable[[], pl.LazyFrame]) -> Expression:
    """With the type of a column in the place of `pl.dtype_of`, and a constant for its functions."""
    if b"OfExpr" not in expression.encoded and b"DataTypeFunction" not in expression.encoded:
        return expression

    def resolved(raw: Any) -> Any:
        match raw:
            case {"OfExpr": {"Column": str(name)}} if name in (schema := table().collect_schema()):
                return Expression.column(name).cast(schema[name]).fields["dtype"]
            case {"DataTypeFunction": _} if function := resolved_inside(raw):
                if b"OfExpr" in (constant := Expression(function)).encoded:
                    return function
                values = pl.select(constant.polars).to_series()
                literal = pl.lit(values).first() if len(values) == 1 else pl.lit(values)
                return Expression.of(literal).raw
        return resolved_inside(raw)

    def resolved_inside(raw: Any) -> Any:
        if isinstance(raw, dict):
            return {name: resolved(value) for name, value in raw.items()}
        return [*map(resolved, raw)] if isinstance(raw, list) else raw

    return Expression(resolved(expression.raw))


def _hides_columns(raw: dict[str, Any]) -> bool:
    """Whether it holds a data type that depends on a column. That of SQL's `SUM(1)` does not."""
    if isinstance(udf := raw.get("AnonymousFunction"), dict) and b"OfExpr" in udf["function"]:
        # Its return type is packed with the function. The type of its own column is harmless.
        own = [{"OfExpr": each} for each in udf["input"] if variant(each)[0] == "Column"]
        if not any(msgspec.msgpack.encode(each) in udf["function"] for each in own):
            return True
    nodes = Expression(raw["OfExpr"]).walk() if "OfExpr" in raw else ()
    return any(not each.children and each.kind != "Literal" for each in nodes)


def selected_names(selector: Any, table: pl.LazyFrame) -> list[str]:
    return table.select(Expression({"Selector": selector}).polars).collect_schema().names()


def _expands(node: Expression) -> bool:
    return node.kind in ("Selector", "KeepName") or node.operation == "StructExpr.SelectFields"


def _is_horizontal(node: Expression) -> bool:
    if node.kind == "AnonymousFunction":
        return bool(node.fields["options"]["flags"] & _TAKES_ALL_COLUMNS_FLAG)
    if node.operation == "FfiPlugin":
        return bool(node.options["flags"]["flags"] & _TAKES_ALL_COLUMNS_FLAG)
    return node.operation in _HORIZONTAL or node.operation.startswith("RowEncode")


@dataclass(frozen=True)
class _Expander:
    table: pl.LazyFrame
    keys: Sequence[Expression] | None

    def evaluate(self, expressions: Sequence[pl.Expr]) -> pl.LazyFrame:
        if self.keys is None:
            return self.table.select(expressions)
        return self.table.group_by([key.polars for key in self.keys]).agg(expressions)

    def text(self, expressions: Sequence[Expression]) -> str:
        """How Polars reads them, whatever their names."""
        # Numbered, since the columns of a predicate or a key may all have one name.
        numbers = itertools.count()
        bare = (each.without_alias().polars for each in expressions)
        named = [each.name.map(lambda _: f"{_MARK}{next(numbers)}") for each in bare]
        text = self.evaluate(named).explain(optimized=False, engine="in-memory")
        return "".join(part.lstrip("0123456789") for part in text.split(_MARK))

    def expand(self, node: Expression) -> list[Expression]:
        if node.kind == "Selector":
            return self._columns(node)
        evaluations = node.evaluations
        if any(each.kind == "Selector" for inner in evaluations for each in inner.walk()):
            raise Unsupported("a selector stands inside a list or struct evaluation")
        operands = [self.expand(operand) for operand in node.operands]
        if _is_horizontal(node):
            return [node.with_inputs([each for columns in operands for each in columns])]
        if node.operation == "StructExpr.SelectFields":
            return [field for struct in operands[0] for field in self._fields(node, struct)]
        if node.kind == "KeepName":
            return [self._with_root_name(each) for each in operands[0]]
        count = next((len(columns) for columns in operands if len(columns) != 1), 1)
        return [
            node.with_children([columns[at if len(columns) > 1 else 0] for columns in operands])
            for at in range(count)
        ]

    def _columns(self, selector: Expression) -> list[Expression]:
        names = self.evaluate([selector.polars.name.suffix(_MARK)]).collect_schema()
        return [Expression.column(name[:-1]) for name in names if name.endswith(_MARK)]

    def _fields(self, selection: Expression, struct: Expression) -> list[Expression]:
        names = self.table.select(selection.with_inputs([struct]).polars).collect_schema()
        return [struct.function({"StructExpr": {"FieldByName": name}}) for name in names]

    def _with_root_name(self, expression: Expression) -> Expression:
        """Settle `name.keep()` now, before the column that it is named after can be replaced."""
        marked = expression.polars.name.keep().name.suffix(_MARK)
        return expression.alias(self.evaluate([marked]).collect_schema().names()[-1][:-1])
