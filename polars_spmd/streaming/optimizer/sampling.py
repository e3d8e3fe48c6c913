"""Samples a query's large sources, for statistics that are the same on every rank."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence

import polars as pl

from polars_spmd.common.graph import inputs_first
from polars_spmd.streaming.operators import statistics
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.sources import Source
from polars_spmd.streaming.operators.statistics import TableStatistics
from polars_spmd.streaming.optimizer.estimates import keys_of
from polars_spmd.streaming.optimizer.lineage import origins
from polars_spmd.streaming.optimizer.range_partitioning import key_classes
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import STATISTICS


def gather_statistics(results: Sequence[Operator], context: ExecutionContext) -> None:
    """Collective. The ranks divide the sources between them, and all-gather what they find."""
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
    classes = key_classes(operators) if context.size > 1 else []
    ranged = {origin for each in classes if each.can_gain for origin in each.members}
    wanted: defaultdict[Source, dict[str, bool]] = defaultdict(dict)
    for origin in keys:
        wanted[origin.source][origin.name] = origin in ranged and not origin.source.ordered

    sources = sorted(wanted, key=lambda source: -source.stored_bytes)
    own = [_sample(context, each, wanted[each]) for each in sources[context.rank :: context.size]]
    for rank, findings in enumerate(context.allgather(STATISTICS, own)):
        for source, found in zip(sources[rank :: context.size], findings, strict=True):
            source.statistics = found


def _sample(
    context: ExecutionContext, source: Source, wanted: dict[str, bool]
) -> TableStatistics | None:
    """`wanted` says for each column whether its zones are of use."""
    context.check()
    # What is wrong with a file is for the scan to report, if it gets that far.
    with contextlib.suppress(pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        if (sample := source.sample(context.settings.sample_rows)) is None:
            return None
        conditions = [each.polars for each in source.conditions]
        passing, keys = statistics.summarize(sample, source.schema, wanted, conditions)
        zones = {name: source.zones(name) for name, is_ranged in wanted.items() if is_ranged}
        return TableStatistics(sample.total_rows, passing, keys, zones)
    return None
