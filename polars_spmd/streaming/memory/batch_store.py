"""Collects batches: in memory while the pool allows, and from then on in a spill file."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import polars as pl

from polars_spmd.common.schemas import empty_frame
from polars_spmd.common.sizes import bytes_of
from polars_spmd.streaming.memory.spill_file import Extent, SpillFile
from polars_spmd.streaming.memory.tables import MaterializedTable, MemoryTable, SpilledTable, joined
from polars_spmd.streaming.memory.workspace import Workspace


class BatchStore:
    """Holds batches in numbered slots, such as one for each sender, and keeps their order.

    One thread at a time adds to it.
    """

    def __init__(
        self, workspace: Workspace, *, needed_for: tuple[str, str] | None = None, reserved: int = 0
    ) -> None:
        """A store that is `needed_for` something, with a remedy, raises instead of spilling.

        The caller has `reserved` room for so many bytes.
        """
        self._reserved = 0 if workspace.always_spill else reserved
        self._workspace = workspace
        self._needed_for = needed_for
        self._reservation = workspace.reservation()
        self._batches: defaultdict[int, list[pl.DataFrame]] = defaultdict(list)
        self._extents: defaultdict[int, list[Extent]] = defaultdict(list)
        self._file: SpillFile | None = None
        # An empty batch only carries a schema, and a less exact one than computed rows have.
        self._empty: pl.DataFrame | None = None
        self.heights: Counter[int] = Counter()
        self.sizes: Counter[int] = Counter()
        self.count_spill = workspace.spill_counter()

    def keep(self, slot: int, batch: pl.DataFrame) -> bool:
        """Add the batch if that takes no disk. Never blocks."""
        if not batch.height:
            self._empty = batch if self._empty is None else self._empty
            return True
        size = bytes_of(batch)
        if self._needed_for is not None:
            self._workspace.require(size, *self._needed_for, held=self._reservation)
        elif not self._file and size <= self._reserved:
            self._reserved -= size
        elif self._file or (batch.width and not self._workspace.keeps(self._reservation, size)):
            return False
        self._batches[slot].append(batch)
        self.heights[slot] += batch.height
        self.sizes[slot] += size
        return True

    def add(self, slot: int, batch: pl.DataFrame) -> None:
        if self.keep(slot, batch):
            return
        if self._file is None:
            self._schema = dict(batch.schema)
            self._spill()
        self.heights[slot] += batch.height
        self.sizes[slot] += self._write(slot, batch)

    def _spill(self) -> None:
        """All rows go, not only the excess: whatever reads so large a table needs the room."""
        self._file = self._workspace.spill_file()
        while self._batches:
            slot, batches = self._batches.popitem()
            batches.reverse()
            while batches:
                self._write(slot, batches.pop())
        self._reservation.release()

    def _write(self, slot: int, batch: pl.DataFrame) -> int:
        assert self._file is not None
        for extent in self._file.write_in_parts(batch, self._workspace.batch_bytes):
            self._extents[slot].append(extent)
            self.count_spill(extent.length)
            self._workspace.check()
        return bytes_of(batch)

    def table(self, like: pl.LazyFrame, slots: Iterable[int] | None = None) -> MaterializedTable:
        """The rows of `slots` or of all, in that order; if there are none, the schema of `like`."""
        slots = sorted(self.heights) if slots is None else list(slots)
        if extents := [extent for slot in slots for extent in self._extents.get(slot, ())]:
            assert self._file is not None
            return SpilledTable(self._file, extents, self._schema, self._workspace)
        if batches := [batch for slot in slots for batch in self._batches.get(slot, ())]:
            return MemoryTable(joined(batches).clone(), self._reservation)
        return MemoryTable(
            empty_frame(like.collect_schema()) if self._empty is None else self._empty
        )

    def take(self, like: pl.LazyFrame) -> MaterializedTable:
        """All rows, which the store then forgets."""
        table = self.table(like)
        self._batches.clear()
        self._file = None
        self._reservation = self._workspace.reservation()
        return table
