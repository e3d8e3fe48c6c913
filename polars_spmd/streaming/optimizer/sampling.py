"""Before a query over large tables runs, its ranks sample them and share what they find."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence

import polars as pl

from polars_spmd.common.graph import inputs_first
from polars_spmd.streaming.exchange.key_placement import can_place_by_range
from polars_spmd.streaming.operators import statistics
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.grouped import Grouping
from polars_spmd.streaming.operators.sources import Source
from polars_spmd.streaming.operators.statistics import TableStatistics
from polars_spmd.streaming.optimizer.estimates import inform, keys_of
from polars_spmd.streaming.optimizer.join_order import reorder_joins
from polars_spmd.streaming.optimizer.lineage import SourceColumn, origins
from polars_spmd.streaming.optimizer.range_partitioning import KeyClasses, place
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchange


def survey(context: ExecutionContext, exchange: Exchange, results: Sequence[Operator]) -> None:
    """Collective. It gives sources their `facts` and `placement`, and may replace joins."""
    operators = inputs_first(results)
    sizes = (each.stored_bytes for each in operators if isinstance(each, Source))
    if max(sizes, default=0) < context.settings.sampling_bytes:
        return
    keys = [
        origin
        for operator in operators
        for table, names in keys_of(operator)
        for name in names
        for origin in origins(table, name, computed=True)
    ]
    if not keys:
        return
    classes = _key_classes(operators) if context.size > 1 else KeyClasses()
    ranged = {origin for each in classes if each.can_gain for origin in each.members}
    wanted: defaultdict[Source, dict[str, bool]] = defaultdict(dict)
    for origin in keys:
        wanted[origin.source][origin.name] = origin in ranged and not origin.source.ordered

    sources = sorted(wanted, key=lambda source: -source.stored_bytes)
    own = [_study(context, each, wanted[each]) for each in sources[context.rank :: context.size]]
    for rank, findings in enumerate(context.allgather(exchange, own)):
        for source, found in zip(sources[rank :: context.size], findings, strict=True):
            source.statistics = found
    for operator in operators:
        inform(operator)
    place(_key_classes(operators), context.size, context.settings.placement_slack)
    if reorder_joins(operators, context.settings.reordering_gain):
        known = set(operators)
        for operator in inputs_first(results):
            if operator not in known:
                inform(operator)


def _key_classes(operators: Sequence[Operator]) -> KeyClasses:
    classes = KeyClasses()
    for operator in operators:
        inputs = keys_of(operator)
        for names in zip(*(names for _, names in inputs), strict=True):
            columns: list[SourceColumn] = []
            for (table, _), name in zip(inputs, names, strict=True):
                columns += origins(table, name)
            dtypes = {source.schema[name] for source, name in columns}
            if len(dtypes) == 1 and can_place_by_range(*dtypes):
                # Few groups gain nothing from placement, which would rule out work stealing.
                gains = isinstance(operator, Grouping) and not operator.has_small_partials
                classes.unite(columns, is_grouped=gains)
    return classes


def _study(
    context: ExecutionContext, source: Source, wanted: dict[str, bool]
) -> TableStatistics | None:
    """`wanted` says for each column whether its zones are of use."""
    context.check()
    # What is wrong with a file is for the scan to report, if it gets that far.
    with contextlib.suppress(pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        if (sample := source.sample(context.settings.sample_rows)) is None:
            return None
        conditions = [each.polars for each in source.conditions]
        passing, keys = statistics.study(sample, source.schema, wanted, conditions)
        zones = {name: source.zones(name) for name, is_ranged in wanted.items() if is_ranged}
        return TableStatistics(sample.total_rows, passing, keys, zones)
    return None
