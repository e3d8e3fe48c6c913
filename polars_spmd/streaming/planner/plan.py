"""From the steps of a query to a plan whose exchanges have their numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from polars_spmd.common.graph import inputs_first
from polars_spmd.streaming.dsl.fingerprint import spread_table
from polars_spmd.streaming.dsl.steps import Step
from polars_spmd.streaming.gpu.placement import CpuOperators, place
from polars_spmd.streaming.operators.base import Operator, Run
from polars_spmd.streaming.operators.fallback import Fallback
from polars_spmd.streaming.operators.results import Result
from polars_spmd.streaming.optimizer import optimize
from polars_spmd.streaming.runtime.exchanges import Exchange, Exchanges, Kind
from polars_spmd.streaming.runtime.settings import Settings
from polars_spmd.streaming.translate import translate

_STEALING_ROWS_WITH_UDF = 1 << 12


@dataclass(frozen=True)
class Stage:
    operator: Operator
    exchanges: Sequence[Exchange]
    run: Run


@dataclass(frozen=True)
class Plan:
    stages: Sequence[Stage]
    results: Sequence[Result]
    settings: Settings
    survey: Exchange
    exchanges: Exchanges
    # Empty without a GPU.
    on_cpu: CpuOperators
    # They keep alive the Python objects that the operators' expressions refer to.
    roots: Sequence[Step]

    def runs(self) -> dict[Operator, Run]:
        """After the survey. Joins that it has reordered take the numbers after all others."""
        planned = {stage.operator: stage.run for stage in self.stages}
        operators = inputs_first(list[Operator](self.results))
        return {each: planned.get(each) or each.lower(self.exchanges) for each in operators}

    @property
    def fallbacks(self) -> list[Fallback]:
        return [stage.operator for stage in self.stages if isinstance(stage.operator, Fallback)]

    def observe(self) -> list[Any]:
        """What this rank sees of the query's inputs."""
        return [stage.operator.observe() for stage in self.stages]

    def agree(self, observations: Sequence[Sequence[Any]]) -> None:
        """Take in what every rank saw. From here on, all ranks decide from the same facts."""
        for stage, by_rank in zip(self.stages, zip(*observations, strict=True), strict=True):
            stage.operator.agree(by_rank)


def plan_query(
    roots: Sequence[Step], finish: Callable[[Operator], Result], settings: Settings
) -> Plan:
    """Plan locally, from the query alone, so that equal queries give equal plans."""
    if any(step.objects and not spread_table(step) for step in inputs_first(roots)):
        # A UDF can make even a few rows worth spreading.
        settings = replace(
            settings,
            spread_rows=min(settings.spread_rows, 2),
            stealing_rows=min(settings.stealing_rows, _STEALING_ROWS_WITH_UDF),
        )
    results = [each if isinstance(each, Result) else finish(each) for each in translate(roots)]
    optimize(results, settings)
    exchanges = Exchanges()
    stages = []
    for operator in inputs_first(list[Operator](results)):
        declared_before = len(exchanges.declared)
        run = operator.lower(exchanges)
        stages.append(Stage(operator, exchanges.declared[declared_before:], run))
    survey = exchanges.add(Kind.ALL_GATHER, "samples of the sources")
    on_cpu: CpuOperators = {}
    if settings.device is not None:
        on_cpu = place([stage.operator for stage in stages], settings.device)
        if any(each.refused for operator, each in on_cpu.items() if operator.inputs):
            # Joins in a new order are new operators, which cuDF has not been asked about.
            settings = replace(settings, reordering_gain=0)
    return Plan(stages, results, settings, survey, exchanges, on_cpu, roots)
