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
from polars_spmd.streaming.memory.batch_store import Store
from polars_spmd.streaming.memory.tables import MemoryTable, Table, table_behind
from polars_spmd.streaming.memory.workspace import Workspace
from polars_spmd.streaming.runtime.exchanges import Exchange
from polars_spmd.streaming.runtime.intake import Intake
from polars_spmd.streaming.runtime.partition import Share
from polars_spmd.streaming.runtime.recorder import Recorder
from polars_spmd.streaming.runtime.row_counts import naming_the_64_bit_runtime
from polars_spmd.streaming.runtime.settings import Settings
from polars_spmd.streaming.runtime.traffic import Traffic

ROOT = 0

Send = Callable[[pl.DataFrame, Sequence[int]], None]
Step = Callable[[pl.LazyFrame], pl.LazyFrame]


_WHOLE_SHARE = "a table that one step of the query needs whole"
_FEWER_ROWS = "use more ranks or fewer columns"
# So few rows are one batch, whatever their size.
_FEW_ROWS = 256
_RANKS_PER_BATCH = 16


def stored(share: Share, table: Table) -> Share:
    """The share once `table` has its rows."""
    return replace(share.then(table.lazy()), rows=table.rows, fragment=None)


class Runtime:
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

    def _output(self, share: Share, frame: pl.LazyFrame) -> pl.DataFrame:
        """`collect` for a frame that gives the share's rows."""
        with self.recorder.computing(share.fragment):
            rows = self.collect(frame)
            self.recorder.count_output(rows)
        return rows

    def materialize(
        self, share: Share, what: str = _WHOLE_SHARE, remedy: str = _FEWER_ROWS
    ) -> pl.DataFrame:
        """The share in memory, or an error about `what`. Where the disk will do, use `hold`."""
        if share.rows is not None:
            return share.rows
        if (table := table_behind(share.frame)) is not None:
            return self.load(table, what, remedy)
        if self._is_small(share):
            return self._output(share, share.frame)
        lease = self.workspace.lease()

        def count(batch: pl.DataFrame) -> pl.DataFrame:
            self.check()
            with self.workspace.noting_errors():
                self.workspace.require(lease, bytes_of(batch), what, remedy)
            return batch

        return anchors.charged(self._output(share, _passing(share.frame, count)), lease)

    def load(
        self, table: Table, what: str = _WHOLE_SHARE, remedy: str = _FEWER_ROWS
    ) -> pl.DataFrame:
        if table.rows is not None:
            return table.rows
        lease = self.workspace.lease()
        self.workspace.require(lease, table.bytes, what, remedy)
        return anchors.charged(table.read(), lease)

    def hold(self, share: Share) -> Share:
        """The share computed once: in memory, with `rows` set, if it fits, and else on disk."""
        return share if share.rows is not None else stored(share, self.table(share))

    def table(self, share: Share) -> Table:
        """The rows that `hold` would hold. For a held share it computes nothing."""
        if (table := _computed(share)) is not None:
            return table
        store = Store(self.workspace)
        if self._streams(share):
            self.stream(share, lambda batch: store.add(0, batch))
        else:
            store.add(0, self._output(share, self.stoppable(share)))
        return store.take(like=share.frame)

    def has_room(self, *shares: Share) -> bool:
        """Whether one step can read them all. A GPU has to load them; the CPU streams them.

        The answer is this rank's alone.
        """
        return True

    def in_parts(self, share: Share, step: Step, beside: Share | None = None) -> Share:
        """The share after a step that a GPU may apply to one stretch of its rows at a time.

        `beside` is a table that the step reads whole.
        """
        return share.then(step(share.frame))

    def labelled(self, share: Share, step: Step) -> Share:
        """The share after a step that only numbers its rows, which the CPU may do for a GPU."""
        return share.then(step(share.frame))

    def on_cpu(self) -> AbstractContextManager[None]:
        """Around the engine's own look at rows that are held."""
        return nullcontext()

    def _is_small(self, share: Share) -> bool:
        return share.most_rows < self.settings.spread_rows

    def _streams(self, share: Share) -> bool:
        return not self._is_small(share) and self.settings.local_engine == "streaming"

    def stoppable(self, share: Share) -> pl.LazyFrame:
        """The share, passing through a check for failure batch by batch.

        Polars has no way to stop a streaming query from outside.
        """
        return share.frame if self._is_small(share) else self.checked(share.frame)

    def checked(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        return _passing(frame, self._unless_stopped)

    def _unless_stopped(self, batch: pl.DataFrame) -> pl.DataFrame:
        self.check()
        return batch

    def stream(
        self, share: Share, consume: Callable[[pl.DataFrame], None], *, in_order: bool = True
    ) -> None:
        """Hand the share to `consume` in batches, as they are computed."""
        table = _computed(share)
        if table is None and not self._streams(share):
            table = MemoryTable(self._output(share, self.stoppable(share)))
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

        with self._running_polars(share.fragment):
            share.frame.sink_batches(
                take,
                chunk_size=self._batch_rows(row_bytes(schema_of(share.frame))),
                maintain_order=in_order,
                engine="streaming",
                optimizations=self._optimizations,
            )
        if errors:
            raise errors[0]

    def batches(self, table: Table) -> Iterator[pl.DataFrame]:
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
        into: Store | Callable[[int, pl.DataFrame], None],
        *,
        may_wait: bool = False,
    ) -> Iterator[Send]:
        """Send frames inside the block; when it ends, all frames for this rank have arrived.

        Small frames may leave only then, if they are for a store or a function that `may_wait`.
        """
        # The part of the lowest memory limit that tables leave free.
        room = self.settings.gather_bytes
        traffic = Traffic(self.recorder, self._scope, exchange)
        if not isinstance(into, Store):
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


def _computed(share: Share) -> Table | None:
    return table_behind(share.frame) if share.rows is None else MemoryTable(share.rows)


def _passing(frame: pl.LazyFrame, visit: Callable[[pl.DataFrame], pl.DataFrame]) -> pl.LazyFrame:
    return frame.map_batches(
        visit,
        streamable=True,
        predicate_pushdown=True,
        projection_pushdown=True,
        slice_pushdown=True,
        validate_output_schema=False,
    )
