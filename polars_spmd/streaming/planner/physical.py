"""The physical plan: stages with numbered exchanges, and the one pass that lowers to it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from polars_spmd.common.graph import count_readers
from polars_spmd.streaming.exchange.distribution import Distribution, InOriginalOrder, Strategies
from polars_spmd.streaming.exchange.range_shuffle import SortedByPosition
from polars_spmd.streaming.gpu.placement import CpuOperators, place
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.planner.labels import Labels
from polars_spmd.streaming.planner.logical import LogicalPlan
from polars_spmd.streaming.runtime.exchanges import Exchange, Exchanges


@dataclass(frozen=True)
class Stage:
    """An operator, between the exchanges that its strategies need and one that restores order."""

    operator: Operator
    strategies: Strategies
    restored_order: Distribution | None
    # All of them, the operator's own included. A run may find that it can skip any.
    exchanges: Sequence[Exchange]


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


@dataclass(frozen=True)
class PhysicalPlan:
    """A graph of stages, whose edges are their operators' inputs. It runs once."""

    # Each after its inputs.
    stages: Sequence[Stage]
    logical: LogicalPlan
    # Empty without a GPU.
    on_cpu: CpuOperators

    @property
    def operators(self) -> list[Operator]:
        return [stage.operator for stage in self.stages]

    def fragments(self) -> list[Fragment]:
        """The stages as `explain` and profiles group them. Each comes after its sources."""
        readers = count_readers(self.operators)
        fragments: list[Fragment] = []
        homes: dict[Operator, Fragment] = {}
        for stage in self.stages:
            operator, inputs = stage.operator, stage.operator.inputs
            follows = len(inputs) == 1 and readers[inputs[0]] == 1 and not stage.exchanges
            if follows and self.on_cpu.get(operator) == self.on_cpu.get(inputs[0]):
                home = homes[inputs[0]]
            else:
                home = Fragment(len(fragments), [homes[i].number for i in inputs], stage, [])
                fragments.append(home)
            home.operators.append(operator)
            homes[operator] = home
        return fragments

    def gpu_refusals(self) -> Iterator[tuple[str, str]]:
        """The operators that the user should know run on the CPU, each with the reason."""
        labels = Labels(self.operators)
        for each in dict.fromkeys(self.on_cpu.values()):
            if each.refused is not None:
                yield labels.describe(each.refused), each.reason


def lower(plan: LogicalPlan) -> PhysicalPlan:
    """Insert the exchanges. They are numbered in the order of the plan, the same on every rank."""
    operators, exchanges, device = plan.operators, Exchanges(), plan.settings.device
    on_cpu = {} if device is None else place(operators, device)
    return PhysicalPlan([_stage(each, exchanges) for each in operators], plan, on_cpu)


def _stage(operator: Operator, exchanges: Exchanges) -> Stage:
    first, strategies = len(exchanges.declared), {} if operator.resumable else operator.strategies()
    required = [each for by_input in strategies.values() for each in by_input if each is not None]
    for distribution in required:
        distribution.declare(exchanges)
    operator.declare(exchanges)
    restored_order = None
    if any(each.keeps_order for each in required):
        restored_order = SortedByPosition() if operator.repeats_positions else InOriginalOrder()
        restored_order.declare(exchanges)
    return Stage(operator, strategies, restored_order, exchanges.declared[first:])
