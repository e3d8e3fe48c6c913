"""Moves filters towards the scans, so that fewer rows are exchanged."""

from collections import defaultdict
from collections.abc import Sequence

from polars_spmd.common.graph import count_readers, inputs_first
from polars_spmd.streaming.dsl import conditions
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.join.logical import LEFT, RIGHT, JoinKey
from polars_spmd.streaming.operators.join.strategy import Join
from polars_spmd.streaming.operators.rowwise import Filter, RowWise
from polars_spmd.streaming.operators.sources import Source

# More conditions than this do not travel together, which keeps long chains linear to plan.
_MOST_IN_FLIGHT = 64


def push_down_predicates(results: Sequence[Operator]) -> None:
    operators = inputs_first(results)
    readers = count_readers(operators)
    # Conditions on an operator's output. A shared operator gets none: they are one reader's.
    arriving: defaultdict[Operator, list[Expression]] = defaultdict(list)
    above: defaultdict[Operator, list[Expression]] = defaultdict(list)
    on_input: defaultdict[tuple[Operator, int], list[Expression]] = defaultdict(list)
    # Operators whose rows go straight into a condition that can fail.
    guards: set[Operator] = set()

    for operator in reversed(operators):
        pending = list(dict.fromkeys(arriving.pop(operator, [])))
        if len(pending) > _MOST_IN_FLIGHT:
            above[operator], pending = pending, []
        if isinstance(operator, Filter):
            movable = [each for each in operator.conditions if conditions.cannot_fail(each)]
            if len(movable) < len(operator.conditions):
                guards.add(operator)
            # A guard also stays. Otherwise Polars would move the condition that can fail into a
            # concat or group-by after it, and there evaluate both on the same rows.
            if operator not in guards:
                operator.conditions = []
            pending = movable + pending
        if isinstance(operator, RowWise) and operator in guards:
            guards.update(operator.inputs)
        if isinstance(operator, Join):
            pending = [each for each in pending if not _becomes_key(operator, each)]
        for condition in pending:
            moves = operator.pass_down(condition)
            if not moves:
                above[operator].append(condition)
                moves = _implied(operator, condition)
            for position, moved in moves:
                source = operator.inputs[position]
                is_shared = readers[source] > 1
                (on_input[operator, position] if is_shared else arriving[source]).append(moved)

    rebuilt: dict[Operator, Operator] = {}
    for operator in operators:
        if isinstance(operator, Source):
            operator.conditions = above[operator]
        operator.inputs = [
            _filtered(rebuilt[source], on_input[operator, position])
            for position, source in enumerate(operator.inputs)
        ]
        is_spent = isinstance(operator, Filter) and not operator.conditions
        rebuilt[operator] = _filtered(operator.inputs[0] if is_spent else operator, above[operator])


def _filtered(source: Operator, pending: Sequence[Expression]) -> Operator:
    return Filter(source, pending) if pending else source


def _becomes_key(join: Join, condition: Expression) -> bool:
    """Turn an equality between the two sides of a cross or inner join into a key of it."""
    pair = conditions.equated_columns(condition)
    if pair is None or join.how not in ("cross", "inner"):
        return False
    if join.nulls_equal or not join.driving_sides:
        return False
    left, right = (source.schema for source in join.inputs)
    names = pair if pair[0] in left else (pair[1], pair[0])
    if names[LEFT] not in left or left[names[LEFT]] != right.get(names[RIGHT]):
        return False
    if left[names[LEFT]].is_nested() or any(set(names) & set(key.names) for key in join.keys):
        return False
    join.how = "inner"
    join.keys.append(JoinKey(names, left[names[LEFT]]))
    return True


def _implied(operator: Operator, condition: Expression) -> list[tuple[int, Expression]]:
    """For `(a & x) | (b & y)` over a join, `a | b` and `x | y` can go to its sides as well."""
    if not isinstance(operator, Join):
        return []
    weaker = (conditions.implied(condition, source.schema.keys()) for source in operator.inputs)
    return [move for each in weaker if each is not None for move in operator.pass_down(each)]
