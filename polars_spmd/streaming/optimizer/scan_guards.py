"""Finds the scans that must not skip row groups by the keys of a join.

Polars 2 sends the range of a join side's keys into the scan of the other side if it sees a filter
or a slice on the first, and the scan then believes its footers. A rank's partition is a slice, and
runtime filters look filtered, so that would also happen where the user filters nothing.
"""

from collections import defaultdict
from collections.abc import Sequence

from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.join.strategy import Join
from polars_spmd.streaming.operators.positional import Slice
from polars_spmd.streaming.operators.rowwise import Filter, RowWise
from polars_spmd.streaming.operators.sort import TopK
from polars_spmd.streaming.operators.sources import Source
from polars_spmd.streaming.scans.operator import FileScan


def guard_scans(operators: Sequence[Operator]) -> None:
    """Turn off the statistics of scans that are joined to nothing filtered.

    A scan with filters of its own needs its statistics. The last of those filters becomes a
    barrier, which no further filter may pass.
    """
    if IS_POLARS_1:
        return
    is_filtered: dict[Operator, bool] = {}
    for operator in operators:
        drops_rows = isinstance(operator, Filter | Slice | TopK)
        is_filtered[operator] = drops_rows or any(is_filtered[each] for each in operator.inputs)

    # For each join above an operator, whether its other side is filtered.
    partners: defaultdict[Operator, set[bool]] = defaultdict(set)
    filter_above: dict[Operator, Filter] = {}
    for operator in reversed(operators):
        last_filter = filter_above.get(operator, operator if isinstance(operator, Filter) else None)
        for position, source in enumerate(operator.inputs):
            partners[source] |= partners[operator]
            if isinstance(operator, Join):
                partners[source].add(is_filtered[operator.inputs[1 - position]])
            if last_filter is not None and isinstance(operator, RowWise):
                filter_above[source] = last_filter
        if not isinstance(operator, FileScan):
            continue
        operator.takes_join_filters = True in partners[operator]
        if partners[operator] == {False}:
            if last_filter is None:
                operator.skips_by_statistics = False
            elif operator.table.has_statistics:
                last_filter.is_barrier = True


def mark_join_inputs(operators: Sequence[Operator]) -> None:
    """Tell each source whether its rows go into a join, through row-wise steps alone."""
    feeding: set[Operator] = set()
    for operator in reversed(operators):
        if isinstance(operator, Source):
            operator.feeds_join = operator in feeding
        elif isinstance(operator, Join) or (isinstance(operator, RowWise) and operator in feeding):
            feeding.update(operator.inputs)
