"""Runs a plan so that its sinks' output appears only after every rank has computed everything."""

import polars as pl

from polars_spmd.collectives.errors import QueryCancelledError
from polars_spmd.streaming.executor import execute
from polars_spmd.streaming.planner import Plan
from polars_spmd.streaming.runtime import Runtime
from polars_spmd.streaming.sinks.base import Sink
from polars_spmd.streaming.sinks.transaction import Transaction


def run_and_commit(plan: Plan, runtime: Runtime, transaction: Transaction) -> list[pl.DataFrame]:
    """`execute`, between the steps of the plan's sinks.

    Files are put in place while the query still runs, so that a failure to do so is the query's,
    and no rank returns before they are there. The caller ends the transaction by the outcome.
    """
    sinks = [stage.operator for stage in plan.stages if isinstance(stage.operator, Sink)]
    try:
        if any(each.label == "sink" for each in plan.fallbacks):  # It writes as plain Polars does.
            transaction.will_write_for_good()
        for sink in sinks:
            sink.transaction = transaction
            sink.begin(runtime)
        rows = execute(plan, runtime)
        steps = [(sink.vote, sink.commit, sink.upload, sink.report) for sink in sinks]
        for step_of_each_sink in zip(*steps, strict=True):
            for step in step_of_each_sink:
                runtime.check()
                step(runtime)
        return rows
    except BaseException as error:
        transaction.undo()  # Before the other ranks hear of it, and raise.
        if transaction.has_lost_staging:  # A rank that is interrupted clears up at once.
            raise QueryCancelledError("the query's staging directory has been removed") from error
        raise
    finally:
        for sink in sinks:
            sink.close()
        transaction.sweep()  # The caller may have left while files were still open.
