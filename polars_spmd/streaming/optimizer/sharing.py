"""Lets each reader of a source read it for itself."""

import copy
from collections.abc import Sequence

from polars_spmd.common.graph import count_readers, inputs_first
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.rowwise import Project
from polars_spmd.streaming.operators.sources import Source

_LONGEST_CHAIN = 4
_MOST_READERS = 8


def unshare_sources(results: Sequence[Operator]) -> None:
    """A shared subplan is kept in memory. For a bare source that would be the whole table."""
    operators = inputs_first(results)
    readers = count_readers(operators)
    for operator in operators:
        for position, source in enumerate(operator.inputs):
            if 1 < readers[source] <= _MOST_READERS and _is_cheap(source):
                operator.inputs[position] = _copied(source)


def _is_cheap(operator: Operator) -> bool:
    for _ in range(_LONGEST_CHAIN):
        if not isinstance(operator, Project):
            break
        if not all(_only_casts(expression) for expression in operator.computed.values()):
            return False
        operator = operator.inputs[0]
    return isinstance(operator, Source) and operator.repeatable


def _only_casts(expression: Expression) -> bool:
    return all(each.kind in ("Alias", "Cast", "Column", "Literal") for each in expression.walk())


def _copied(operator: Operator) -> Operator:
    duplicate = copy.copy(operator)
    duplicate.inputs = [_copied(each) for each in operator.inputs]
    return duplicate
