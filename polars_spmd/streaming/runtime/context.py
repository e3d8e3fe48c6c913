"""What a running query can do on this rank: compute with Polars, and exchange with its peers."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import polars as pl

from polars_spmd.collectives.api.query_scope import QueryScope
from polars_spmd.common.errors import QueryAborted
from polars_spmd.common.schemas import row_bytes, schema_of
from polars_spmd.common.sizes import bytes_of
from polars_spmd.streaming.memory import anchors
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import MaterializedTable, MemoryTable, table_behind
from polars_spmd.streaming.memory.workspace import Workspace
from polars_spmd.streaming.runtime.exchanges import Exchange
from polars_spmd.streaming.runtime.intake import Intake
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.recorder import Recorder
from polars_spmd.streaming.runtime.row_counts import naming_the_64_bit_runtime
from polars_spmd.streaming.runtime.settings import Settings
from polars_spmd.streaming.runtime.traffic import Traffic

ROOT = 0

Send = Callable[[pl.DataFrame, Sequence[int]], None]
Transform = Callable[[pl.LazyFrame], pl.LazyFrame]


_WHOLE_SHARE = "a table that one step of the query needs whole"
_FEWER_ROWS = "use more ranks or fewer columns"
# So few rows are one batch, whatever their size.
_FEW_ROWS = 256
_RANKS_PER_BATCH = 16


def stored(partition: Partition, table: MaterializedTable) -> Partition:
    """The share once `table` has its rows."""
    return replace(partition.then(table.lazy()), rows=table.rows, fragment=None)


class ExecutionContext:
    # Whether the running operator is on the GPU, as it then is on all ranks.
    on_gpu = False

    def __init__(
        self,
        scope: QueryScope,
        settings: Settings,
        optimizations: pl.QueryOptFlags,
        workspace: Workspace,
        recorder: Recorder | None = None,
    ) -> None:
        self.rank = scope.rank
        self.size = scope.size
        self.settings = settings
        self.workspace = workspace
        self.recorder = Recorder() if recorder is None else recorder
        workspace.count_spill = self.recorder.count_spill
        self._scope = scope
        self._optimizations = optimizations
        self._stopped = threading.Event()
        scope.on_failure(self._stopped.set)
        scope.on_failure(workspace.stop)

    @property
    def is_root(self) -> bool:
        return self.rank == ROOT

    @property
    def stopped(self) -> bool:
        return self._stopped.is_set()

    def check(self) -> None:
        if self.stopped:
            raise QueryAborted

    def collect(self, frame: pl.LazyFrame) -> pl.DataFrame:
        """Run a fragment in one go; for large ones use `materialize`, which can be stopped."""
        self.check()
        with self._running_polars(None):
            return frame.collect(
                engine=self.settings.local_engine, optimizations=self._optimizations
            )

    @contextmanager
    def _running_polars(self, fragment: int | None) -> Iterator[None]:
        with (
            self.recorder.computing(fragment),
            self.workspace.unwrapping_errors(),
            naming_the_64_bit_runtime(),
        ):
            yield

    def _output(self, partition: Partition, frame: pl.LazyFrame) -> pl.DataFrame:
        """`collect` for a frame that gives the share's rows."""
        with self.recorder.computing(partition.fragment):
            rows = self.collect(frame)
            self.recorder.count_output(rows)
        return rows

    def materialize(
        self, partition: Partition, what: str = _WHOLE_SHARE, remedy: str = _FEWER_ROWS
    ) -> pl.DataFrame:
        """The share in memory, or an error about `what`. Where the disk will do, use `hold`."""
        if partition.rows is not None:
            return partition.rows
        if (table := table_behind(partition.frame)) is not None:
            return self.load(table, what, remedy)
        if self._is_small(partition):
            return self._output(partition, partition.frame)
        reservation = self.workspace.reservation()

        def count(batch: pl.DataFrame) -> pl.DataFrame:
            self.check()
            with self.workspace.noting_errors():
                self.workspace.require(reservation, bytes_of(batch), what, remedy)
            return batch

        return anchors.charged(
            self._output(partition, _passing(partition.frame, count)), reservation
        )

    def load(
        self, table: MaterializedTable, what: str = _WHOLE_SHARE, remedy: str = _FEWER_ROWS
    ) -> pl.DataFrame:
        if table.rows is not None:
            return table.rows
        reservation = self.workspace.reservation()
        self.workspace.require(reservation, table.bytes, what, remedy)
        return anchors.charged(table.read(), reservation)

    def hold(self, partition: Partition) -> Partition:
        """The share computed once: in memory, with `rows` set, if it fits, and else on disk."""
        return partition if partition.rows is not None else stored(partition, self.table(partition))

    def table(self, partition: Partition) -> MaterializedTable:
        """The rows that `hold` would hold. For a held share it computes nothing."""
        if (table := _computed(partition)) is not None:
            return table
        store = BatchStore(self.workspace)
        if self._streams(partition):
            self.stream(partition, lambda batch: store.add(0, batch))
        else:
            store.add(0, self._output(partition, self.stoppable(partition)))
        return store.take(like=partition.frame)

    def has_room(self, *partitions: Partition) -> bool:
        """Whether one step can read them all. A GPU has to load them; the CPU streams them.

        The answer is this rank's alone.
        """
        return True

    def in_parts(
        self, partition: Partition, step: Transform, beside: Partition | None = None
    ) -> Partition:
        """The share after a step that a GPU may apply to one stretch of its rows at a time.

        `beside` is a table that the step reads whole.
        """
        return partition.then(step(partition.frame))

    def labelled(self, partition: Partition, step: Transform) -> Partition:
        """The share after a step that only numbers its rows, which the CPU may do for a GPU."""
        return partition.then(step(partition.frame))

    def on_cpu(self) -> AbstractContextManager[None]:
        """Around the engine's own look at rows that are held."""
        return nullcontext()

    def _is_small(self, partition: Partition) -> bool:
        return partition.most_rows < self.settings.spread_rows

    def _streams(self, partition: Partition) -> bool:
        return not self._is_small(partition) and self.settings.local_engine == "streaming"

    def stoppable(self, partition: Partition) -> pl.LazyFrame:
        """The share, passing through a check for failure batch by batch.

        Polars has no way to stop a streaming query from outside.
        """
        return partition.frame if self._is_small(partition) else self.checked(partition.frame)

    def checked(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        return _passing(frame, self._unless_stopped)

    def _unless_stopped(self, batch: pl.DataFrame) -> pl.DataFrame:
        self.check()
        return batch

    def stream(
        self,
        partition: Partition,
        consume: Callable[[pl.DataFrame], None],
        *,
        in_order: bool = True,
    ) -> None:
        """Hand the share to `consume` in batches, as they are computed."""
        table = _computed(partition)
        if table is None and not self._streams(partition):
            table = MemoryTable(self._output(partition, self.stoppable(partition)))
        if table is not None:
            for batch in self.batches(table):
                consume(batch)
            return

        errors: list[BaseException] = []

        def take(batch: pl.DataFrame) -> bool:
            try:
                self.check()
                self.recorder.count_output(batch)
                consume(batch)
            except BaseException as error:  # Polars would change its type.
                errors.append(error)
            return bool(errors)

        with self._running_polars(partition.fragment):
            partition.frame.sink_batches(
                take,
                chunk_size=self._batch_rows(row_bytes(schema_of(partition.frame))),
                maintain_order=in_order,
                engine="streaming",
                optimizations=self._optimizations,
            )
        if errors:
            raise errors[0]

    def batches(self, table: MaterializedTable) -> Iterator[pl.DataFrame]:
        is_few = table.height <= min(self.settings.batch_rows, _FEW_ROWS)
        height = _FEW_ROWS if is_few else self._batch_rows(table.bytes // table.height)
        for batch in table.batches(height):
            self.check()
            yield batch

    def _batch_rows(self, width: int) -> int:
        # A shuffle cuts a batch into a frame for each rank, and those must not become tiny.
        rows = self.settings.batch_rows * max(1, self.size // _RANKS_PER_BATCH)
        return max(1, min(rows, self.workspace.batch_bytes // max(width, 1)))

    def allgather(self, exchange: Exchange, value: Any) -> list[Any]:
        """Every rank's small value, in rank order."""
        with self.recorder.waiting(exchange):
            return self._scope.allgather(exchange.index, value)

    @contextmanager
    def sending(
        self,
        exchange: Exchange,
        into: BatchStore | Callable[[int, pl.DataFrame], None],
        *,
        may_wait: bool = False,
    ) -> Iterator[Send]:
        """Send frames inside the block; when it ends, all frames for this rank have arrived.

        Small frames may leave only then, if they are for a store or a function that `may_wait`.
        """
        # The part of the lowest memory limit that tables leave free.
        room = self.settings.gather_bytes
        traffic = Traffic(self.recorder, self._scope, exchange)
        if not isinstance(into, BatchStore):
            deliver = traffic.receiving(into)
            direct = self._scope.exchange(exchange.index, deliver, room if may_wait else None)
            yield traffic.sending(direct.send)
            with self.recorder.waiting(exchange):
                direct.finish()
            return
        intake = Intake(into, self.workspace, self._scope.fail)
        stream = intake.exchange = self._scope.exchange(exchange.index, intake.deliver, room)
        with traffic.filling(into):
            try:
                yield traffic.sending(intake.send)
                with self.recorder.waiting(exchange):
                    stream.finish()
            except BaseException:
                intake.abandon()
                raise
            intake.close()
        self.check()


def _computed(partition: Partition) -> MaterializedTable | None:
    return table_behind(partition.frame) if partition.rows is None else MemoryTable(partition.rows)


def _passing(frame: pl.LazyFrame, visit: Callable[[pl.DataFrame], pl.DataFrame]) -> pl.LazyFrame:
    return frame.map_batches(
        visit,
        streamable=True,
        predicate_pushdown=True,
        projection_pushdown=True,
        slice_pushdown=True,
        validate_output_schema=False,
    )
