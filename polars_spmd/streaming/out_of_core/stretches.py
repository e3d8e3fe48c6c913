"""Works through a rank's rows in their order, one stretch at a time."""

from collections.abc import Callable, Sequence

import polars as pl

from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import MaterializedTable
from polars_spmd.streaming.runtime.context import ExecutionContext

# A step holds its input, its own copy and its output.
_COPIES = 3
_FORCED_STRETCHES = 3


class Stretches:
    """Spans of positions that cover some tables, and that each fit in memory.

    There is at least one, and only one if the tables are in memory, fit any GPU, and leave room.
    """

    def __init__(
        self,
        context: ExecutionContext,
        tables: Sequence[MaterializedTable],
        height: int | None = None,
        extra_bytes: int = 0,
    ) -> None:
        """`height` is the number of positions, if not the tallest table's.

        A step that needs more than the usual copies gives the `extra_bytes` for all positions.
        """
        self._workspace = context.workspace
        if height is None:
            height = max((table.height for table in tables), default=0)
        count = 1
        room = context.workspace.device_room
        is_beyond_device = room is not None and _COPIES * sum(t.bytes for t in tables) > room
        is_whole = not is_beyond_device and all(table.rows is not None for table in tables)
        if is_whole and extra_bytes:
            self._extra_room = context.workspace.reserve(extra_bytes)
            is_whole = self._extra_room is not None
        if not is_whole:
            self._room = context.workspace.reserve_piece()
            count += (_COPIES * sum(t.bytes for t in tables) + extra_bytes) // self._room.bytes
            count = _FORCED_STRETCHES if self._workspace.always_spill else count
            count = max(1, min(height, count))
        self.spans = [
            range(height * at // count, height * (at + 1) // count) for at in range(count)
        ]

    def map(self, compute: Callable[[range], pl.DataFrame]) -> MaterializedTable:
        """The results for all spans, one after another."""
        store = BatchStore(self._workspace)
        for span in self.spans:
            store.add(0, compute(span))
        return store.take(like=pl.LazyFrame())
