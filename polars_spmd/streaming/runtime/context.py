"""The execution context: how a query computes with Polars and exchanges with other ranks."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import polars as pl

from polars_spmd.collectives.api.query_scope import QueryScope
from polars_spmd.collectives.api.step_communicator import StepCommunicator
from polars_spmd.common.errors import QueryAborted
from polars_spmd.common.schemas import row_bytes, schema_of
from polars_spmd.common.sizes import bytes_of
from polars_spmd.streaming.dsl.batch_steps import visiting, waiting_for
from polars_spmd.streaming.memory.batch_queue import BatchQueue
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import MaterializedTable, MemoryTable, RowBatches
from polars_spmd.streaming.memory.workspace import Workspace
from polars_spmd.streaming.runtime.exchanges import Exchange
from polars_spmd.streaming.runtime.intake import Intake
from polars_spmd.streaming.runtime.partition import Partition, Transform
from polars_spmd.streaming.runtime.recorder import Recorder
from polars_spmd.streaming.runtime.records import StepRecord
from polars_spmd.streaming.runtime.row_counts import naming_the_64_bit_runtime
from polars_spmd.streaming.runtime.settings import Settings
from polars_spmd.streaming.runtime.time_slicing import CpuShare, TimeSlicer

ROOT = 0

Send = Callable[[pl.DataFrame, Sequence[int]], None]
Deliver = Callable[[int, pl.DataFrame], None]

_WHOLE_TABLE = "a table that one step of the query needs whole"
_FEWER_ROWS = "use more ranks or fewer columns"
# So few rows are one batch, whatever their size.
_FEW_ROWS = 256
_RANKS_PER_BATCH = 4
_SECONDS_BETWEEN_CHECKS = 0.05
_T = TypeVar("_T")


class ExecutionContext:
    """One query's means to compute and to communicate. Its stages share it across threads."""

    # Whether the running operator is on the GPU, as it then is on all ranks.
    on_gpu = False

    def __init__(
        self,
        scope: QueryScope,
        settings: Settings,
        optimizations: pl.QueryOptFlags,
        workspace: Workspace,
        recorder: Recorder | None = None,
        cpu: CpuShare | None = None,
    ) -> None:
        self.rank = scope.rank
        self.size = scope.size
        self.settings = settings
        self.workspace = workspace
        self.recorder = Recorder() if recorder is None else recorder
        workspace.spill_counter = self.recorder.spill_counter
        # Those that the scheduler has started. They end soon after the query has failed.
        self.threads: list[threading.Thread] = []
        # Given a step and a reason, it warns or raises as the engine's `fallback` says.
        self.report_fallback: Callable[[str, str], None] = lambda _label, _reason: None
        self._scope = scope
        self._optimizations = optimizations
        self.cpu = cpu or CpuShare(TimeSlicer())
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

    def pause(self) -> None:
        """`check`, after giving way to other queries. Not for Polars' computing threads."""
        self.cpu.pause()
        self.check()

    def fail(self, error: BaseException) -> None:
        """Fail the query on all ranks, from a thread that nothing waits for."""
        self._scope.fail(error)

    def collect(self, frame: pl.LazyFrame) -> pl.DataFrame:
        """Run a fragment in one go; for large ones use `materialize`, which can be stopped."""
        with self._running_polars(None):
            return frame.collect(
                engine=self.settings.local_engine, optimizations=self._optimizations
            )

    @contextmanager
    def _running_polars(self, fragment: int | None) -> Iterator[None]:
        with (
            self.recorder.computing(fragment),
            self.cpu.computing(),
            self.workspace.unwrapping_errors(),
            naming_the_64_bit_runtime(),
        ):
            self.check()
            yield

    def _output(self, partition: Partition, frame: pl.LazyFrame) -> pl.DataFrame:
        """`collect` for a frame that gives the partition's rows."""
        with self.recorder.computing(partition.fragment):
            rows = self.collect(frame)
            self.recorder.output_counter()(rows)
        return rows

    def materialize(
        self, partition: Partition, what: str = _WHOLE_TABLE, remedy: str = _FEWER_ROWS
    ) -> MemoryTable:
        """The partition in memory, or an error about `what`. Where the disk will do, use `hold`."""
        if partition.table is not None:
            return self.load(partition.table, what, remedy)
        if self._is_small(partition):
            return MemoryTable(self._output(partition, partition.frame))
        reservation = self.workspace.reservation()

        def count(batch: pl.DataFrame) -> pl.DataFrame:
            self.check()
            with self.workspace.noting_errors():
                self.workspace.require(bytes_of(batch), what, remedy, held=reservation)
            return batch

        return MemoryTable(self._output(partition, visiting(partition.frame, count)), reservation)

    def load(
        self, table: MaterializedTable, what: str = _WHOLE_TABLE, remedy: str = _FEWER_ROWS
    ) -> MemoryTable:
        """The table in memory. It counts against the limit for as long as the result is kept."""
        if isinstance(table, MemoryTable):
            return table
        reservation = self.workspace.require(table.bytes, what, remedy)
        return MemoryTable(table.read(), reservation)

    def hold(self, partition: Partition) -> Partition:
        """The partition computed once: in memory if it fits, and else on disk."""
        return partition if partition.table else partition.held_as(self.table(partition))

    def table(self, partition: Partition) -> MaterializedTable:
        """The rows that `hold` would hold."""
        if partition.table is not None:
            return partition.table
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

    @property
    def streams_sources(self) -> bool:
        """Whether a source may compute its rows while a later fragment reads them."""
        # With a GPU, that fragment would be holding the device.
        return self.settings.local_engine == "streaming" and self.settings.device is None

    def in_parts(
        self, partition: Partition, step: Transform, beside: Partition | None = None
    ) -> Partition:
        """The partition after a step that a GPU may apply to one stretch of its rows at a time.

        `beside` is a table that the step reads whole.
        """
        return partition.then(step(partition.frame))

    def labelled(self, partition: Partition, step: Transform) -> Partition:
        """The partition after a step that only numbers its rows, which the CPU may do for a GPU."""
        return partition.then(step(partition.frame))

    def on_cpu(self) -> AbstractContextManager[None]:
        """Around the engine's own look at rows that are held."""
        return nullcontext()

    def _is_small(self, partition: Partition) -> bool:
        return partition.most_rows < self.settings.spread_rows

    def _streams(self, partition: Partition) -> bool:
        return not self._is_small(partition) and self.settings.local_engine == "streaming"

    def stoppable(self, partition: Partition) -> pl.LazyFrame:
        """The partition, passing through a check for failure batch by batch.

        Polars has no way to stop a streaming query from outside.
        """
        frame = self.pausable(partition)
        return frame if self._is_small(partition) else self.checked(frame)

    def pausable(self, partition: Partition) -> pl.LazyFrame:
        """The partition, such that other queries can hold up its batches."""
        is_brief = partition.most_rows < self.settings.pausable_rows * self.size
        if is_brief or self.on_gpu or not self.cpu.is_contended:
            return partition.frame
        return waiting_for(partition.frame, self.pause)

    def checked(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        return visiting(frame, self._unless_stopped)

    def _unless_stopped(self, batch: pl.DataFrame) -> pl.DataFrame:
        self.check()
        return batch

    def stream(
        self,
        partition: Partition,
        consume: Callable[[pl.DataFrame], None],
        *,
        in_order: bool = True,
        scale: int = 1,
    ) -> None:
        """Hand the partition to `consume` in batches, as they are computed.

        Those may take `scale` times the usual part of the memory limit.
        """
        table = partition.table
        if table is None and not self._streams(partition):
            table = MemoryTable(self._output(partition, self.stoppable(partition)))
        if table is not None:
            for batch in self.batches(table):
                consume(batch)
            return

        errors: list[BaseException] = []

        def take(batch: pl.DataFrame) -> bool:
            try:
                self.pause()
                count(batch)
                consume(batch)
            except BaseException as error:  # Polars would change its type.
                errors.append(error)
            return bool(errors)

        with self._running_polars(partition.fragment):
            count = self.recorder.output_counter()
            partition.frame.sink_batches(
                take,
                chunk_size=self._batch_rows(row_bytes(schema_of(partition.frame)) // scale),
                maintain_order=in_order,
                engine="streaming",
                optimizations=self._optimizations,
            )
        if errors:
            raise errors[0]

    def batches(self, table: RowBatches) -> Iterator[pl.DataFrame]:
        is_few = table.height <= min(self.settings.batch_rows, _FEW_ROWS)
        height = _FEW_ROWS if is_few else self._batch_rows(table.bytes // table.height)
        for batch in table.batches(height):
            self.pause()
            yield batch

    def whole_or_batches(self, table: MaterializedTable) -> Iterable[pl.DataFrame]:
        """One frame if the table is in memory, and otherwise its batches."""
        return self.batches(table) if table.rows is None else [table.rows]

    def _batch_rows(self, width: int) -> int:
        # A shuffle cuts a batch into a frame for each rank, and those must not become tiny.
        rows = self.settings.batch_rows * max(1, self.size // _RANKS_PER_BATCH)
        return max(1, min(rows, self.workspace.batch_bytes // max(width, 1)))

    def allgather(self, exchange: Exchange, value: Any) -> list[Any]:
        """Every rank's small value, in rank order."""
        with self.recorder.waiting(exchange):
            return self._scope.allgather(exchange.index, value)

    def communicator(self, exchange: Exchange) -> AbstractContextManager[StepCommunicator]:
        """See `QueryScope.communicator`."""
        return self._scope.communicator(exchange.index)

    def next_message(self, messages: queue.SimpleQueue[_T]) -> _T:
        """Wait for what an exchange delivers to a queue, unless the query fails."""
        while True:
            self.check()
            with suppress(queue.Empty):
                return messages.get(timeout=_SECONDS_BETWEEN_CHECKS)

    @contextmanager
    def sending(
        self,
        exchange: Exchange,
        into: BatchStore | BatchQueue | Deliver,
        *,
        may_wait: bool = False,
        to_all: bool = False,
        scale: int = 1,
    ) -> Iterator[Send]:
        """Send frames inside the block; when it ends, all frames for this rank have arrived.

        Small frames may leave only then, if they are for a store or a function that `may_wait`.
        With `to_all`, every frame goes to all ranks, and crosses the network once for each host.
        Its buffers may take `scale` times the usual part of the memory limit, on all ranks alike.
        """
        # The part of the lowest memory limit that tables leave free.
        room = self.settings.gather_bytes * scale
        step = self.recorder.exchange(exchange)
        step.rows = step.bytes = step.sent_rows = step.sent_bytes = 0
        if not isinstance(into, BatchStore | BatchQueue):

            def deliver(source: int, batch: pl.DataFrame) -> None:
                step.count(batch.height, bytes_of(batch))
                into(source, batch)

            direct = self._scope.exchange(
                exchange.index, deliver, room if may_wait else None, to_all=to_all
            )
            yield self._counted(direct.send, step)
            with self.recorder.waiting(exchange):
                direct.finish()
            return
        into.count_spill = step.count_spill
        intake = Intake(into, self.workspace, self._scope.fail)
        # A queue has a reader already, so no frame may wait for the end.
        waiting_room = room if isinstance(into, BatchStore) else None
        stream = intake.exchange = self._scope.exchange(
            exchange.index, intake.deliver, waiting_room, to_all=to_all
        )
        try:
            yield self._counted(intake.send, step)
            with self.recorder.waiting(exchange):
                stream.finish()
        except BaseException:
            intake.abandon()
            raise
        else:
            intake.close()
        finally:
            step.count(into.heights.total(), into.sizes.total())
        self.check()

    def _counted(self, send: Send, step: StepRecord) -> Send:
        """Sending happens in the midst of a fragment, from whose time it is taken."""
        scope, charge = self._scope, self.recorder.time_mover()

        def counted(batch: pl.DataFrame, ranks: Sequence[int]) -> None:
            began, waited = time.monotonic(), scope.seconds_waited
            send(batch, ranks)
            if others := len(ranks) - (scope.rank in ranks):
                step.count_sent(batch.height, bytes_of(batch), others)
            seconds = time.monotonic() - began
            charge(step, seconds, min(seconds, scope.seconds_waited - waited))

        return counted
