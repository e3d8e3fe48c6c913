"""Commits a plan's sinks, so that their output appears only once every rank has computed all."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from polars_spmd.streaming.planner.logical import LogicalPlan
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.scans.inputs import Inputs
from polars_spmd.streaming.sinks.base import naming_target
from polars_spmd.streaming.sinks.transaction import NO_LISTENER, Transaction

if TYPE_CHECKING:
    from polars_spmd.streaming.executor.checkpoints.commits import JobCommit


@contextmanager
def committing(
    plan: LogicalPlan,
    context: ExecutionContext,
    inputs: Inputs,
    transaction: Transaction,
    job: "JobCommit | None",
) -> Iterator[None]:
    """Around the plan's execution. It also checks that the input files have not changed.

    Files are put in place while the query still runs, so that a failure to do so is the query's,
    and no rank returns before they are there. The caller ends the transaction by the outcome.
    """
    sinks = plan.sinks

    def run(steps: Iterable[Callable[[ExecutionContext], None]]) -> None:
        for sink, step in zip(sinks, steps, strict=True):
            context.check()
            with naming_target(sink.shown_target):
                step(context)

    if any(each.label == "sink" for each in plan.fallbacks):  # It writes as plain Polars does.
        transaction.listener.on_lasting_output()
    for result in (*sinks, *plan.results):
        if result.needs_origin:
            result.origin = inputs.origin_of(result)
    for sink in sinks:
        sink.transaction = transaction
    run(sink.begin for sink in sinks)
    with inputs.verified(context):
        yield
    if not sinks:
        return
    run(sink.vote for sink in sinks)
    run(sink.prepare for sink in sinks)
    if job is not None:
        job.prepare(sinks, transaction)
    # A driver keeps the reports until the outcome is final, so it needs them before a rank can die.
    reports_first = transaction.listener is not NO_LISTENER
    if reports_first:
        run(sink.report for sink in sinks)
    has_callbacks = not reports_first and any(sink.has_callback for sink in sinks)
    # Again under the lock, or two jobs that update one table could each miss the other's change.
    with naming_target(" and ".join(sink.shown_target for sink in sinks)):
        transaction.commit(inputs.verify, has_callbacks=has_callbacks)
    run(sink.publish for sink in sinks)
    if job is not None:
        job.committed()
    if not reports_first:
        run(sink.report for sink in sinks)
