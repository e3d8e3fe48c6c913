"""Decides which operators run on the CPU, from the plan alone and so on all ranks alike."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import UnionType

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.common.graph import count_readers
from polars_spmd.streaming.gpu.inspection import only_moves_rows
from polars_spmd.streaming.operators.aggregate import Aggregate
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.concat import Zip
from polars_spmd.streaming.operators.fallback import Fallback, OnRoot
from polars_spmd.streaming.operators.join.nested_loop import JoinWithWholeSide
from polars_spmd.streaming.operators.join.strategy import Join
from polars_spmd.streaming.operators.map_partitions import MapPartitions
from polars_spmd.streaming.operators.positional import Reverse
from polars_spmd.streaming.operators.repartition import Repartition
from polars_spmd.streaming.operators.results import Result
from polars_spmd.streaming.operators.rowwise import RowWise
from polars_spmd.streaming.operators.sources import Source
from polars_spmd.streaming.operators.take import Take
from polars_spmd.streaming.runtime.settings import Device
from polars_spmd.streaming.scans.items import ItemScan
from polars_spmd.streaming.scans.operator import FileScan


@dataclass(frozen=True)
class OnCpu:
    """Why an operator runs on the CPU although the ranks have GPUs."""

    reason: str
    # The operator that the user is told of, unless the CPU is simply the place for this work.
    refused: Operator | None = None


# Operators that are not in it run on the GPU.
CpuOperators = Mapping[Operator, OnCpu]

# Work that is never worth sending to the GPU.
_CPU_WORK: Sequence[tuple[type[Operator] | UnionType, OnCpu]] = [
    (Result, OnCpu("it only sends or writes rows")),
    (Zip | Reverse | Take | Repartition, OnCpu("it only moves rows")),
    (MapPartitions | ItemScan, OnCpu("it calls a Python function")),
    (Fallback, OnCpu("it runs unchanged")),
    (OnRoot, OnCpu("it has few rows to read, or none")),
]


def place(operators: Sequence[Operator], device: Device) -> CpuOperators:
    """`operators` has inputs first. cuDF is shown each of them on tables without rows."""
    placement: dict[Operator, OnCpu] = {}
    for head, *steps in _fragments(operators):
        cpu_work = next((each for kind, each in _CPU_WORK if isinstance(head, kind)), None)
        if cpu_work is not None:
            placement[head] = cpu_work
        elif refusal := _own_refusal(head, device):
            placement |= dict.fromkeys([head, *steps], refusal)
            continue
        if not steps:
            continue
        if refusal := _refusal_of_steps(steps, device):
            # Between the two sides a table is held whole, which is no place for a bare source.
            takes_head = isinstance(head, Source) and cpu_work is None
            placement |= dict.fromkeys([head, *steps] if takes_head else steps, refusal)
        # Polars folds a filter into a cross join, which cuDF then takes or refuses as a whole.
        elif isinstance(head, Join) and (reason := _reason(_after(head.forms()[0], steps), device)):
            placement |= dict.fromkeys([head, *steps], OnCpu(reason, head))
    return placement


def _fragments(operators: Sequence[Operator]) -> Iterator[list[Operator]]:
    """Each operator with the row-wise ones that follow it alone."""
    readers = count_readers(operators)
    by_last: dict[Operator, list[Operator]] = {}
    for each in operators:
        follows = isinstance(each, RowWise) and readers[each.inputs[0]] == 1
        by_last[each] = by_last.pop(each.inputs[0]) if follows else []
        by_last[each].append(each)
    return iter(by_last.values())


def _own_refusal(operator: Operator, device: Device) -> OnCpu | None:
    if isinstance(operator, FileScan) and (reason := _reason_of_scan(operator)):
        return OnCpu(reason, operator)
    if isinstance(operator, JoinWithWholeSide):
        return OnCpu("cuDF takes the condition of an outer join for equal keys", operator)
    if isinstance(operator, Aggregate) and not _reason(Operator.forms(operator)[0], device):
        operator.suits_gpu = True
    reasons = (_reason(frame, device) for frame in operator.forms())
    return next((OnCpu(reason, operator) for reason in reasons if reason), None)


def _reason_of_scan(scan: FileScan) -> str | None:
    """cuDF's translator accepts these."""
    if scan.format.name != "Parquet":
        return f"only Parquet is read on the GPU, not {scan.format.name}"
    if scan.is_remote:
        # cuDF would fetch them with its own client, and without the scan's options.
        return "only local files are read on the GPU"
    if scan.table.adapts_files:
        return "cuDF ignores missing_columns, extra_columns and cast_options"
    if scan.table.path_column is not None:
        # It repeats each path for the rows of the first chunk, which it counts only unfiltered.
        return "cuDF loses count of each file's rows for include_file_paths"
    return None


def _refusal_of_steps(steps: Sequence[Operator], device: Device) -> OnCpu | None:
    reason = _reason(_after(steps[0].inputs[0].empty, steps), device)
    if reason is None:
        return None
    refusals = (_own_refusal(step, device) for step in steps)
    return next(filter(None, refusals), OnCpu(reason, steps[-1]))


def _after(frame: pl.LazyFrame, steps: Sequence[Operator]) -> pl.LazyFrame:
    for step in steps:
        frame = step.apply(frame)
    return frame


def _reason(frame: pl.LazyFrame, device: Device) -> str | None:
    plan = polars_compat.visit(frame, pl.QueryOptFlags())
    return None if only_moves_rows(plan) else device.refusal(plan)
