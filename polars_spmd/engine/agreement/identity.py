"""Identifies a query by its contents, where the order of calls cannot match it across ranks."""

from typing import NamedTuple

from polars_spmd.streaming.dsl import fingerprint
from polars_spmd.streaming.operators.sources import PlainFrame
from polars_spmd.streaming.planner.logical import LogicalPlan


class QueryIdentity(NamedTuple):
    """A digest of a query's plan, and one of the order of its in-memory rows."""

    plan: str
    # Of the in-memory frames whose order can change the answer; empty without any.
    row_order: str

    @property
    def fingerprint(self) -> str:
        return fingerprint.digest(self.plan + self.row_order)


def row_order_of(plan: LogicalPlan) -> str:
    frames = (each for each in plan.operators if isinstance(each, PlainFrame))
    return "".join(each.row_order for each in frames if each.ordered and not each.bounded)
