"""The logical plan: a query's operators, before any exchange is inserted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from polars_spmd.common.graph import inputs_first
from polars_spmd.streaming.dsl.fingerprint import spread_table
from polars_spmd.streaming.dsl.steps import Step
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.fallback import Fallback
from polars_spmd.streaming.operators.results import Result
from polars_spmd.streaming.runtime.settings import Settings
from polars_spmd.streaming.sinks.base import Sink
from polars_spmd.streaming.translate import translate

_STEALING_ROWS_WITH_UDF = 1 << 12


@dataclass(frozen=True)
class LogicalPlan:
    """It follows from the query alone, so equal queries give equal plans on all ranks."""

    results: Sequence[Result]
    settings: Settings
    # They keep alive the Python objects that the operators' expressions refer to.
    roots: Sequence[Step]

    @staticmethod
    def translated(
        roots: Sequence[Step], finish: Callable[[Operator], Result], settings: Settings
    ) -> "LogicalPlan":
        """`finish` says where the rows of a root go, unless that is a sink."""
        steps = inputs_first(roots)
        if any(step.objects and not spread_table(step) for step in steps):
            # A UDF can make even a few rows worth spreading.
            settings = replace(
                settings,
                spread_rows=min(settings.spread_rows, 2),
                stealing_rows=min(settings.stealing_rows, _STEALING_ROWS_WITH_UDF),
                concurrent_rows=0,
                balances_udfs=settings.device is None,
            )
        results = [each if isinstance(each, Result) else finish(each) for each in translate(roots)]
        plan = LogicalPlan(results, settings, roots)
        # A device takes one step at a time. Seeded draws, and the UDFs with state that fall back,
        # give the same answer only in the same order.
        if settings.device or plan.fallbacks or any(step.is_random for step in steps):
            return replace(plan, settings=replace(settings, concurrent_stages=0))
        return plan

    @property
    def operators(self) -> list[Operator]:
        """Each after its inputs."""
        return inputs_first(list[Operator](self.results))

    @property
    def fallbacks(self) -> list[Fallback]:
        return [each for each in self.operators if isinstance(each, Fallback)]

    @property
    def sinks(self) -> list[Sink]:
        return [each for each in self.operators if isinstance(each, Sink)]

    def observe(self) -> list[Any]:
        """What this rank sees of the query's inputs."""
        return [each.observe() for each in self.operators]

    def agree(self, observations: Sequence[Sequence[Any]]) -> None:
        """Take in what every rank saw. From here on, all ranks decide from the same knowledge."""
        for operator, by_rank in zip(self.operators, zip(*observations, strict=True), strict=True):
            operator.agree(by_rank)
