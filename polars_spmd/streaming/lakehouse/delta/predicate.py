"""Turns the SQL predicate of a Delta overwrite into an expression."""

import re

import polars as pl

from polars_spmd.common.graph import inputs_first
from polars_spmd.common.schemas import Schema, empty_frame
from polars_spmd.common.text import escaped
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.steps import StepReader

# The operations that mean the same in Polars' SQL as in that of `deltalake`. Arithmetic does
# not: it overflows and divides otherwise.
_SAME = frozenset(
    """
    Alias Column Literal Eq NotEq Lt LtEq Gt GtEq EqValidity NotEqValidity And Or LogicalAnd
    LogicalOr Boolean.Not Boolean.IsIn Boolean.IsBetween Boolean.IsNull
    Boolean.IsNotNull StringExpr.StartsWith StringExpr.EndsWith StringExpr.Contains
    StringExpr.Lowercase StringExpr.Uppercase Sql.IsIn
    """.split()  # noqa: SIM905
)
_SAME_FOR_CONSTANTS = ("StringExpr.Strptime", "Negate")
_TIME = r"\d:\d\d(\.\d+)?"
# Polars has folded these away by the time it shows the expression. Each is a pattern in the text,
# the type of a column with which it selects other rows than in `deltalake`, and a description.
_DIFFERENT = [
    (r"\b(between|in)\b", pl.Float32(), "IN or BETWEEN"),
    (rf"{_TIME}\s*[+-](?!00:?00)\d\d", pl.Datetime("us"), "a time with an offset"),
    (rf"^(?=.*\btimestamp\b).*{_TIME}", pl.Date(), "a TIMESTAMP with a time of day"),
]
_REMEDY = "Use columns, constants and comparisons, or pass a Polars expression"


def parse(predicate: str, schema: Schema) -> pl.Expr:
    shown = escaped(repr(predicate))
    if "\\" in predicate and re.search(r"(?i)like\b", predicate):
        raise ValueError(
            f"the predicate {shown} has LIKE and a backslash, which may not mean here what it "
            f"does in deltalake. {_REMEDY}"
        )
    try:
        pl.sql_expr(predicate)  # So that it is one expression, and no more.
        # In a query, unlike on its own, a text constant takes the type of its column.
        query = empty_frame(schema).lazy().sql(f"SELECT ({predicate}\n) AS matches FROM self")
        query.collect(engine="in-memory")
    except pl.exceptions.PolarsError as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"the predicate {shown} cannot be used: {cause}. {_REMEDY}") from None
    _, *steps = inputs_first([StepReader().read(query)])
    if [step.kind for step in steps] != ["Select"]:
        raise ValueError(f"the predicate {shown} is no test of a single row. {_REMEDY}")
    (expression,) = map(Expression, steps[0].fields["expr"])
    for pattern, dtype, what in _DIFFERENT:
        names = sorted(name for name in expression.columns if schema[name] == dtype)
        if names and re.search(pattern, predicate, re.IGNORECASE | re.DOTALL):
            raise ValueError(
                f"the predicate {shown} has {what} and the {dtype.base_type()} column "
                f"{escaped(names[0])}, which may not mean here what they do in deltalake. {_REMEDY}"
            )
    for each in expression.walk():
        name = each.options if each.operation == "Sql.Binary" else each.operation or each.kind
        if name not in _SAME and not (each.is_constant and _is_same_constant(each, name)):
            raise ValueError(
                f"the predicate {shown} uses {name}, which may not mean here what it does in "
                f"deltalake. {_REMEDY}"
            )
    return expression.without_alias().polars


def _is_same_constant(constant: Expression, name: str) -> bool:
    if name == "Cast":  # Fractions are rounded otherwise.
        (dtype,) = pl.select(constant.polars).dtypes
        return not (dtype.is_decimal() or dtype.is_float())
    return name in _SAME_FOR_CONSTANTS
