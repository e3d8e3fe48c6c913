"""Latency, bandwidth and idle cost of the collectives.

mpirun -n 2 python -m benchmarks.collectives
"""

import statistics
import time
from collections.abc import Callable

import polars as pl

import polars_spmd as spmd
from polars_spmd.collectives.api.query_scope import open_query_scope
from polars_spmd.collectives.protocol.ids import Signature

ROWS = 8_000_000


def query(comm: spmd.Communicator, frames: list[pl.DataFrame], destinations: list[int]) -> None:
    """What a query with one exchange asks of this layer."""
    scope = open_query_scope(comm, lambda: None)
    scope.enter(Signature("query"), None)
    exchange = scope.exchange(0, lambda source, frame: None)
    for frame in frames:
        exchange.send(frame, destinations)
    exchange.finish()
    scope.finish(None)


def median_seconds(comm: spmd.Communicator, action: Callable[[], object], runs: int) -> float:
    comm.barrier()
    seconds = []
    for _ in range(runs):
        started = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def share_of_a_core(action: Callable[[], object]) -> float:
    wall, cpu = time.perf_counter(), time.process_time()
    action()
    return (time.process_time() - cpu) / (time.perf_counter() - wall)


def measure(comm: spmd.Communicator) -> None:
    everyone, neighbour = list(range(comm.size)), [(comm.rank + 1) % comm.size]
    tiny = [pl.DataFrame({"a": [1]})]
    numbers = pl.select(a=pl.int_range(ROWS), b=pl.int_range(ROWS) / 3)
    strings = numbers.head(ROWS // 2).select(pl.format("customer number {}", "a"))

    def report(label: str, text: str) -> None:
        if comm.rank == 0:
            print(f"{label:<44}{text:>12}", flush=True)

    for label, action in [
        ("barrier", comm.barrier),
        ("all-gather of a small value", lambda: comm.allgather(comm.rank)),
        ("query with one small exchange", lambda: query(comm, tiny, everyone)),
    ]:
        report(label, f"{median_seconds(comm, action, 1000) * 1e3:.2f} ms")

    for label, size, action in [
        (
            "exchange, numbers",
            numbers,
            lambda: query(comm, [*numbers.iter_slices(10**5)], neighbour),
        ),
        (
            "exchange, strings",
            strings,
            lambda: query(comm, [*strings.iter_slices(10**5)], neighbour),
        ),
        ("shuffle by an integer key", numbers, lambda: comm.shuffle(numbers, "a")),
    ]:
        rate = comm.size * size.estimated_size() / median_seconds(comm, action, 7)
        report(f"{label}, all ranks together", f"{rate / 1e9:.1f} GB/s")

    def wait_for_a_late_rank() -> None:
        time.sleep(2 * (comm.rank > 0 or comm.size == 1))
        comm.barrier()

    report("processor use while idle", f"{share_of_a_core(lambda: time.sleep(2)):.1%}")
    report("processor use while waiting for a rank", f"{share_of_a_core(wait_for_a_late_rank):.1%}")


if __name__ == "__main__":
    measure(spmd.world())
