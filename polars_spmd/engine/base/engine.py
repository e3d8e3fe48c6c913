"""The base class of all engines, which implements the methods that Polars calls."""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial, partialmethod
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.engine.base import affinity, handles
from polars_spmd.engine.base.affinity import is_local_work
from polars_spmd.engine.base.handles import QueryHandle
from polars_spmd.engine.base.options import require_lazy
from polars_spmd.engine.base.query_options import NO_OPTIONS, SAME_PRIORITY
from polars_spmd.engine.base.sinks import SinkCall
from polars_spmd.engine.base.unfetched import UnfetchedSinks
from polars_spmd.engine.base.unfinished import UnfinishedQueries
from polars_spmd.engine.profiling import plan_graph, trace
from polars_spmd.engine.profiling.table import profile_table
from polars_spmd.streaming.lakehouse import calls
from polars_spmd.streaming.lakehouse.request import TableWrite
from polars_spmd.streaming.memory.batch_queue import BatchQueue
from polars_spmd.streaming.runtime.records import Profile

if TYPE_CHECKING:
    from deltalake import DeltaTable
    from pyiceberg.table import Table as IcebergTable


class DistributedEngine(pl.Engine):
    """A Polars engine that runs queries across ranks. Subclasses say how a query gets there.

    Eager calls, and those that a UDF makes, are left to plain Polars.
    """

    _unfetched: UnfetchedSinks
    _unfinished: UnfinishedQueries[Any]
    _query_options = NO_OPTIONS

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _abandon(self, error: BaseException) -> None:
        """Close without waiting for the running queries."""

    @abstractmethod
    def _run(self, call: str, lfs: Sequence[pl.LazyFrame], flags: pl.QueryOptFlags) -> Any:
        """Run a "collect", which gives one frame, or a "collect_all", which gives a list."""

    @abstractmethod
    def _start(
        self, call: str, lfs: Sequence[pl.LazyFrame], flags: pl.QueryOptFlags
    ) -> QueryHandle:
        """Like `_run`, in the background."""

    @abstractmethod
    def _start_batches(
        self, lf: pl.LazyFrame, flags: pl.QueryOptFlags, in_order: bool
    ) -> tuple[BatchQueue, QueryHandle]:
        """Start a query that fills a queue."""

    @abstractmethod
    def _execute(self, lf: pl.LazyFrame, flags: pl.QueryOptFlags) -> handles.SpreadResult: ...

    @abstractmethod
    def _write(self, lf: pl.LazyFrame, sink: SinkCall, flags: pl.QueryOptFlags) -> None: ...

    @abstractmethod
    def _write_table(self, lf: pl.LazyFrame, write: TableWrite) -> None: ...

    @abstractmethod
    def _graph(self, lf: pl.LazyFrame) -> str:
        """The plan in Graphviz's language."""

    @abstractmethod
    def _profiles(self) -> list[Profile]: ...

    @abstractmethod
    def _memory_by_query(self) -> Mapping[str, int]: ...

    def _refuse(self, error: Exception) -> NoReturn:
        """Fail a query for its arguments."""
        raise error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None or self._unfetched.outlast(error):
            self.close()
        else:
            self._abandon(error)

    def with_options(
        self,
        *,
        name: str | None = None,
        time_limit: float | None = None,
        memory_limit: int | str | None = None,
        priority: int = SAME_PRIORITY,
    ) -> Self:
        """The same engine, for use as `engine=`, whose queries carry these options.

        Those that are not given stay as they are on this one.

        Args:
            name: Shows in profiles, progress and errors. On `SPMDEngine` ranks match the query by
                it, as in a named scope, so any thread may start it.
            time_limit: Seconds from the call, after which all ranks raise `QueryCancelledError`.
            memory_limit: The query's part of each rank's: bytes, or text such as `"1GiB"`.
            priority: A higher one starts first, never waits for a slot that lower ones hold, and
                pauses them while it computes.
        """
        options = self._query_options.updated(name, time_limit, memory_limit, priority)
        engine = object.__new__(type(self))
        # A driver's engine closes when it is dropped, so the copy keeps the first one alive.
        vars(engine).update({"_original": self, **vars(self), "_query_options": options})
        return engine

    def queries(self) -> pl.DataFrame:
        """The unfinished queries: `query`, `name`, `state`, `seconds` and `memory_bytes`.

        One rank may call this alone, and gets those that it has started, with its own memory. A
        driver gets the most that any rank holds.
        """
        return self._unfinished.table(self._memory_by_query)

    def cancel(self, query: str) -> None:
        """Cancel the unfinished query of that ID, or all of that name, if there are any.

        One rank may call this alone. It does not wait for them to end.
        """
        self._unfinished.cancel(query)

    def as_default(self) -> AbstractContextManager[Self]:
        """Inside it, in this thread or task alone, `collect` and sinks use this engine by default.

        Eager methods stay local.
        """
        return affinity.as_default(self)

    def sink_delta(
        self,
        lf: pl.LazyFrame,
        target: "str | os.PathLike[str] | DeltaTable",
        *,
        mode: Literal["error", "append", "overwrite", "ignore"] = "error",
        partition_by: str | Sequence[str] | None = None,
        predicate: str | pl.Expr | None = None,
        schema_mode: Literal["merge", "overwrite"] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Write `lf` to a Delta table. Every rank writes data files, and there is one commit.

        Args:
            lf: The rows. They are cast to the table's types.
            target: The table's path or URL, or a `DeltaTable`, which is brought up to date.
            mode: What to do if the table exists.
            partition_by: The partition columns of a new table.
            predicate: With `mode="overwrite"`, replace only the rows for which this is true: SQL
                text or an expression. It must be true for all new rows.
            schema_mode: Whether to add new columns to the table, or to replace its schema.
            storage_options: For object storage.
        """
        options = mode, partition_by, predicate, schema_mode, storage_options
        self._write_checked(lambda: calls.sink_delta(require_lazy(lf), target, *options))

    def upsert(
        self,
        lf: pl.LazyFrame,
        table: "str | os.PathLike[str] | DeltaTable | IcebergTable",
        *,
        on: str | Sequence[str],
        delete: pl.Expr | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Replace the table's rows that have the key of a row of `lf`, and insert the others.

        Only files that hold such a row are rewritten, and there is one commit.

        Args:
            lf: The rows. A key that is twice in them is an error; one with a null matches nothing.
            table: A Delta table's path or URL, or a `DeltaTable` or a PyIceberg table, which is
                brought up to date.
            on: The key columns.
            delete: Where this is true, the row removes those with its key instead. Columns that
                only this reads are not written.
            storage_options: For object storage.
        """
        options = on, delete, storage_options
        self._write_checked(lambda: calls.upsert(require_lazy(lf), table, *options))

    def _write_checked(self, check: Callable[[], tuple[pl.LazyFrame, TableWrite]]) -> None:
        try:
            lf, write = check()
        except Exception as error:
            self._refuse(error)
        self._write_table(lf, write)

    def show_graph(
        self,
        lf: pl.LazyFrame,
        *,
        show: bool = True,
        output_path: str | Path | None = None,
        raw_output: bool = False,
        figsize: tuple[float, float] = (16.0, 12.0),
    ) -> str | None:
        """Draw what `explain` says. One rank may call this alone.

        The arguments are those of `LazyFrame.show_graph`, which also needs Graphviz.
        """
        dot = self._graph(lf)
        if not raw_output:
            plan_graph.require_graphviz()
        return polars_compat.display_dot_graph(
            dot=dot, show=show, output_path=output_path, raw_output=raw_output, figsize=figsize
        )

    def profiles(self) -> pl.DataFrame:
        """Where the time of recent queries went: a row for each query, rank and step.

        One rank may call this alone. A driver or rank 0 gets all ranks' rows, any other its own.
        """
        return profile_table(self._profiles())

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Write all ranks' recent queries as one timeline, in JSON that Perfetto opens."""
        trace.write_trace(self._profiles(), path)

    # Polars calls the methods below when it is given this engine.

    def collect(  # type: ignore[override]
        self,
        lf: pl.LazyFrame,
        *,
        optimizations: pl.QueryOptFlags,
        background: bool = False,
        post_opt_callback: Any = None,
    ) -> pl.DataFrame | handles.BackgroundQuery:
        if background:
            return handles.BackgroundQuery(self._start("collect", [lf], optimizations))
        if is_local_work(self, optimizations):
            return lf.collect(engine="in-memory", optimizations=optimizations)
        return self._run("collect", [lf], optimizations)  # type: ignore[no-any-return]

    def collect_all(
        self, lfs: Iterable[pl.LazyFrame], *, optimizations: pl.QueryOptFlags
    ) -> list[pl.DataFrame]:
        if is_local_work(self, optimizations):
            return pl.collect_all(lfs, engine="in-memory", optimizations=optimizations)
        return list(self._run("collect_all", self._listed(lfs), optimizations))

    def collect_async(
        self, lf: pl.LazyFrame, *, optimizations: pl.QueryOptFlags, gevent: bool = False
    ) -> Any:
        start = partial(self._start, "collect", [lf], optimizations)
        return handles.gevent_result(start) if gevent else handles.awaitable(start)

    def collect_all_async(
        self, lfs: Iterable[pl.LazyFrame], *, optimizations: pl.QueryOptFlags, gevent: bool = False
    ) -> Any:
        start = partial(self._start, "collect_all", self._listed(lfs), optimizations)
        return handles.gevent_result(start) if gevent else handles.awaitable(start)

    def _listed(self, lfs: Iterable[pl.LazyFrame]) -> list[pl.LazyFrame]:
        try:
            return [*lfs]
        except Exception as error:
            self._refuse(error)

    def collect_batches(
        self,
        lf: pl.LazyFrame,
        *,
        optimizations: pl.QueryOptFlags,
        maintain_order: bool = True,
        chunk_size: int | None = None,
        lazy: bool = False,
    ) -> Any:
        if is_local_work(self, optimizations):
            return lf.collect_batches(
                engine="streaming",
                optimizations=optimizations,
                maintain_order=maintain_order,
                chunk_size=chunk_size,
                lazy=lazy,
            )
        # `lazy` is not honoured: a rank that never read a batch would keep the others waiting.
        if chunk_size is not None and not isinstance(chunk_size, Integral):
            self._refuse(TypeError(f"chunk_size must be an integer, not {chunk_size!r}"))
        if chunk_size is not None and chunk_size < 1:
            self._refuse(ValueError(f"chunk_size must be at least 1, not {chunk_size}"))
        started = self._start_batches(lf, optimizations, maintain_order)
        return handles.BatchReader(lf, *started, chunk_size)

    def execute(
        self, lf: pl.LazyFrame, *, optimizations: pl.QueryOptFlags
    ) -> "polars_compat.QueryResult":
        if is_local_work(self, optimizations):
            return lf.execute(engine="in-memory", optimizations=optimizations)
        if polars_compat.is_inside_describe():  # Polars 1.44 reads this result by itself.
            row = lf.collect(engine=self, optimizations=optimizations)
            return row.lazy().execute(engine="in-memory")
        return self._execute(lf, optimizations)

    def _sink(
        self,
        method: str,
        lf: pl.LazyFrame,
        target: Any,
        *,
        optimizations: pl.QueryOptFlags,
        lazy: bool = False,
        **options: Any,
    ) -> pl.LazyFrame | None:
        sink = SinkCall(method, target, options)
        if lazy:  # Polars 2 builds a lazy sink without asking the engine.
            return sink.attach(lf)  # type: ignore[no-any-return]
        if is_local_work(self, optimizations):
            return sink.attach(lf, lazy=False)  # type: ignore[no-any-return]
        try:
            self._write(lf, sink, optimizations)
        except (OSError, pl.exceptions.ComputeError) as error:
            name = getattr(target, "name", None) if sink.is_to_file_object else None
            if isinstance(name, str):
                error.add_note(f"The sink's file object is {name!r}.")
            raise
        return None

    # Polars' own method checks and encodes a sink's options, so none is named here.
    sink_parquet = partialmethod(_sink, "sink_parquet")
    sink_ipc = partialmethod(_sink, "sink_ipc")
    sink_csv = partialmethod(_sink, "sink_csv")
    sink_ndjson = partialmethod(_sink, "sink_ndjson")
    sink_batches = partialmethod(_sink, "sink_batches")
