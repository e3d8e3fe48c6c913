"""Counts what passes through an exchange on this rank."""

import time
from collections.abc import Callable, Sequence

import polars as pl

from polars_spmd.collectives.api.query_scope import QueryScope
from polars_spmd.common.sizes import bytes_of
from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.runtime.exchanges import Exchange
from polars_spmd.streaming.runtime.recorder import Interval, Recorder, count, count_frame

Send = Callable[[pl.DataFrame, Sequence[int]], None]
Deliver = Callable[[int, pl.DataFrame], None]


class Traffic:
    """Wraps an exchange's sending and receiving, to count rows, bytes and time."""

    def __init__(self, recorder: Recorder, scope: QueryScope, exchange: Exchange) -> None:
        self._charge = recorder.time_mover()
        self._scope = scope
        self._step = step = recorder.exchange(exchange)
        step.rows = step.bytes = step.sent_rows = step.sent_bytes = 0

    def sending(self, send: Send) -> Send:
        """Sending happens in the midst of a fragment, from whose time it is taken."""
        scope, step = self._scope, self._step

        def counted(batch: pl.DataFrame, ranks: Sequence[int]) -> None:
            began, waited = time.monotonic(), scope.seconds_waited
            send(batch, ranks)
            if others := len(ranks) - (scope.rank in ranks):
                step.sent_rows = (step.sent_rows or 0) + others * batch.height
                step.sent_bytes = (step.sent_bytes or 0) + others * bytes_of(batch)
            seconds = time.monotonic() - began
            self._charge(step, seconds, min(seconds, scope.seconds_waited - waited))

        return counted

    def receiving(self, deliver: Deliver) -> Deliver:
        def counted(source: int, batch: pl.DataFrame) -> None:
            count_frame(self._step, batch)
            deliver(source, batch)

        return counted

    def filling(self, store: BatchStore) -> Interval:
        """Like `receiving`, for a store that starts empty and does its own counting."""
        step = self._step

        def count_spill(size: int) -> None:
            step.spilled_bytes += size

        store.count_spill = count_spill
        return Interval(lambda: count(step, store.heights.total(), store.sizes.total()))
