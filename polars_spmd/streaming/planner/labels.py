"""Shows a plan in the user's names for columns, instead of those of helper columns."""

import re
from collections.abc import Iterable

from polars_spmd.streaming.dsl.helper_columns import PREFIX
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.rowwise import Project

# Reordered joins put this before a name that several tables have.
_TABLE = re.compile(rf"{PREFIX}table_\d+_")
_HELPER = re.compile(rf'col\("({PREFIX}\d+)"\)(?:\.alias\("[^"]*"\))?|{PREFIX}\d+')


class Labels:
    """A helper column goes by the name that it later gets, or else by the one that it had.

    One that only holds a part of an expression has neither, and goes by its number, as in `#3`.
    """

    def __init__(self, operators: Iterable[Operator]) -> None:
        renames = [
            (_TABLE.sub("", new), _TABLE.sub("", old))
            for each in operators
            if isinstance(each, Project)
            for new, old in each.renamed.items()
            if new in each.schema and (new.startswith(PREFIX) or old.startswith(PREFIX))
        ]
        self._names: dict[str, str] = {}
        for helper, other in [*((old, new) for new, old in reversed(renames)), *renames]:
            name = self._names.get(other, other)
            if helper.startswith(PREFIX) and not name.startswith(PREFIX):
                self._names.setdefault(helper, name)

    def describe(self, operator: Operator) -> str:
        if isinstance(operator, Project):
            return self.show(operator.describe(self.show))
        return self.show(operator.describe())

    def show(self, text: str) -> str:
        return _HELPER.sub(self._label, _TABLE.sub("", text)) if PREFIX in text else text

    def _label(self, match: re.Match[str]) -> str:
        helper = match[1] or match[0]
        if helper not in self._names:
            return f"#{helper.removeprefix(PREFIX)}"
        return f'col("{self._names[helper]}")' if match[1] else self._names[helper]
