"""What the generator knows about an intermediate result, and the expressions that fit it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from random import Random

import numpy as np
import polars as pl

from tests.integration.differential.grammar import RULES

# The start of the name of a column whose last digits depend on the order of float additions.
ROUNDED = "rounded"
_CHOICE = re.compile(r"\{([^{}]*)\}")
_SYMBOL = re.compile(r"<([a-z][a-z ]*)>")


class Unfit(Exception):
    """This table has no columns for the step that was drawn; draw another."""


@dataclass(frozen=True)
class Order:
    """How much of the row order Polars guarantees."""

    total: bool = True
    # Otherwise: columns whose values are in a determined order, as after a sort with ties.
    by: tuple[str, ...] = ()


ORDERED, UNORDERED = Order(), Order(total=False)


@dataclass(frozen=True)
class Frame:
    variable: str
    # As plain Polars computes it, one step at a time.
    rows: pl.DataFrame
    order: Order
    # The numbers of the statements that it takes to compute it.
    statements: frozenset[int]

    def __str__(self) -> str:
        return self.variable

    @cached_property
    def exact(self) -> list[str]:
        """The columns that may be computed with."""
        return [name for name in self.rows.columns if not name.startswith(ROUNDED)]

    @property
    def is_large(self) -> bool:
        """Too large for a step whose work grows with the square of the height."""
        return len(self.rows) > 500

    @cached_property
    def _names(self) -> dict[str, list[str]]:
        return {}

    def names(self, kind: str) -> list[str]:
        if kind not in self._names:
            self._names[kind] = [name for name in self.exact if _KINDS[kind](self.rows[name])]
        return self._names[kind]


def _is_small_number(values: pl.Series) -> bool:
    """Small enough that its sums are exact, even as Float32 unless the column is long."""
    if not (values.dtype.is_integer() or values.dtype.is_float()):
        return False
    if values.dtype == pl.Float16 or (values.dtype == pl.Float32 and len(values) > 150):
        return False
    sizes = np.abs(values.cast(pl.Float64).to_numpy())
    return not (sizes[np.isfinite(sizes)] > 2000).any()


_KINDS: dict[str, Callable[[pl.Series], bool]] = {
    "": lambda values: True,
    "number": _is_small_number,
    "finite": lambda values: _is_small_number(values) and values.is_finite().all(),
    "integer": lambda values: values.dtype.is_integer(),
    "boolean": lambda values: values.dtype == pl.Boolean,
    "decimal": lambda values: values.dtype.is_decimal(),
    "text": lambda values: values.dtype in (pl.String, pl.Categorical, pl.Enum),
    "time": lambda values: values.dtype in (pl.Date, pl.Datetime),
    "index": lambda values: (
        values.dtype in (pl.Date, pl.Datetime)
        or (values.dtype in (pl.Int32, pl.Int64) and _is_small_number(values))
    ),
    "flat": lambda values: not values.dtype.is_nested(),
    "list": lambda values: values.dtype == pl.List,
    "struct": lambda values: values.dtype == pl.Struct,
}


def pick(random: Random, frame: Frame, kind: str = "") -> str:
    if names := frame.names(kind):
        return random.choice(names)
    raise Unfit


def expand(random: Random, frame: Frame, template: str, depth: int = 2) -> str:
    """Make every choice in `template`, and replace every symbol of the grammar."""

    def replace(match: re.Match[str]) -> str:
        symbol = match[1]
        if symbol == "or":
            return "|"
        if symbol.endswith("name"):
            return repr(pick(random, frame, symbol.removesuffix("name").strip()))
        if symbol.endswith("column"):
            return f"col({pick(random, frame, symbol.removesuffix('column').strip())!r})"
        if symbol == "comparison":  # Both sides need the same type, whichever it is.
            return expand(random, frame, random.choice(_COMPARISONS)).replace(
                "@", expand(random, frame, "<column>")
            )
        if symbol == "height":
            return str(len(frame.rows))
        if symbol == "bounds":
            return bounds(random, frame, pick(random, frame, "flat"))
        barred = "!" * (not frame.order.total) + "$" * frame.is_large
        lines = [each for each in RULES[symbol] if not any(mark in each[:2] for mark in barred)]
        line = random.choice(lines) if random.random() < depth * 0.5 else lines[0]
        try:
            return expand(random, frame, line.lstrip("!$"), depth - 1)
        except Unfit:
            return expand(random, frame, lines[0], 0)

    chosen = _CHOICE.sub(lambda match: random.choice(match[1].split("|")), template)
    return _SYMBOL.sub(replace, chosen)


def bounds(random: Random, frame: Frame, name: str) -> str:
    """A comparison of a column with values from it, of the kind that statistics can rule out."""
    values = frame.rows[name].drop_nulls()
    if values.is_empty():
        raise Unfit
    drawn = values[random.choices(range(len(values)), k=2)].sort()
    low, high = (_literal(random, drawn[at : at + 1]) for at in (0, 1))
    column = f"col({name!r})"
    return random.choice(
        [
            *(f"({column} {each} {low})" for each in ("<", "<=", "==", "!=")),
            *(f"({column} {each} {high})" for each in (">", ">=")),
            f"({low} > {column})",
            f"{column}.is_between({low}, {high})",
            f"{column}.is_in(pl.concat_list({low}, {high}))",
            f"{column}.is_in([{_python(drawn[:1])}, {_python(drawn[1:])}])",
            f"(({column} <= {low}) | ({column} > {high}))",
        ]
    )


def _literal(random: Random, value: pl.Series) -> str:
    dtype = value.dtype
    if dtype.is_temporal() and (getattr(dtype, "time_zone", None) or random.random() < 0.5):
        return f"pl.lit({value.to_physical().item()}).cast(pl.{dtype!r})"
    return f"pl.lit({_python(value)})"


def _python(value: pl.Series) -> str:
    return repr(value.item()).replace("datetime.", "")


_COMPARISONS = (
    "(@ {==|!=|<} @.drop_nulls().sort().first())",
    "@.is_in(@.filter(<boolean>).implode())",
    "@.eq_missing(@.sort().last())",
)
