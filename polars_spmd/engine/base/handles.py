"""The objects that callers get for background queries, batches and the results of `execute`."""

import asyncio
import contextlib
import queue
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.common.waiting import SLICE, wait_interruptibly
from polars_spmd.streaming.memory.batch_queue import BatchQueue


def wait_for(outcome: Future[Any]) -> None:
    wait_interruptibly(lambda seconds: wait([outcome], seconds).done)


def settle(outcome: Future[Any], work: Callable[[], object]) -> None:
    """Give `outcome` the value or the error of `work`."""
    try:
        outcome.set_result(work())
    except BaseException as error:
        outcome.set_exception(error)


@dataclass
class QueryHandle:
    """A query that runs in the background: its outcome, and how to cancel or interrupt it."""

    outcome: Future[Any]
    cancel: Callable[[], None]
    interrupt: Callable[[], None]
    # Whether the program has cancelled it through the engine.
    is_dismissed: Callable[[], bool] = lambda: False
    # Whether the program has cancelled the query or seen its outcome. The handle sets it.
    is_handled: Callable[[], bool] = lambda: False

    def mark_handled(self) -> None:
        self.is_handled = lambda: True

    @contextlib.contextmanager
    def cancelled_on_interrupt(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.mark_handled()
            self.interrupt()
            raise


class BackgroundQuery(polars_compat.InProcessQuery):
    """The result of `collect(background=True)`."""

    def __init__(self, running: QueryHandle) -> None:
        self._running = running

    def cancel(self) -> None:
        """Stop the query on all ranks."""
        self._running.mark_handled()
        self._running.cancel()

    def fetch(self) -> pl.DataFrame | None:
        """The result if it is ready, or else `None`."""
        return self.fetch_blocking() if self._running.outcome.done() else None

    def fetch_blocking(self) -> pl.DataFrame:
        with self._running.cancelled_on_interrupt():
            wait_for(self._running.outcome)
        self._running.mark_handled()
        try:
            result: pl.DataFrame = self._running.outcome.result()
        finally:
            del self  # It holds the error, whose traceback holds this frame.
        return result


def awaitable(start: Callable[[], QueryHandle]) -> asyncio.Future[Any]:
    """Cancelling it, or the task that awaits it, stops the query on all ranks."""
    loop = asyncio.get_event_loop()
    running = start()
    future = loop.create_future()

    def deliver(outcome: Future[Any]) -> None:
        if future.cancelled():
            return
        if (error := outcome.exception()) is None:
            future.set_result(outcome.result())
        else:
            future.set_exception(_deliverable(error))

    def hand_over(outcome: Future[Any]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed, so nobody waits.
            loop.call_soon_threadsafe(deliver, outcome)

    # asyncio keeps this flag for its message that an exception was never retrieved.
    running.is_handled = lambda: future.done() and not future._log_traceback
    cancel = running.cancel
    future.add_done_callback(lambda done: cancel() if done.cancelled() else None)
    running.outcome.add_done_callback(hand_over)
    return future


def _deliverable(error: BaseException) -> Exception:
    """A UDF's StopIteration or a panic of Polars' would never reach whoever waits in a loop."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    wrapper = RuntimeError(f"the query raised {error!r}")
    wrapper.__cause__ = error
    return wrapper


def gevent_result(start: Callable[[], QueryHandle]) -> Any:
    class _GeventResult(polars_compat.GeventDataFrameResult):  # type: ignore[misc]
        is_read = False

        @property
        def result(self) -> Any:
            self.is_read = True
            return super().result

    result = _GeventResult()

    def hand_over(outcome: Future[Any]) -> None:
        error = outcome.exception()
        value = outcome.result() if error is None else _deliverable(error)
        polars_compat.set_gevent_result(result, value)

    running = start()
    running.is_handled = lambda: result.is_read
    running.outcome.add_done_callback(hand_over)
    return result


class BatchReader:
    """The result of `collect_batches`. Dropping it discards the batches on this rank alone."""

    def __init__(
        self,
        frame: pl.LazyFrame,
        arrived: BatchQueue,
        running: QueryHandle,
        chunk_size: int | None,
    ) -> None:
        """The `running` query fills `arrived`."""
        self._frame = frame
        running.outcome.add_done_callback(lambda _: arrived.end())
        batches = _until_done(arrived, running)
        weakref.finalize(self, arrived.discard).atexit = False
        self._batches = batches if chunk_size is None else _in_chunks(batches, chunk_size)

    def __iter__(self) -> "BatchReader":
        return self

    def __next__(self) -> pl.DataFrame:
        return next(self._batches)

    def __arrow_c_stream__(self, requested_schema: object | None = None) -> object:
        import pyarrow

        schema = pl.DataFrame(schema=self._frame.collect_schema()).to_arrow().schema
        batches = (batch for frame in self for batch in frame.to_arrow().to_batches())
        reader = pyarrow.RecordBatchReader.from_batches(schema, batches)
        return reader.__arrow_c_stream__(requested_schema)


def _until_done(arrived: BatchQueue, running: QueryHandle) -> Iterator[pl.DataFrame]:
    with running.cancelled_on_interrupt():
        while True:
            try:
                batch = arrived.get(timeout=SLICE)
            except queue.Empty:
                continue
            if batch is None:
                break
            yield batch
    running.outcome.result()


def _in_chunks(batches: Iterator[pl.DataFrame], size: int) -> Iterator[pl.DataFrame]:
    rest = None
    for batch in batches:
        rest = batch if rest is None else rest.vstack(batch)
        whole = rest.height - rest.height % size
        yield from rest.head(whole).iter_slices(size)
        rest = rest.slice(whole)
    if rest is not None and rest.height:
        yield rest


@dataclass(frozen=True, eq=False)
class SpreadResult:
    """The result of `execute`: its rows stay on the ranks. Nothing here communicates."""

    head: pl.DataFrame
    n_rows_total: int
    _lazy: pl.LazyFrame

    def lazy(self) -> pl.LazyFrame:
        return self._lazy

    def __repr__(self) -> str:
        return f"{self.n_rows_total} rows spread over the ranks, starting with\n{self.head}"

    def _repr_html_(self) -> str:
        title = f"{self.n_rows_total} rows spread over the ranks, starting with"
        return f"<p>{title}</p>{self.head._repr_html_()}"
