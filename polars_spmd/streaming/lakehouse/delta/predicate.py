"""Turns the SQL predicate of a Delta overwrite into an expression."""

import re
from typing import Any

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
_SAME_FOR_CONSTANTS = ("StringExpr.Strptime", "Negate", "Cast")
_TIME = r"\d:\d\d(\.\d+)?"
_ISO = r"'\d{4}-\d\d-\d\d[\d T:.+Z-]*'"
_TEMPORAL = r"(?:date|timestamp)\b"
# A date or a timestamp from ISO text; other text; a name in quotes; or a comment.
_QUOTED = re.compile(
    rf"(\bcast\s*\(\s*{_ISO}\s*as\s+{_TEMPORAL}\s*\)|{_ISO}\s*::\s*{_TEMPORAL}(?!\s*\(|\s+with)"
    rf"|\b{_TEMPORAL}\s*{_ISO})|('(?:[^']|'')*')|\"[^\"]*\"|`[^`]*`|--.*|/\*[\s\S]*?\*/",
    re.IGNORECASE,
)
# Units, rounding and formats differ. A word before text or a bracket is a type or a function.
_HARMLESS = "and|or|not|in|between|i?like|from|lower|upper|starts_with|ends_with"
_CONVERSION = re.compile(rf"::|\b(?!(?:{_HARMLESS})\b)\w+\s*['(]", re.IGNORECASE)
_DAY_OR_MONTH_FIRST = r"'\s*\d\d?[-/.]\d\d?[-/.]\d"
# Polars has folded these away by the time it shows the expression. Each is a pattern in the text,
# the type of a column with which it selects other rows than in `deltalake`, and a description.
_DIFFERENT: list[tuple[str, Any, str]] = [
    (r"\b(between|in)\b", pl.Float32(), "IN or BETWEEN"),
    (rf"{_TIME}\s*[+-](?!00:?00)\d\d", pl.Datetime("us"), "a time with an offset"),
    (rf"^(?=.*\btimestamp\b).*{_TIME}", pl.Date(), "a TIMESTAMP with a time of day"),
    (_DAY_OR_MONTH_FIRST, pl.Date, "a date that does not begin with its year"),
    (_DAY_OR_MONTH_FIRST, pl.Datetime, "a date that does not begin with its year"),
]
_REMEDY = "Use columns, constants and comparisons, or pass a Polars expression"


def parse(predicate: str, schema: Schema) -> pl.Expr:
    shown = escaped(repr(predicate))
    if what := _different_syntax(predicate):
        raise _refusal(predicate, what)
    try:
        pl.sql_expr(predicate)  # So that it is one expression, and no more.
        # In a query, unlike on its own, a text constant takes the type of its column.
        query = empty_frame(schema).lazy().sql(f"SELECT ({predicate}\n) AS matches FROM self")
        query.collect(engine="in-memory")
    except pl.exceptions.PolarsError as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"the predicate {shown} cannot be used: {cause}. {_REMEDY}") from None
    root = StepReader().read(query)
    if root.kind == "SQL" or not root.known:
        raise ValueError(f"the predicate cannot be used: {root.reason}. {_REMEDY}")
    _, *steps = inputs_first([root])
    if [step.kind for step in steps] != ["Select"]:
        raise ValueError(f"the predicate {shown} is no test of a single row. {_REMEDY}")
    (expression,) = map(Expression, steps[0].fields["expr"])
    for pattern, dtype, what in _DIFFERENT:
        names = sorted(name for name in expression.columns if schema[name] == dtype)
        if names and re.search(pattern, predicate, re.IGNORECASE | re.DOTALL):
            column = f"the {dtype.base_type()} column {escaped(names[0])}"
            raise _refusal(predicate, f"{what} and {column}")
    for each in expression.walk():
        if what := _different_operation(each, schema):
            raise _refusal(predicate, what)
    return expression.without_alias().polars


def _different_syntax(predicate: str) -> str | None:
    if "\\" in predicate and re.search(r"(?i)like\b", predicate):
        return "LIKE and a backslash"
    bare = _QUOTED.sub(lambda match: "''" if match[1] or match[2] else "name", predicate)
    if _CONVERSION.search(bare):
        return "a function, or a cast other than of ISO text to DATE or TIMESTAMP"
    return None


def _different_operation(node: Expression, schema: Schema) -> str | None:
    name = node.options if node.operation == "Sql.Binary" else node.operation or node.kind
    if name in ("And", "Or"):  # Asking for the types along a chain would take quadratic time.
        return None
    dtypes = [empty_frame(schema).select(each.polars).dtypes[0] for each in node.children]
    if pl.Datetime in dtypes and any(each.is_numeric() for each in dtypes):
        return "a timestamp beside a number"
    is_under_not = name == "Cast" and dtypes == [pl.Boolean]
    is_same = name in _SAME or is_under_not or (node.is_constant and name in _SAME_FOR_CONSTANTS)
    return None if is_same else name


def _refusal(predicate: str, what: str) -> ValueError:
    return ValueError(
        f"the predicate {escaped(repr(predicate))} has {what}, which may not mean here what it "
        f"does in deltalake. {_REMEDY}"
    )
