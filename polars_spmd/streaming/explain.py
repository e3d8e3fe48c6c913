"""A plan as text."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from polars_spmd.streaming.exchanges import Exchange
from polars_spmd.streaming.graph import count_readers
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.planner import Plan


def explain(plan: Plan) -> str:
    """Fragments as written, each with the exchanges that may feed it."""
    readers = count_readers(stage.operator for stage in plan.stages)
    fragments: list[list[str]] = []
    numbers: dict[Operator, int] = {}
    for stage in plan.stages:
        operator, inputs = stage.operator, stage.operator.inputs
        if len(inputs) == 1 and readers[inputs[0]] == 1 and not stage.exchanges:
            numbers[operator] = numbers[inputs[0]]
        else:
            numbers[operator] = len(fragments)
            sources = ", ".join(str(numbers[each]) for each in inputs)
            fragments.append(
                [f"fragment {len(fragments)}" + (f", from {sources}" if inputs else "")]
            )
        lines = fragments[numbers[operator]]
        lines += _exchange_lines(stage.exchanges)
        shared = f" (runs once for {readers[operator]} readers)" if readers[operator] > 1 else ""
        lines.append(f"  {operator.describe()}{shared}")
    return "\n".join(line for lines in fragments for line in lines)


def _exchange_lines(exchanges: Sequence[Exchange]) -> Iterator[str]:
    minor: defaultdict[str, list[str]] = defaultdict(list)
    for each in exchanges:
        if each.is_minor:
            minor[each.purpose].append(str(each.index))
        else:
            yield f"  exchange {each.index}, {each.kind.value}: {each.purpose}"
    if minor:
        uses = (f"{purpose} ({', '.join(indexes)})" for purpose, indexes in minor.items())
        yield f"  exchanges if needed: {', '.join(uses)}"
