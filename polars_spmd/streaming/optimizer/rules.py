"""The optimiser's rules, in order. Polars cannot apply them, since they cross exchanges."""

from collections.abc import Sequence

from polars_spmd.common.graph import inputs_first
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.sources import Source
from polars_spmd.streaming.optimizer.columns import drop_unused_columns
from polars_spmd.streaming.optimizer.estimates import annotate
from polars_spmd.streaming.optimizer.join_order import reorder_joins
from polars_spmd.streaming.optimizer.order import mark_ordered
from polars_spmd.streaming.optimizer.predicates import push_down_predicates
from polars_spmd.streaming.optimizer.range_partitioning import choose_ranges, key_classes
from polars_spmd.streaming.optimizer.scan_guards import guard_scans, mark_join_inputs
from polars_spmd.streaming.optimizer.sharing import unshare_sources
from polars_spmd.streaming.optimizer.slices import push_down_slices
from polars_spmd.streaming.runtime.settings import Settings


def apply_rules(results: Sequence[Operator], settings: Settings) -> None:
    """Change the plan under `results` in place. They need no statistics."""
    unshare_sources(results)
    push_down_slices(results, settings.top_k_rows)
    push_down_predicates(results)
    drop_unused_columns(results)
    mark_ordered(results)
    operators = inputs_first(results)
    guard_scans(operators)
    mark_join_inputs(operators)


def apply_cost_based_rules(results: Sequence[Operator], settings: Settings, ranks: int) -> None:
    """With the sources' statistics: choose the ranges that scans read, and the order of joins."""
    operators = inputs_first(results)
    if not any(isinstance(each, Source) and each.statistics for each in operators):
        return
    for operator in operators:
        annotate(operator)
    choose_ranges(key_classes(operators), ranks, settings.placement_slack)
    if reorder_joins(operators, settings.reordering_gain):
        for operator in set(inputs_first(results)).difference(operators):
            annotate(operator)
