"""On the driver: the results of `execute`, whose rows stay on the workers."""

import functools
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import polars as pl

from polars_spmd.collectives.serialization.frame_encoding import read_frame
from polars_spmd.common.errors import RankLostError, SPMDError
from polars_spmd.common.patches import Patch
from polars_spmd.engine.base.handles import SpreadResult
from polars_spmd.engine.remote.worker import PartitionSummary, Worker
from polars_spmd.engine.remote.worker_pool import WorkerGroup, WorkerPool
from polars_spmd.streaming.dsl.portable import PortablePlans
from polars_spmd.streaming.dsl.spread_table import SpreadTable
from polars_spmd.streaming.dsl.unsupported import Unsupported

# For each table or engine that was dropped, the call that frees it.
_dropped: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()


class RemoteTable(SpreadTable):
    """A table whose rows the workers hold, until the last plan that reads it is dropped."""

    def __init__(
        self,
        engine: pl.Engine,
        pool: WorkerPool,
        group: WorkerGroup,
        summaries: Sequence[PartitionSummary],
    ) -> None:
        self.engine = engine
        head = read_frame(summaries[0].head)
        super().__init__(summaries[0].table, pool, head.clear(), head.schema)
        self._head, self._total_rows = head, sum(each.own_rows for each in summaries)
        self._holders = {r: group.workers[r] for r, each in enumerate(summaries) if each.own_rows}
        when_dropped(self, functools.partial(pool.notify, group, Worker.free, str(self.id)))

    def __call__(self, *_scan_options: Any) -> NoReturn:
        raise SPMDError(
            "this LazyFrame reads a result of execute(), whose rows are on the workers; "
            "pass engine= the engine that made it. If you did, an open file in the query "
            "keeps it on the driver: use a path, or for a sink leave out lazy=True"
        )

    def result(self) -> SpreadResult:
        frame, head, total = self.lazy(), self._head, self._total_rows
        # A notebook would show the plan, which is only a source without a name.
        vars(frame)["_repr_html_"] = SpreadResult(head, total, head.lazy())._repr_html_
        return SpreadResult(head, total, frame)

    def check_whole(self, group: WorkerGroup) -> None:
        for rank, holder in self._holders.items():
            if group.workers[rank] != holder:
                raise RankLostError(
                    f"rank {rank} was lost, and with it its rows of a result of execute() that "
                    "this query reads; run execute() again"
                )


@functools.wraps(pl.LazyFrame.show)
def _show(self: pl.LazyFrame, limit: int | None = 5, **options: Any) -> None:
    """Polars' own names an engine, so that it could not read a `RemoteTable`."""
    tables: Iterable[Any] = ()
    with suppress(Unsupported, SPMDError):
        tables = PortablePlans([self], whole=True).tables.values()
    if limit is not None and (table := next((t for t in tables if type(t) is RemoteTable), None)):
        self = self.head(limit).collect(engine=table.engine).lazy()
    showing_remote_tables.original(self, limit, **options)


showing_remote_tables: Patch = Patch(pl.LazyFrame, "show", _show)


def when_dropped(owner: object, clean_up: Callable[[], None]) -> None:
    """Finalisers never communicate: they can interrupt a thread that is inside the backend."""
    _start_cleaner()
    weakref.finalize(owner, _dropped.put, clean_up).atexit = False


@functools.cache
def _start_cleaner() -> None:
    def serve() -> None:
        while True:
            with suppress(Exception):  # The backend is being shut down.
                _dropped.get()()

    threading.Thread(target=serve, name="spmd-cleaner", daemon=True).start()
