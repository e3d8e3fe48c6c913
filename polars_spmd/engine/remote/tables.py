"""On the driver: the results of `execute`, whose rows stay on the workers."""

import functools
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import polars as pl

from polars_spmd.collectives.serialization import wire
from polars_spmd.collectives.serialization.frame_encoding import read_frame
from polars_spmd.common.errors import RankLostError, SPMDError
from polars_spmd.common.logs import logger
from polars_spmd.common.patches import Patch
from polars_spmd.engine.base.handles import SpreadResult
from polars_spmd.engine.remote.lineage import Lineage
from polars_spmd.engine.remote.messages import TableRef
from polars_spmd.engine.remote.worker import PartitionSummary, Worker
from polars_spmd.engine.remote.worker_pool import WorkerGroup, WorkerPool
from polars_spmd.streaming.dsl.portable import PortablePlans
from polars_spmd.streaming.dsl.spread_table import SpreadTable
from polars_spmd.streaming.dsl.unsupported import Unsupported

if TYPE_CHECKING:
    from polars_spmd.engine.remote.query import RemoteQuery

# What a query of `execute` returns.
Computed = tuple[WorkerGroup, Sequence[PartitionSummary]]

_SECONDS_BETWEEN_CHECKS = 0.1
_OTHER_ROWS = (
    "its query now gives other rows or another order, as after a change to its files, or with "
    "random numbers, sums of floats or ties in a sort"
)

# For each table or engine that was dropped, the call that frees it.
_dropped: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()


class RemoteTable(SpreadTable):
    """A table whose rows the workers hold, until the last plan that reads it is dropped."""

    def __init__(
        self, engine: pl.Engine, pool: WorkerPool, lineage: Lineage | str, computed: Computed
    ) -> None:
        """`lineage` may be the reason for having none."""
        self.engine, self.lineage, self._pool = engine, lineage, pool
        self._lock = threading.Lock()
        self._partitions = _Partitions(pool, computed)
        first = computed[1][0]
        self._head = read_frame(first.head)
        super().__init__(first.table, pool, self._head.clear(), self._head.schema)
        if isinstance(lineage, Lineage):
            lineage.checksum = lineage.checksum or self._partitions.checksum
            lineage.table = weakref.ref(self)

    def __call__(self, *_scan_options: Any) -> NoReturn:
        raise SPMDError(
            "this LazyFrame reads a result of execute(), whose rows are on the workers; "
            "pass engine= the engine that made it. If you did, an open file in the query "
            "keeps it on the driver: use a path, or for a sink leave out lazy=True"
        )

    def result(self) -> SpreadResult:
        frame, head, total = self.lazy(), self._head, self._partitions.checksum[0]
        # A notebook would show the plan, which is only a source without a name.
        vars(frame)["_repr_html_"] = SpreadResult(head, total, head.lazy())._repr_html_
        return SpreadResult(head, total, frame)

    def reference(self, group: WorkerGroup) -> TableRef | None:
        """`None` if those workers lack some of the rows."""
        partitions = self._partitions
        return partitions.reference if partitions.lost_rank(group) is None else None

    def restore(self, query: "RemoteQuery", keep: list["RemoteTable"]) -> None:
        """Compute it again if rows are lost, or raise. It adds to `keep` the tables it needs."""
        if self.reference(self._pool.group()) is not None:
            return
        while not self._lock.acquire(timeout=_SECONDS_BETWEEN_CHECKS):
            query.check()
        try:
            if (rank := self._partitions.lost_rank(self._pool.group())) is not None:
                self._partitions = self._recomputed(query, keep, rank)
        finally:
            self._lock.release()

    def _recomputed(
        self, query: "RemoteQuery", keep: list["RemoteTable"], rank: int
    ) -> "_Partitions":
        """All of it, since the ranks may divide the rows in another way each time."""
        loss = f"rank {rank} was lost, and with it its rows of a result of execute()"

        def refusal(reason: str) -> RankLostError:
            return RankLostError(
                f"{loss} that this query reads. They cannot be computed again: {reason}. "
                "Run execute() again"
            )

        def computed(lineage: Lineage) -> Computed:
            tables = {key: table_of(each) for key, each in lineage.parents.items()}
            result = query.run(replace(lineage.packed, tables=tables), keep)
            if _checksum(result[1]) != lineage.checksum:
                _Partitions(self._pool, result)  # Frees them.
                raise refusal(_OTHER_ROWS)
            return result

        def table_of(lineage: Lineage) -> RemoteTable:
            table = lineage.table and lineage.table()
            keep.append(table or RemoteTable(self.engine, self._pool, lineage, computed(lineage)))
            return keep[-1]

        if isinstance(self.lineage, str):
            raise refusal(self.lineage)
        logger.warning("%s, which is computed again", loss)
        try:
            return _Partitions(self._pool, computed(self.lineage))
        except (OSError, pl.exceptions.PolarsError) as error:
            raise refusal(f"its query now raises {type(error).__name__}") from error


class _Partitions:
    """The workers that hold a table's rows. They free those when this is dropped."""

    def __init__(self, pool: WorkerPool, computed: Computed) -> None:
        group, summaries = computed
        first = summaries[0]
        schema = wire.frame_bytes(read_frame(first.head).clear())
        self.reference = TableRef(first.table, schema, first.properties)
        self.checksum = _checksum(summaries)
        self._holders = {r: group.workers[r] for r, each in enumerate(summaries) if each.own_rows}
        when_dropped(self, functools.partial(pool.notify, group, Worker.free, first.table))

    def lost_rank(self, group: WorkerGroup) -> int | None:
        return next((r for r, each in self._holders.items() if group.workers[r] != each), None)


def _checksum(summaries: Sequence[PartitionSummary]) -> tuple[int, int]:
    return summaries[0].properties.rows, sum(each.checksum for each in summaries) % 2**64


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
