"""A query under construction. Plain Polars runs each step as it is added, to steer the next."""

import itertools
import warnings
from dataclasses import dataclass
from random import Random
from typing import Any

import polars as pl

from tests.differential.frames import ORDERED, ROUNDED, Frame, Order, Unfit, expand

POLARS_ERRORS = (Exception, pl.exceptions.PanicException)
_MOST_ROWS = 150


@dataclass
class Refused(Exception):
    """A last step that has to raise in every engine."""

    frame: Frame
    error: type[Exception]


class Query:
    def __init__(self, random: Random, namespace: dict[str, Any], table_count: int) -> None:
        """`namespace` holds the tables `rows0`, `rows1` and so on."""
        self.random = random
        self.frames: list[Frame] = []
        self._table_count = table_count
        self._namespace = dict(namespace)
        self._statements: list[str] = []
        self._numbers = itertools.count()

    def table(self) -> Frame:
        """An input: spread by `engine.partitioned`, or a plain frame that every rank holds."""
        number = self.random.randrange(self._table_count)
        source = f"table{number}" if self.random.random() < 0.7 else f"rows{number}.lazy()"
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
            with warnings.catch_warnings(action="ignore"):
                rows = eval(source, self._namespace).collect(engine="in-memory")
        except POLARS_ERRORS as error:
            if may_refuse and may_refuse in str(error):
                frame = self._record(source, pl.DataFrame(), order, inputs)
                raise Refused(frame, type(error)) from None
            raise Unfit from error
        emptied = rows.is_empty() and not any(each.rows.is_empty() for each in inputs)
        if len(rows) > _MOST_ROWS or not rows.width or (emptied and self.random.random() < 0.9):
            raise Unfit
        return self._record(source, rows, order, inputs)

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
