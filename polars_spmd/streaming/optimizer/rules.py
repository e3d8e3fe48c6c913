"""The optimiser's rules, in order. Polars cannot apply them, since they cross exchanges."""

from collections import defaultdict
from collections.abc import Sequence

from polars_spmd.common.graph import count_readers, inputs_first
from polars_spmd.streaming.operators.base import AddsColumns, Operator
from polars_spmd.streaming.operators.positional import Slice
from polars_spmd.streaming.operators.rowwise import Project
from polars_spmd.streaming.operators.sort import Sort, TopK
from polars_spmd.streaming.operators.sources import Source
from polars_spmd.streaming.optimizer.estimates import annotate, expect_join_filters
from polars_spmd.streaming.optimizer.join_order import reorder_joins
from polars_spmd.streaming.optimizer.predicates import push_down_predicates
from polars_spmd.streaming.optimizer.range_partitioning import choose_ranges, key_classes
from polars_spmd.streaming.optimizer.replication import replicate_small_sides
from polars_spmd.streaming.optimizer.scan_guards import guard_scans, mark_join_inputs
from polars_spmd.streaming.optimizer.shared_scans import share_scans, unshare_sources
from polars_spmd.streaming.optimizer.udf_balance import balance_udfs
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
    if settings.balances_udfs:
        balance_udfs(operators)


def apply_cost_based_rules(results: Sequence[Operator], settings: Settings, ranks: int) -> None:
    """From sizes and statistics: the order of joins, and what each scan reads on which ranks."""
    operators = inputs_first(results)
    has_statistics = any(isinstance(each, Source) and each.statistics for each in operators)
    if has_statistics:
        for operator in operators:
            annotate(operator)
        expect_join_filters(operators)
        if reorder_joins(operators, settings.reordering_gain):
            written, operators = set(operators), inputs_first(results)
            for operator in operators:
                if operator not in written:
                    annotate(operator)
    if settings.device is None:
        if share_scans(operators, settings, ranks):
            operators = inputs_first(results)
        if ranks > 1 and settings.replicated_bytes:
            replicate_small_sides(operators, settings, ranks)
    if has_statistics:
        choose_ranges(key_classes(operators), ranks, settings.placement_slack)


def push_down_slices(results: Sequence[Operator], top_k_rows: int) -> None:
    """Move slices towards the data, and turn a slice of a sort into a top-k.

    As in Polars, an expression under a slice is not computed for the rows it cuts off.
    """
    operators = inputs_first(results)
    readers = count_readers(operators)
    moved: dict[Operator, Operator] = {}
    for operator in operators:
        operator.inputs = [moved.get(each, each) for each in operator.inputs]
        if not isinstance(operator, Slice):
            continue
        projections = []
        below = operator.inputs[0]
        while isinstance(below, Project) and readers[below] == 1:
            projections.append(below)
            below = below.inputs[0]
        window: Operator = Slice(below, operator.offset, operator.length)
        is_short = operator.offset >= 0 and operator.offset + operator.length <= top_k_rows
        if type(below) is Sort and readers[below] == 1 and is_short:
            window = TopK(below, operator)
        window.origin_step = operator.origin_step
        if isinstance(below, Source) and readers[below] == 1 and operator.is_head:
            below.row_limit = operator.offset + operator.length
        if projections:
            projections[-1].inputs = [window]
        moved[operator] = projections[0] if projections else window
        readers[moved[operator]] = readers[operator]


def drop_unused_columns(results: Sequence[Operator]) -> None:
    """Afterwards each input has exactly the columns that its operator reads."""
    operators = inputs_first(results)
    needed: defaultdict[Operator, set[str]] = defaultdict(set)
    reads: dict[Operator, list[set[str]]] = {}
    for operator in reversed(operators):
        reads[operator] = operator.narrow(needed[operator])
        for source, names in zip(operator.inputs, reads[operator], strict=True):
            needed[source] |= names

    idle: dict[Operator, Operator] = {}
    for operator in operators:
        sources = [idle.get(each, each) for each in operator.inputs]
        if isinstance(operator, Project):
            operator.inputs = sources
            if operator.changes_nothing:
                idle[operator] = sources[0]
            continue
        operator.inputs = list(map(Project.keeping, sources, reads[operator]))
        if isinstance(operator, AddsColumns) and not operator.outputs:
            idle[operator] = operator.inputs[0]


def mark_ordered(results: Sequence[Operator]) -> None:
    """Order can cost an exchange. It is kept if Polars promises one and something can tell."""
    operators = inputs_first(results)
    readers = count_readers(operators)
    promised: dict[Operator, bool] = {}
    for operator in operators:
        # Whatever order a shared table came in, its readers may rely on seeing the same one.
        inputs_do = [promised[each] or readers[each] > 1 for each in operator.inputs]
        promised[operator] = operator.defines_order(inputs_do)

    observed = set(results)
    for operator in reversed(operators):
        operator.ordered = promised[operator] and operator in observed
        observations = zip(operator.inputs, operator.observes_order(), strict=True)
        observed.update(source for source, matters in observations if matters)
