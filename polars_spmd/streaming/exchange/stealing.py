"""Work stealing: a rank that has finished its part of a scan takes some of a slower one's."""

import queue
import threading
import time
from collections.abc import Callable, Iterator

import polars as pl

from polars_spmd.streaming.memory.batch_store import BatchStore
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import PORTIONS_PER_RANK, Partition, Transform

# A rank first takes a sixth of its partition, so that one eight times slower than the others is not
# stuck with too much, and then half of what is left: few runs, each of which restarts Polars.
_FIRST_PORTIONS = PORTIONS_PER_RANK // 6
# A run should have this many rows for each of the rank's threads, or some would be idle.
_ROWS_PER_THREAD = 1 << 17
# And it should take this long, since starting it takes some milliseconds, or a round trip.
_SECONDS_PER_RUN = {"disk": 0.1, "network": 1.0}


class _Backlog:
    """The portions that a rank has yet to read. It takes from the front, thieves from the back."""

    def __init__(self, portions: range) -> None:
        self._portions = portions
        self._lock = threading.Lock()

    def refill(self, portions: range) -> None:
        with self._lock:
            self._portions = portions

    def take(self, least: int, most: int) -> range:
        with self._lock:
            count = max(least, min(most, len(self._portions) // 2))
            taken, self._portions = self._portions[:count], self._portions[count:]
        return taken

    def give_up_half(self) -> range:
        with self._lock:
            kept = len(self._portions) // 2
            self._portions, stolen = self._portions[:kept], self._portions[kept:]
        return stolen


class Stealing:
    """Work stealing for one operator, with its exchanges for requests and grants."""

    def __init__(self, exchanges: Exchanges) -> None:
        self._requests = exchanges.add_minor("work stealing", Kind.SEND)
        self._grants = exchanges.add_minor("work stealing", Kind.SEND)

    def run(
        self,
        context: ExecutionContext,
        partition: Partition,
        step: Transform,
        rows: float,
    ) -> Partition:
        """Collective: `step` on parts of an unread partition, each part on some rank, in no order.

        `rows` is a guess at the size of the whole result, which is held.
        """
        assert partition.unread is not None
        results = BatchStore(context.workspace)
        rows_per_portion = max(1, partition.estimated_rows / partition.kept / context.size)
        rows_per_portion /= PORTIONS_PER_RANK
        enough = min(_ROWS_PER_THREAD, context.settings.stealing_rows) * pl.thread_pool_size()
        least = max(1, round(enough / rows_per_portion))
        brief = 0  # How many portions make a short run, once one has been timed.

        def fewest() -> int:
            return max(least, brief)

        first = context.rank * PORTIONS_PER_RANK
        backlog = _Backlog(range(first, first + PORTIONS_PER_RANK))
        grants: queue.SimpleQueue[range] = queue.SimpleQueue()

        def on_grant(_rank: int, message: pl.DataFrame) -> None:
            grants.put(range(*message.row(0)))

        with context.sending(self._grants, on_grant) as grant:

            def on_request(thief: int, _message: pl.DataFrame) -> None:
                grant(_as_message(backlog.give_up_half()), [thief])

            with context.sending(self._requests, on_request) as request:

                def steal_from(victim: int) -> range:
                    request(_as_message(range(0)), [victim])
                    with context.recorder.waiting(self._grants):
                        stolen = context.next_message(grants)
                    if stolen:
                        context.recorder.note("took over part of a scan")
                    return stolen

                for portions in _work(context, backlog, fewest, steal_from):
                    part, began = partition.then(partition.unread(portions)), time.monotonic()
                    # What is sure to be over soon is spared the call into Python for each batch.
                    frame = part.frame if len(portions) <= brief else context.stoppable(part)
                    results.add(0, context.collect(step(frame)))
                    seconds = max(time.monotonic() - began, 1e-6)
                    if context.settings.stealing_rows and partition.rereadable_from:
                        wanted = _SECONDS_PER_RUN[partition.rereadable_from]
                        brief = int(len(portions) * wanted / seconds)
        return Partition.of(results.take(like=step(partition.frame)), rows)


def _work(
    context: ExecutionContext,
    backlog: _Backlog,
    least: Callable[[], int],
    steal_from: Callable[[int], range],
) -> Iterator[range]:
    most = _FIRST_PORTIONS
    # Ranks 1, 2, 4... places on, so that requests grow with the logarithm of the job's size.
    distances = [1 << power for power in range((context.size - 1).bit_length())]
    while True:
        while portions := backlog.take(least(), most):
            yield portions
            most = PORTIONS_PER_RANK
        while distances and not (
            stolen := steal_from((context.rank + distances[0]) % context.size)
        ):
            del distances[0]
        if not distances:
            return
        backlog.refill(stolen)


def _as_message(portions: range) -> pl.DataFrame:
    return pl.DataFrame({"start": [portions.start], "stop": [portions.stop]})
