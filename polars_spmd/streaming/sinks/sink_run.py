"""Runs Polars' own sinks on a rank, and lets their uploads end before an error is raised."""

import contextvars
import math
import queue
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import polars as pl

from polars_spmd.common.errors import QueryAborted
from polars_spmd.common.schemas import schema_of
from polars_spmd.streaming.memory.tables import source_of, with_only
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.storage.uploads import Uploads

_BATCHES_AHEAD = 2


class SinkRun:
    """One call of Polars. A sink whose input fails raises at once, and its objects turn up later.

    So for `uploads` a failed input just ends, and its error is raised once the files are complete
    and can be removed. They must be files that no reader sees before a commit.
    """

    def __init__(self, context: ExecutionContext, uploads: Uploads | None) -> None:
        self._context, self._uploads = context, uploads
        # With a GPU, the sink would hold the device that its input needs.
        self._defers = uploads is not None and context.settings.device is None
        self._errors: list[BaseException] = []
        self._rooms: list[threading.Semaphore] = []
        self._has_ended = False

    @contextmanager
    def deferring_errors(self) -> Iterator[None]:
        """Around code that the sink calls."""
        try:
            yield
        except BaseException as error:
            if not self._defers:
                raise
            self._errors.append(error)

    def input(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        if not self._defers or not (schema := schema_of(rows)):
            return rows
        self._rooms.append(room := threading.Semaphore(_BATCHES_AHEAD))

        def batches(columns: Sequence[str] | None) -> Iterator[pl.DataFrame]:
            ready: queue.SimpleQueue[pl.DataFrame | None] = queue.SimpleQueue()
            # Not `collect_batches`, which ends without an error if Polars panics.
            thread = threading.Thread(
                target=variables.copy().run,
                args=(self._compute, rows, ready, room),
                name="spmd-sink-input",
                daemon=True,
            )
            thread.start()
            self._context.threads.append(thread)
            while (batch := ready.get()) is not None:
                room.release()
                yield batch if columns is None else with_only(batch, columns)

        variables = contextvars.copy_context()
        return source_of(batches, schema, self._context.workspace)

    def _compute(
        self,
        rows: pl.LazyFrame,
        ready: queue.SimpleQueue[pl.DataFrame | None],
        room: threading.Semaphore,
    ) -> None:
        def put(batch: pl.DataFrame) -> None:
            room.acquire()
            if self._errors or self._has_ended:
                room.release()
                raise QueryAborted
            ready.put(batch)

        with self.deferring_errors():
            self._context.stream(Partition(rows, math.inf), put)
        ready.put(None)

    def run(self, sink: pl.LazyFrame) -> None:
        self._context.check()
        try:
            self._collect(sink)
        except BaseException:  # Of the sink itself, such as a refused request.
            self._end_inputs()
            if self._uploads is not None:
                self._uploads.wait()
            raise
        else:
            if self._errors:
                raise self._errors[0]
        finally:
            self._end_inputs()
            self._errors.clear()  # Their tracebacks hold rows.

    def _collect(self, sink: pl.LazyFrame) -> None:
        if self._context.settings.local_engine == "streaming":
            self._context.collect(sink)
        else:  # Only the streaming engine writes without holding all rows.
            sink.collect(engine="streaming")

    def _end_inputs(self) -> None:
        self._has_ended = True
        for room in self._rooms:
            room.release()
