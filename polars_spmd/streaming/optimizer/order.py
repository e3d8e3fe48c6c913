"""Finds the operators whose row order has to be kept, which can cost an exchange."""

from collections.abc import Sequence

from polars_spmd.common.graph import count_readers, inputs_first
from polars_spmd.streaming.operators.base import Operator


def mark_ordered(results: Sequence[Operator]) -> None:
    """An order is kept if Polars promises one and something later can tell."""
    operators = inputs_first(results)
    readers = count_readers(operators)
    promised: dict[Operator, bool] = {}
    for operator in operators:
        # Whatever order a shared table came in, its readers may rely on seeing the same one.
        inputs_do = [promised[each] or readers[each] > 1 for each in operator.inputs]
        promised[operator] = operator.defines_order(inputs_do)

    observed = set(results)
    for operator in reversed(operators):
        operator.ordered = promised[operator] and operator in observed
        observations = zip(operator.inputs, operator.observes_order(), strict=True)
        observed.update(source for source, matters in observations if matters)
