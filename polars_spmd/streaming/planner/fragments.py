"""Groups a plan's operators into fragments, under the numbers that the user is shown."""

from dataclasses import dataclass

from polars_spmd.common.graph import count_readers
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.planner.physical import PhysicalPlan, Stage


@dataclass(slots=True)
class Fragment:
    """A chain of operators of which only the first may need an exchange.

    With a GPU, either all of them run there or none does.
    """

    number: int
    sources: list[int]
    # Of the first operator.
    stage: Stage
    operators: list[Operator]


def fragments_of(plan: PhysicalPlan) -> list[Fragment]:
    """In the order of their numbers, in which each comes after its sources."""
    readers = count_readers(plan.operators)
    fragments: list[Fragment] = []
    homes: dict[Operator, Fragment] = {}
    for stage in plan.stages:
        operator, inputs = stage.operator, stage.operator.inputs
        follows = len(inputs) == 1 and readers[inputs[0]] == 1 and not stage.exchanges
        if follows and plan.on_cpu.get(operator) == plan.on_cpu.get(inputs[0]):
            home = homes[inputs[0]]
        else:
            home = Fragment(len(fragments), [homes[i].number for i in inputs], stage, [])
            fragments.append(home)
        home.operators.append(operator)
        homes[operator] = home
    return fragments
