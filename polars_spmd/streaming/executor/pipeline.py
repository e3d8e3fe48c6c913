"""The steps that every query goes through, from Polars' plan to its rows."""

from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import polars as pl

from polars_spmd.streaming.dsl.steps import Step
from polars_spmd.streaming.executor.commit import committing
from polars_spmd.streaming.executor.execution import execute
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.results import Result
from polars_spmd.streaming.optimizer.rules import apply_cost_based_rules, apply_rules
from polars_spmd.streaming.optimizer.sampling import gather_statistics
from polars_spmd.streaming.planner.logical import LogicalPlan
from polars_spmd.streaming.planner.physical import PhysicalPlan, lower
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.settings import Settings
from polars_spmd.streaming.scans.inputs import Inputs
from polars_spmd.streaming.sinks.transaction import Transaction

if TYPE_CHECKING:
    from polars_spmd.streaming.executor.checkpoints.query import QueryCheckpoints


@dataclass(frozen=True)
class Admission:
    """What a query runs with, once all ranks have entered it."""

    # By rank: what `LogicalPlan.observe` gave there.
    observations: Sequence[Sequence[Any]]
    context: ExecutionContext
    inputs: Inputs
    transaction: Transaction
    # Called once this rank has computed all, and may still fail the query before its commit.
    verify: Callable[[], None] = lambda: None
    checkpoints: "QueryCheckpoints | None" = None


def pipeline(
    roots: Sequence[Step], finish: Callable[[Operator], Result], settings: Settings
) -> Generator[LogicalPlan, Admission, list[pl.DataFrame]]:
    """One query on one rank. It yields to wait for the other ranks, which then takes no thread."""
    plan = LogicalPlan.translated(roots, finish, settings)
    apply_rules(plan.results, plan.settings)
    admitted = yield plan
    plan.agree(admitted.observations)
    context, inputs, saved, job_commit = admitted.context, admitted.inputs, None, None
    if admitted.checkpoints is not None:
        saved, job_commit = admitted.checkpoints.begin(plan, context, inputs)
    gather_statistics(plan.results, context)
    apply_cost_based_rules(plan.results, plan.settings, context.size)
    with saved.saving(plan) if saved else nullcontext() as stages:
        physical = lower(plan)
        with committing(plan, context, inputs, admitted.transaction, job_commit):
            rows = execute(physical, context, stages)
            admitted.verify()
    return rows


class Pipeline:
    """Runs `pipeline` as far as a rank can alone, which gives the `plan` that ranks compare."""

    def __init__(
        self, roots: Sequence[Step], finish: Callable[[Operator], Result], settings: Settings
    ) -> None:
        self._steps = pipeline(roots, finish, settings)
        self.plan = next(self._steps)

    def resume(self, admission: Admission) -> list[pl.DataFrame]:
        """Collective: the remaining steps. Returns this rank's rows of each result."""
        try:
            self._steps.send(admission)
        except StopIteration as end:
            return list(end.value)
        except RuntimeError as error:
            if isinstance(error.__cause__, StopIteration):  # A UDF's, which the generator wrapped.
                raise error.__cause__ from None
            raise
        raise AssertionError("the pipeline yields only once")


def plan_query(
    roots: Sequence[Step], finish: Callable[[Operator], Result], settings: Settings
) -> PhysicalPlan:
    """For `explain`, which is local: it skips agreement and statistics, and lowers what it has."""
    return lower(Pipeline(roots, finish, settings).plan)
