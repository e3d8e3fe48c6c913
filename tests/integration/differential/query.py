"""A query under construction. Plain Polars runs each step as it is added, to steer the next."""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import polars as pl

from tests.integration.differential.frames import ORDERED, ROUNDED, Frame, Order, Unfit, expand

POLARS_ERRORS = (Exception, pl.exceptions.PanicException)
_MOST_ROWS = 150
_MOST_GROWTH = 4
_MOST_BYTES = 1 << 23


@dataclass
class Refused(Exception):
    """A last step that has to raise in every engine."""

    frame: Frame
    error: type[Exception]


class Query:
    def __init__(
        self, random: Random, namespace: dict[str, Any], table_count: int, keys: Sequence[str] = ()
    ) -> None:
        """`namespace` holds the tables `rows0`, `rows1` and so on.

        `keys` are the columns that tables in files may be stored by.
        """
        self.random = random
        self.keys = keys
        self.frames: list[Frame] = []
        self._table_count = table_count
        self._namespace = dict(namespace)
        self._statements: list[str] = []
        self._numbers = itertools.count()
        heights = (len(namespace[f"rows{at}"]) for at in range(table_count))
        self.most_rows = max(_MOST_ROWS, _MOST_GROWTH * max(heights))

    def table(self, number: int | None = None) -> Frame:
        """An input: a scan, spread by `engine.partitioned`, or a frame that every rank holds."""
        number = self.random.randrange(self._table_count) if number is None else number
        is_held = not self.keys and self.random.random() < 0.3
        source = f"rows{number}.lazy()" if is_held else f"table{number}"
        return self._record(source, self._namespace[f"rows{number}"], ORDERED, [])

    def other(self) -> Frame:
        """A second input, which is often a part of the plan that is already read."""
        return self.random.choice(self.frames) if self.random.random() < 0.5 else self.table()

    def new_name(self, *, rounded: bool = False) -> str:
        return f"{ROUNDED if rounded else 'c'}{next(self._numbers)}"

    def expand(self, frame: Frame, template: str) -> str:
        return expand(self.random, frame, template, self.random.choice([2, 2, 3]))

    def then(self, frame: Frame, template: str, order: Order | None = None) -> Frame:
        """Call a method on `frame`. By default it keeps the order, if that is determined."""
        source = f"{frame}.{self.expand(frame, template)}"
        return self.add(source, order or Order(frame.order.total), frame)

    def add(
        self, source: str, order: Order, *inputs: Frame, may_refuse: str | None = None
    ) -> Frame:
        """Raise `Refused` for an error that contains `may_refuse`, `Unfit` for any other."""
        try:
            rows = self.rows_of(source)
        except Unfit as unfit:
            if may_refuse and may_refuse in str(unfit.__cause__):
                frame = self._record(source, pl.DataFrame(), order, inputs)
                raise Refused(frame, type(unfit.__cause__)) from None
            raise
        emptied = rows.is_empty() and not any(each.rows.is_empty() for each in inputs)
        is_too_large = len(rows) > self.most_rows or rows.estimated_size() > _MOST_BYTES
        if is_too_large or not rows.width or (emptied and self.random.random() < 0.9):
            raise Unfit
        return self._record(source, rows, order, inputs)

    def rows_of(self, source: str) -> pl.DataFrame:
        try:
            with warnings.catch_warnings(action="ignore"):
                return eval(source, self._namespace).collect(engine="in-memory")
        except POLARS_ERRORS as error:
            raise Unfit from error

    def _record(self, source: str, rows: pl.DataFrame, order: Order, inputs: Any) -> Frame:
        number = len(self._statements)
        statements = frozenset({number}).union(*(each.statements for each in inputs))
        frame = Frame(f"q{number}", rows, order if len(rows) > 1 else ORDERED, statements)
        self._statements.append(f"{frame} = {source}")
        self._namespace[frame.variable] = rows.lazy()
        self.frames.append(frame)
        return frame

    def in_order(self, frame: Frame) -> Frame:
        """`frame`, sorted until only equal rows tie if its order is not determined."""
        if frame.order.total:
            return frame
        names = self.random.sample(frame.exact, len(frame.exact))
        return self.then(frame, f"select({frame.exact}).sort({names}, descending=<flag>)", ORDERED)

    def source(self, frame: Frame) -> str:
        """The definition of a function `query` that gives `frame`."""
        parameters = ", ".join(f"table{number}" for number in range(self._table_count))
        lines = [*(self._statements[at] for at in sorted(frame.statements)), f"return {frame}"]
        return f"def query({parameters}):\n" + "".join(f"    {line}\n" for line in lines)
