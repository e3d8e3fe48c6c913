"""Balances a UDF's work: idle ranks take rows from busy ones, and send the results back."""

import queue
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import polars as pl

from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.exchange.runs import Runs
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.memory.tables import MaterializedTable, MemoryTable
from polars_spmd.streaming.runtime.context import ExecutionContext, Send
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import SPLIT

# Rows are spread first if one rank has this many times the mean.
_UNEVEN = 1.5
# Seconds before a rank gives rows away. Work that is over by then is not worth moving.
_QUICK_WORK = 0.2
_BATCHES_PER_GRANT = 4
_REQUEST = pl.DataFrame({"home": [-1], "start": [0]})


class _Rows(NamedTuple):
    """Consecutive rows of the partition of the rank `home`."""

    home: int
    start: int
    table: MaterializedTable

    def split(self, count: int) -> tuple["_Rows", "_Rows"]:
        first, rest = map(self.table.slice, (range(count), range(count, self.table.height)))
        return self._replace(table=first), _Rows(self.home, self.start + count, rest)


class Balancing:
    """Work stealing by rows for one operator, with its exchanges."""

    def __init__(self, exchanges: Exchanges, *, may_spread: bool) -> None:
        """Unless it `may_spread` them, each rank ends with the results of its own rows."""
        self._may_spread = may_spread
        self._sizes = exchanges.add_minor("balancing")
        self._spread, self._requests, self._grants, self._gather = (
            exchanges.add_minor("balancing", Kind.SEND) for _ in range(4)
        )

    def run(self, context: ExecutionContext, partition: Partition, runs: Runs) -> Partition:
        """Collective: the partition after the step of `runs`, computed and in its order."""
        measured, step = movement.measure(context, self._sizes, partition), runs.step
        share, held = -(-measured.total // context.size), measured.partition
        if measured.total < 2:
            return held.then(step(held.frame))
        table, spans = measured.table, measured.spans
        is_uneven = max(measured.counts) > _UNEVEN * share or not min(measured.counts)
        if is_uneven and self._may_spread:
            table = context.table(movement.spread(context, self._spread, measured))
            spans = movement.even_spans(measured.total, context.size)
            held = held.replace(partitioning=SPLIT)
        runs.begin(table, spans)
        work = _BalancedRun(context, table, spans, runs)
        with (
            context.sending(self._grants, work.on_grant) as grant,
            work.serving(grant),
            context.sending(self._requests, work.on_message) as send,
        ):
            work.compute(send)
        result = held.then(work.results.take(like=step(held.frame)))
        if partition.on_root:
            gathered = movement.gather(context, self._gather, result)
            return result.then(context.table(gathered)).replace(partitioning=gathered.partitioning)
        return result


class _BalancedRun:
    """One rank's part. Rows travel behind a frame that says whose they are."""

    def __init__(
        self,
        context: ExecutionContext,
        table: MaterializedTable,
        spans: Sequence[range],
        runs: Runs,
    ) -> None:
        self._context, self._spans, self._runs = context, spans, runs
        self._lock = threading.Lock()
        # This rank takes from its front, and the others from its back.
        self._backlog = _Rows(context.rank, 0, table)
        self._first = self._take()
        self._inbox: queue.SimpleQueue[tuple[int, pl.DataFrame] | None] = queue.SimpleQueue()
        self._granted: queue.SimpleQueue[pl.DataFrame] = queue.SimpleQueue()
        # By the position of their first input row.
        self.results = BatchStore(context.workspace)

    def on_grant(self, _rank: int, frame: pl.DataFrame) -> None:
        self._granted.put(frame)

    def on_message(self, rank: int, frame: pl.DataFrame) -> None:
        self._inbox.put((rank, frame))

    def compute(self, send: Send) -> None:
        """This rank's rows, and then those that it can get from others."""
        context, rows = self._context, self._first
        # Ranks 1, 2, 4... places on, so that requests grow with the logarithm of the job's size.
        distances = [1 << power for power in range((context.size - 1).bit_length())]
        victims = [(context.rank + each) % context.size for each in distances]
        while rows.table.height or any(self._steal(send, victim) for victim in victims):
            if rows.table.height:
                result = self._runs.compute(self._position_of(rows), rows.table)
                send(_header(rows), [rows.home])
                send(result, [rows.home])
            rows = self._take()

    def _position_of(self, rows: _Rows) -> int:
        return self._spans[rows.home].start + rows.start

    def _take(self) -> _Rows:
        with self._lock:
            count = self._runs.length(self._position_of(self._backlog), self._backlog.table.height)
            taken, self._backlog = self._backlog.split(count)
        return taken

    def _steal(self, send: Send, victim: int) -> bool:
        context = self._context
        send(_REQUEST, [victim])
        home, start = context.next_message(self._granted).row(0)
        if home < 0:
            return False
        rows = _Rows(home, start, MemoryTable(context.next_message(self._granted)))
        context.recorder.note("took over rows of a UDF")
        with self._lock:
            self._backlog = rows
        return True

    @contextmanager
    def serving(self, grant: Send) -> Iterator[None]:
        """On a thread, since this rank's own may be inside a long call of the UDF."""
        errors: list[BaseException] = []

        def serve() -> None:
            try:
                self._serve(grant)
            except BaseException as error:
                errors.append(error)
                self._context.fail(error)

        thread = threading.Thread(target=serve, name="spmd-balancing", daemon=True)
        self._context.threads.append(thread)
        thread.start()
        try:
            yield
        finally:
            self._inbox.put(None)
        thread.join()
        if errors:
            raise errors.pop()

    def _serve(self, grant: Send) -> None:
        starts: dict[int, int] = {}
        thieves: list[int] = []
        due = time.monotonic() + _QUICK_WORK
        while True:
            while thieves and (time.monotonic() >= due or not self._backlog.table.height):
                rows, thief = self._give_up_half(), thieves.pop(0)
                grant(_header(rows) if rows.table.height else _REQUEST, [thief])
                if rows.table.height:
                    grant(rows.table.read(), [thief])
            try:
                message = self._inbox.get(
                    timeout=max(0, due - time.monotonic()) if thieves else None
                )
            except queue.Empty:
                continue
            if message is None:
                return
            rank, frame = message
            if rank in starts:
                self.results.add(starts.pop(rank), frame)
            elif frame.item(0, 0) >= 0:
                starts[rank] = frame.item(0, 1)
            else:
                thieves.append(rank)

    def _give_up_half(self) -> _Rows:
        with self._lock:
            table = self._backlog.table
            room = _BATCHES_PER_GRANT * self._context.workspace.batch_bytes
            fitting = max(1, room * table.height // max(1, table.bytes))
            count = min(fitting, -(-table.height // 2))
            self._backlog, given = self._backlog.split(table.height - count)
        return given


def _header(rows: _Rows) -> pl.DataFrame:
    return pl.DataFrame({"home": [rows.home], "start": [rows.start]})
