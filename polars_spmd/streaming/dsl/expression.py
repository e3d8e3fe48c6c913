"""Polars' serialised expressions as immutable trees that can be inspected and rebuilt."""

import functools
import operator
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import polars as pl

from polars_spmd.common.caching import cached_property
from polars_spmd.common.polars_compat import variant
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.dsl.operations import UNREPEATABLE
from polars_spmd.streaming.dsl.randomness import is_random
from polars_spmd.streaming.dsl.unsupported import Unsupported

_Path = tuple[str | int, ...]
# Resolves the types of expressions.
Dtypes = Callable[[Sequence["Expression"]], list[pl.DataType]]

_LEAVES = frozenset({"Column", "Literal", "Len", "Selector", "Element", "Field"})
_READS_ROWS = frozenset({"Column", "Element", "Field", "Len", "Over", "Rolling", "Selector"})
_MAY_DRAW = frozenset({"ListExpr.Sample", "Random", "Rank", "RollingExpr", "RollingExprBy"})
# Serialising drops the name that Polars prints for a UDF. Quoted text is matched to be skipped.
_NAMELESS_CALL = re.compile(r'("[^"]*")|\.\(')

# For each kind with named fields: those that hold expressions, and the rest.
_FIELDS = {
    "AnonymousFunction": ("input", "function options fmt_str"),
    "BinaryExpr": ("left right", "op"),
    "Cast": ("expr", "dtype options"),
    "Eval": ("expr evaluation", "variant"),
    "Explode": ("input", "options"),
    "Filter": ("input by", ""),
    "Function": ("input", "function"),
    "Gather": ("expr idx", "returns_scalar null_on_oob"),
    "Over": ("function partition_by order_by", "mapping may_reorder"),
    "RenameAlias": ("expr", "function"),
    "Rolling": ("function index_column", "period offset closed_window"),
    "Slice": ("input offset length", ""),
    "Sort": ("expr", "options"),
    "SortBy": ("expr by", "sort_options"),
    "StructEval": ("expr evaluation", "variant"),
    "Ternary": ("predicate truthy falsy", ""),
}
_AGGREGATE_FIELDS = {"input", "propagate_nans", "allow_empty", "maintain_order", "include_nulls"}


