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

    There is at least one, and only one if the tables are in memory and fit any GPU.
    """

    def __init__(
        self,
        context: ExecutionContext,
        tables: Sequence[MaterializedTable],
        height: int | None = None,
    ) -> None:
        """`height` is the number of positions, if not the tallest table's."""
        self._workspace = context.workspace
        if height is None:
            height = max((table.height for table in tables), default=0)
        count = 1
        room = context.workspace.device_room
        is_beyond_device = room is not None and _COPIES * sum(t.bytes for t in tables) > room
        if is_beyond_device or any(table.rows is None for table in tables):
            self._room = context.workspace.reserve_piece()
            count += _COPIES * sum(table.bytes for table in tables) // self._room.bytes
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
