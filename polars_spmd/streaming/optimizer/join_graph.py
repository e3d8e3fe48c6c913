"""Several inner joins in a row, as tables and the columns that must be equal in any order."""

from collections import Counter
from typing import NamedTuple

from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.join.logical import JoinKey
from polars_spmd.streaming.operators.join.strategy import Join
from polars_spmd.streaming.operators.rowwise import Project

_MOST_TABLES = 10
_MOST_PROJECTIONS = 8

# A table's number, or two trees that are joined.
Tree = int | tuple["Tree", "Tree"]


class Column(NamedTuple):
    """A column of one of a join graph's tables."""

    table: int
    name: str


def is_free_to_move(operator: Operator) -> bool:
    return (
        isinstance(operator, Join)
        and (operator.how, operator.validate, operator.nulls_equal) == ("inner", "m:m", False)
        and not operator.order_sides
        and all(
            side.schema[name] == key.dtype
            for key in operator.keys
            for side, name in zip(operator.inputs, key.names, strict=True)
        )
    )


class JoinGraph:
    """The tables of the run of inner joins that ends in `join`, and their equal columns."""

    def __init__(self, join: Operator, readers: Counter[Operator]) -> None:
        self._readers = readers
        self.tables: list[Operator] = []
        self.joins: list[Operator] = []
        self.equal_columns: list[list[Column]] = []
        # The order that the user wrote, and the last join's columns.
        self.written, self.outputs = self._add_join(join)

    @property
    def can_be_reordered(self) -> bool:
        # Two equal columns of one table would need a filter, which no join is left to do.
        tables = ([column.table for column in equal] for equal in self.equal_columns)
        return len(self.tables) > 2 and all(len(set(each)) == len(each) for each in tables)

    def _add_join(self, join: Operator) -> tuple[Tree, dict[str, Column]]:
        assert isinstance(join, Join)
        self.joins.append(join)
        (left, ours), (right, theirs) = map(self._add, join.inputs)
        for key in join.keys:
            pair = [ours[key.names[0]], theirs[key.names[1]]]
            touched = [each for each in self.equal_columns if not set(pair).isdisjoint(each)]
            self.equal_columns = [each for each in self.equal_columns if each not in touched]
            self.equal_columns.append(sorted({*pair, *(c for each in touched for c in each)}))
        columns = ours | theirs
        return (left, right), {name: columns[name] for name in join.schema}

    def _add(self, table: Operator) -> tuple[Tree, dict[str, Column]]:
        below, names = table, {name: name for name in table.schema}
        for _ in range(_MOST_PROJECTIONS):
            if not isinstance(below, Project) or below.computed or self._readers[below] > 1:
                break
            names = {name: below.renamed.get(old, old) for name, old in names.items()}
            below = below.inputs[0]
        has_room = len(self.joins) + 1 < _MOST_TABLES
        if has_room and is_free_to_move(below) and self._readers[below] == 1:
            tree, columns = self._add_join(below)
            return tree, {name: columns[old] for name, old in names.items()}
        self.tables.append(table)
        number = len(self.tables) - 1
        return number, {name: Column(number, name) for name in table.schema}

    def needed_from(self, tables: frozenset[int]) -> list[Column]:
        """The columns that a join of these tables hands on: outputs, and keys of later joins."""
        needed = dict.fromkeys(each for each in self.outputs.values() if each.table in tables)
        for equal in self.equal_columns:
            # The first of any tables is also the first of the part of them that holds it.
            inside = [each for each in equal if each.table in tables]
            if 0 < len(inside) < len(equal) and needed.keys().isdisjoint(inside):
                needed[inside[0]] = None
        return list(needed)

    def build(self, tree: Tree) -> Operator:
        """Operators that give the last join's rows by joining in this order."""
        clashes = Counter(name for table in self.tables for name in table.schema)

        def name_of(column: Column) -> str:
            is_unique = clashes[column.name] == 1
            return column.name if is_unique else helper_name(f"table_{column.table}_{column.name}")

        def selected(source: Operator, columns: dict[str, str]) -> Operator:
            schema = {new: source.schema[old] for new, old in columns.items()}
            renamed = {new: old for new, old in columns.items() if new != old}
            return _unordered(Project(source, schema, {}, renamed))

        def joined(tree: Tree) -> tuple[Operator, frozenset[int]]:
            if isinstance(tree, int):
                table = self.tables[tree]
                names = {name_of(Column(tree, name)): name for name in table.schema}
                return selected(table, names), frozenset({tree})
            (left, ours), (right, theirs) = map(joined, tree)
            keys = []
            for equal in self.equal_columns:
                found = [[n for n in map(name_of, equal) if n in s.schema] for s in (left, right)]
                if all(found):
                    keys.append(JoinKey((found[0][0], found[1][0]), left.schema[found[0][0]]))
            join = _unordered(Join(left, right, "inner", keys))
            join.note = "reordered"
            kept = map(name_of, self.needed_from(ours | theirs))
            return selected(join, {name: name for name in kept}), ours | theirs

        outputs = {name: name_of(column) for name, column in self.outputs.items()}
        return selected(joined(tree)[0], outputs)


def _unordered(operator: Operator) -> Operator:
    operator.ordered = False
    return operator