class Expression:
    """An immutable expression that compares by value."""

    def __init__(self, raw: Any, children: Sequence["Expression"] = ()) -> None:
        """`children` may be given if they exist already, so that they keep what they cached."""
        self.raw = raw
        self.kind, self.fields = variant(raw)
        if children:
            self.children = tuple(children)

    @staticmethod
    def column(name: str) -> "Expression":
        # Unlike `pl.col`, this never takes a name for a pattern.
        return Expression({"Column": name})

    @staticmethod
    def of(expression: pl.Expr) -> "Expression":
        """For expressions of our own; a user's may hold a UDF, which this would pickle."""
        return Expression(msgspec.msgpack.decode(expression.meta.serialize()))

    @staticmethod
    def build(recipe: Callable[..., pl.Expr], *operands: "Expression") -> "Expression":
        """What `recipe` makes of the operands; they are not serialised again."""
        names = [helper_name(f"operand_{number}") for number in range(len(operands))]
        outline = Expression.of(recipe(*map(pl.col, names)))
        return outline.with_columns_replaced(dict(zip(names, operands, strict=True)))

    @cached_property
    def encoded(self) -> bytes:
        return msgspec.msgpack.encode(self.raw)

    @cached_property
    def polars(self) -> pl.Expr:
        return pl.Expr.deserialize(self.encoded)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.encoded == other.encoded

    def __hash__(self) -> int:
        return hash(self.encoded)

    def __str__(self) -> str:
        return _NAMELESS_CALL.sub(lambda match: match[1] or ".python_udf(", str(self.polars))

    @cached_property
    def _operation(self) -> tuple[str, Any]:
        if self.kind == "Agg":
            name, options = variant(self.fields)
            return f"Agg.{name}", options
        if self.kind == "BinaryExpr":
            return self.fields["op"], None
        if self.kind != "Function":
            return self.kind, self.fields
        name, options = variant(self.fields["function"])
        is_enum = isinstance(options, str) or (isinstance(options, dict) and len(options) == 1)
        if is_enum and (inner := variant(options))[0][0].isupper():
            return f"{name}.{inner[0]}", inner[1]
        return name, options

    @property
    def operation(self) -> str:
        """Such as `Column`, `Plus`, `Agg.Sum`, `CumSum` or `Boolean.IsIn`."""
        return self._operation[0]

    @property
    def options(self) -> Any:
        return self._operation[1]

    @cached_property
    def _paths(self) -> list[_Path]:
        if self.kind in _LEAVES:
            return []
        if self.kind == "KeepName":
            return [(self.kind,)]
        if self.kind == "Alias":
            return [(self.kind, 0)]
        if self.kind == "Agg":
            return [_aggregate_input(self.fields)]
        if self.kind not in _FIELDS:
            raise Unsupported(f"the expression kind {self.kind} is unknown")
        operands, others = (names.split() for names in _FIELDS[self.kind])
        if not set(operands) <= self.fields.keys() <= {*operands, *others}:
            raise Unsupported(f"the expression kind {self.kind} has unknown fields")
        return [(self.kind, *path) for name in operands for path in _in(name, self.fields[name])]

    @cached_property
    def children(self) -> tuple["Expression", ...]:
        return tuple(
            Expression(functools.reduce(lambda raw, key: raw[key], path, self.raw))
            for path in self._paths
        )

    @property
    def operands(self) -> tuple["Expression", ...]:
        """The children that are evaluated on the table, not on list elements or fields."""
        return self.children[:1] if self.kind in ("Eval", "StructEval") else self.children

    @property
    def evaluations(self) -> tuple["Expression", ...]:
        """The other children."""
        return self.children[len(self.operands) :]

    def bound_to(self, element: "Expression") -> "Expression":
        """With `element` in the place of `pl.element()`."""
        if self.kind == "Element":
            return element
        children = self.operands if self.kind == "Eval" else self.children
        return self.with_children([each.bound_to(element) for each in children])

    def with_fields_of(self, struct: "Expression") -> "Expression":
        """With the fields of `struct` in the place of `pl.field()`."""
        if self.kind == "Field":
            return Expression.build(lambda x: x.struct.field(*self.fields), struct)
        children = self.operands if self.kind == "StructEval" else self.children
        return self.with_children([each.with_fields_of(struct) for each in children])

    def dtypes_inside(self, dtypes: Dtypes) -> Dtypes:
        """Resolves parts of its `evaluations`, given what resolves its operand."""
        outer = self.operands[0]

        def bound(node: Expression) -> Expression:
            if self.kind == "Eval" and variant(self.fields["variant"])[0] == "Cumulative":
                return node.bound_to(outer)
            if self.kind == "Eval":
                element = Expression.build(lambda x: x.explode(empty_as_null=False), outer)
                return node.bound_to(element)
            return node.with_fields_of(outer)

        def resolve(parts: Sequence[Expression]) -> list[pl.DataType]:
            try:
                return dtypes([*map(bound, parts)])
            except pl.exceptions.PolarsError as error:  # As for several fields at once.
                raise Unsupported("a type inside a list or struct evaluation is unknown") from error

        return resolve

    def with_children(self, children: Sequence["Expression"]) -> "Expression":
        """Replace the leading children. Gives `self` if they are the same objects."""
        if sum(map(operator.is_, children, self.children)) == len(children):
            return self
        if self.kind in ("Function", "AnonymousFunction"):
            return self.with_inputs([*children, *self.children[len(children) :]])
        raw = self.raw
        for path, child in zip(self._paths, children, strict=False):
            raw = _replaced(raw, path, child.raw)
        return Expression(raw, [*children, *self.children[len(children) :]])

    def on_columns(self, *names: str) -> "Expression":
        """With these columns as its leading children."""
        return self.with_children([*map(Expression.column, names)])

    def with_inputs(self, inputs: Sequence["Expression"]) -> "Expression":
        """Give a function any number of inputs."""
        fields = {**self.fields, "input": [each.raw for each in inputs]}
        return Expression({self.kind: fields}, inputs)

    def walk(self) -> Iterator["Expression"]:
        pending = [self]
        while pending:
            expression = pending.pop()
            yield expression
            pending.extend(reversed(expression.children))

    @cached_property
    def columns(self) -> frozenset[str]:
        if self.kind == "Column":
            return frozenset([self.fields])
        # From the leaves up, so that every part keeps its own.
        parts, pending = [], list(self.children)
        while pending:
            if "columns" not in vars(part := pending.pop()):
                parts.append(part)
                pending += part.children
        for part in reversed(parts):
            part.columns  # noqa: B018
        if len(self.children) == 1:
            return self.children[0].columns
        return frozenset().union(*[each.columns for each in self.children])

    @cached_property
    def analyses(self) -> dict[Hashable, Any]:
        """What the translator has found out about it, which spares it a walk for each parent."""
        return {}

    @cached_property
    def reads_rows(self) -> bool:
        """Whether it reads anything of the table or group, if only its length."""
        if self.columns:
            return True
        pending = [self]
        while pending:
            node = pending.pop()
            if node.kind in _READS_ROWS:
                return True
            if node.kind == "StructEval":  # Its evaluations see the table too.
                inner = (each for evaluation in node.evaluations for each in evaluation.walk())
                if any(each.kind in ("Len", "Over", "Rolling") for each in inner):
                    return True
            pending.extend(node.operands)
        return False

    @cached_property
    def may_vary(self) -> bool:
        """Whether the outermost function can give two results for the same operands."""
        if self.operation in _MAY_DRAW:
            return is_random(self.fields["function"])
        if self.kind in ("Eval", "StructEval"):
            return not all(each.is_repeatable for each in self.evaluations)
        return self.operation in UNREPEATABLE

    @property
    def is_repeatable(self) -> bool:
        """Whether it may be evaluated twice, or on each rank, and still give one result."""
        return not any(each.may_vary for each in self.walk())

    @cached_property
    def is_constant(self) -> bool:
        """Whether each rank can compute it for itself. It may have any length."""
        return not self.reads_rows and self.is_repeatable

    @property
    def column_name(self) -> str | None:
        """The name of the column that this is, if it is nothing more."""
        bare = self.without_alias()
        return bare.fields if bare.kind == "Column" else None

    def without_alias(self) -> "Expression":
        if self.kind in ("Alias", "KeepName", "RenameAlias"):
            return self.children[0].without_alias()
        return self

    def alias(self, name: str) -> "Expression":
        return Expression({"Alias": [self.raw, name]}, [self])

    def function(self, function: Any, *arguments: Any) -> "Expression":
        """The serialised `function` applied to this, and to further serialised expressions."""
        return Expression({"Function": {"input": [self.raw, *arguments], "function": function}})

    def cast(self, dtype: pl.DataType, *, strict: bool = True) -> "Expression":
        return Expression.build(lambda x: x.cast(dtype, strict=strict), self)

    def with_columns_replaced(self, replacements: Mapping[str, "Expression"]) -> "Expression":
        if self.kind == "Column":
            return replacements.get(self.fields, self)
        return self.with_children([e.with_columns_replaced(replacements) for e in self.children])

    def with_columns_renamed(self, names: Mapping[str, str]) -> "Expression":
        """Read other columns. Struct fields that are named after the old ones keep the names."""
        moved = {old: names[old] for old in self.columns if names.get(old, old) != old}
        columns = {old: Expression.column(new).alias(old) for old, new in moved.items()}
        return self.with_columns_replaced(columns) if columns else self


def _in(name: str, value: Any) -> list[_Path]:
    if name == "order_by":
        return [] if value is None else [(name, 0)]
    if isinstance(value, list):
        return [(name, position) for position in range(len(value))]
    return [(name,)]


def _aggregate_input(fields: Any) -> _Path:
    name, contents = variant(fields)
    if isinstance(contents, list):
        return ("Agg", name, 0)
    if isinstance(contents, dict) and "input" in contents:
        if not contents.keys() <= _AGGREGATE_FIELDS:
            raise Unsupported(f"the aggregation {name} has unknown fields")
        return ("Agg", name, "input")
    return ("Agg", name)


def _replaced(raw: Any, path: _Path, value: Any) -> Any:
    if not path:
        return value
    copy = raw.copy()
    copy[path[0]] = _replaced(raw[path[0]], path[1:], value)
    return copy


def column(name: str) -> pl.Expr:
    """`pl.col`, for a name that may look like a pattern."""
    return Expression.column(name).polars if is_pattern(name) else pl.col(name)


def is_pattern(name: str) -> bool:
    return name == "*" or name.startswith("^")
