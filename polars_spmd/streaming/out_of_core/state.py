"""How much memory Polars will hold for a step on this rank."""

import math

from polars_spmd.streaming.memory.tables import table_behind
from polars_spmd.streaming.runtime.context import Runtime
from polars_spmd.streaming.runtime.partition import Share

_ENTRY_BYTES = 48
# Up to this fraction of the limit, a step reserves for the worst case instead of finding out.
_RESERVED_UNSEEN = 1 / 3


def is_held(share: Share) -> bool:
    return share.rows is not None or table_behind(share.frame) is not None


def size_here(runtime: Runtime, share: Share, width: int) -> tuple[float, float]:
    """This rank's rows and their bytes: exact if the share is held, and else a guess."""
    if is_held(share):
        table = runtime.table(share)
        return table.height, table.bytes
    rows = share.estimated_rows * (runtime.is_root if share.on_root else 1 / runtime.size)
    return rows, rows * width


def state_bytes(runtime: Runtime, share: Share, width: int, copies: float) -> tuple[Share, float]:
    """The most that Polars will hold for a step. Where that is in doubt, it computes the share."""

    def needed(share: Share) -> float:
        rows, size = size_here(runtime, share, width)
        return copies * size + min(copies, 1) * _ENTRY_BYTES * rows

    if not runtime.has_room(share):
        share = runtime.hold(share)
        if not runtime.has_room(share):
            return share, math.inf
    guess, limit = needed(share), runtime.workspace.limit
    if is_held(share) or not copies:
        return share, guess
    most = math.inf if share.is_unbounded else guess / share.kept
    if guess > limit / 2 or most <= max(2 * guess, limit * _RESERVED_UNSEEN):
        return share, most
    share = runtime.hold(share)
    return share, needed(share)
