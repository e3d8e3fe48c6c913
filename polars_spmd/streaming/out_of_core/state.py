"""Estimates how much memory Polars will hold for a step on this rank."""

import math

from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition

_ENTRY_BYTES = 48
# Up to this fraction of the limit, a step reserves for the worst case instead of finding out.
_RESERVED_UNSEEN = 1 / 3


def size_here(context: ExecutionContext, partition: Partition, width: int) -> tuple[float, float]:
    """This rank's rows and their bytes: exact if the partition is held, and else a guess."""
    if partition.table is not None:
        return partition.table.height, partition.table.bytes
    here = {"single": context.is_root, "replicated": 1, "split": 1 / context.size}
    rows = partition.estimated_rows * here[partition.partitioning.kind]
    return rows, rows * width


def state_bytes(
    context: ExecutionContext, partition: Partition, width: int, copies: float
) -> tuple[Partition, float]:
    """The most that Polars will hold for a step. If in doubt, it computes the partition."""

    def needed(partition: Partition) -> float:
        rows, size = size_here(context, partition, width)
        return copies * size + min(copies, 1) * _ENTRY_BYTES * rows

    if not context.has_room(partition):
        partition = context.hold(partition)
        if not context.has_room(partition):
            return partition, math.inf
    guess, limit = needed(partition), context.workspace.limit
    if partition.table or not copies:
        return partition, guess
    most = math.inf if partition.is_unbounded else guess / partition.kept
    if guess > limit / 2 or most <= max(2 * guess, limit * _RESERVED_UNSEEN):
        return partition, most
    partition = context.hold(partition)
    return partition, needed(partition)
