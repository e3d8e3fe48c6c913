"""Reads a query's small remote tables at once, instead of waiting for each in its turn.

A chain of joins asks for one table after another, and each would cost a round trip in which the
rank does nothing.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress

from polars_spmd.common.schemas import row_bytes
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.sorted_flags import without_sorted_flag
from polars_spmd.streaming.scans.damage import READ_ERRORS
from polars_spmd.streaming.scans.operator import FileScan

# For each rank. To decode more, of which a join's filter might have spared some, takes longer than
# a round trip.
_DECODED_BYTES = 16 << 20
# The guess at the decoded bytes knows nothing of long strings.
_STORED_BYTES = 64 << 20
_MOST_SCANS = 16
# Of the largest table that a join may all-gather, for all of them together.
_MEMORY_SHARE = 1 / 4


def prefetch_small_scans(operators: Sequence[Operator], context: ExecutionContext) -> None:
    """Collective. It returns at once, and each scan later waits for its own rows."""
    settings = context.settings
    scans = [each for each in operators if isinstance(each, FileScan)]
    # Work stealing balances UDFs, and needs rows that are still unread.
    is_allowed = settings.concurrent_stages and not (
        settings.always_spill or settings.balances_udfs
    )
    if len(scans) < 2 or not is_allowed:
        return
    share = settings.gather_bytes * _MEMORY_SHARE
    stored = min(_STORED_BYTES, share) * context.size
    small = [each for each in scans if each.can_be_prefetched and each.stored_bytes <= stored]
    small = sorted(small, key=lambda scan: scan.stored_bytes)[:_MOST_SCANS]
    for scan in small:
        scan.prefetched = Future()
        arguments = scan, context, min(_DECODED_BYTES, share / len(small)), scan.prefetched
        thread = threading.Thread(target=_fetch, args=arguments, name="spmd-prefetch", daemon=True)
        thread.start()
        context.threads.append(thread)


def _fetch(
    scan: FileScan, context: ExecutionContext, most_bytes: float, outcome: Future[Partition]
) -> None:
    try:
        partition = scan.partition(context)
        ranks = 1 if partition.on_root or partition.is_replicated else context.size
        if partition.estimated_rows * row_bytes(scan.schema) <= most_bytes * ranks:
            frame = partition.frame.filter(True, *(each.polars for each in scan.conditions))
            with suppress(*READ_ERRORS):  # For the query to meet, if it gets that far.
                rows = context.collect(frame)
                # A footer may claim an order that the rows do not have.
                frame = rows.with_columns(map(without_sorted_flag, rows.get_columns())).lazy()
            # To later steps it stays a scan, which it may still be on another rank.
            partition = partition.replace(frame=frame, unread=None)
        outcome.set_result(partition)
    except BaseException as error:
        outcome.set_exception(error)
