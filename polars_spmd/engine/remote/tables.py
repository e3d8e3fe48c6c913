"""On the driver: the results of `execute`, whose rows stay on the workers."""

import functools
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from polars_spmd.collectives.serialization.frame_encoding import read_frame
from polars_spmd.common.errors import RankLostError, SPMDError
from polars_spmd.engine.base.handles import SpreadResult
from polars_spmd.engine.remote.worker import PartitionSummary, Worker
from polars_spmd.engine.remote.worker_pool import WorkerGroup, WorkerPool
from polars_spmd.streaming.dsl.spread_table import SpreadTable

# For each table that was dropped, the call that frees it.
_dropped: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()


class RemoteTable(SpreadTable):
    """A table whose rows the workers hold, until the last plan that reads it is dropped."""

    def __init__(
        self, pool: WorkerPool, group: WorkerGroup, summaries: Sequence[PartitionSummary]
    ) -> None:
        head = read_frame(summaries[0].head)
        super().__init__(summaries[0].table, pool, head.clear(), head.schema)
        self._head, self._total_rows = head, sum(each.own_rows for each in summaries)
        self._holders = {r: group.workers[r] for r, each in enumerate(summaries) if each.own_rows}
        _start_cleaner()
        # Finalisers never communicate: they can interrupt a thread that is inside the backend.
        free = functools.partial(pool.notify, group, Worker.free, str(self.id))
        weakref.finalize(self, _dropped.put, free).atexit = False

    def __call__(self, *_scan_options: Any) -> NoReturn:
        raise SPMDError(
            "this LazyFrame reads a result of execute(), whose rows are on the workers; "
            "pass engine= the engine that made it. If you did, an open file in the query "
            "keeps it on the driver: use a path, or for a sink leave out lazy=True"
        )

    def result(self) -> SpreadResult:
        return SpreadResult(self._head, self._total_rows, self.lazy())

    def check_whole(self, group: WorkerGroup) -> None:
        for rank, holder in self._holders.items():
            if group.workers[rank] != holder:
                raise RankLostError(
                    f"rank {rank} was lost, and with it its rows of a result of execute() that "
                    "this query reads; run execute() again"
                )


@functools.cache
def _start_cleaner() -> None:
    def serve() -> None:
        while True:
            with suppress(Exception):  # The backend is being shut down.
                _dropped.get()()

    threading.Thread(target=serve, name="spmd-free-tables", daemon=True).start()
