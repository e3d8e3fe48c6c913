"""Counts each rank's messages, bytes and buffers, on up to hundreds of thread ranks.

The engine and the protocol are the real ones. Nothing is timed, and no rank counts as late.
"""

import argparse
import contextlib
import math
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from unittest.mock import patch

import polars as pl

import polars_spmd as spmd
from benchmarks.arguments import count
from benchmarks.tables import mebibytes, print_table
from polars_spmd.collectives.bootstrap import launch
from polars_spmd.collectives.progress import thread
from polars_spmd.collectives.transports.threads import ThreadTransport
from polars_spmd.streaming.runtime.intake import Intake

MEMORY_LIMIT = 256 << 20
SHUFFLED_ROWS = 1 << 13


class Query(NamedTuple):
    # A rank's own. Making a table of them is not counted.
    rows: Callable[[spmd.SPMDEngine], pl.DataFrame]
    run: Callable[[spmd.SPMDEngine, pl.LazyFrame], None]


@dataclass
class Traffic:
    """By rank. `messages` and `bytes` are what it sent and received together."""

    messages: Counter[int] = field(default_factory=Counter)
    bytes: Counter[int] = field(default_factory=Counter)
    payload_received: Counter[int] = field(default_factory=Counter)


def _check_sum(engine: spmd.SPMDEngine, table: pl.LazyFrame) -> None:
    if table.select(pl.col("x").sum()).collect(engine=engine).item() != sum(range(engine.size)):
        raise AssertionError("The sum is wrong.")


def _rows_for_every_rank(engine: spmd.SPMDEngine) -> pl.DataFrame:
    rows = pl.select(key=pl.int_range(SHUFFLED_ROWS) * engine.size + engine.rank)
    return rows.with_columns(value=pl.col("key") * 0 + 1)


def _check_medians(engine: spmd.SPMDEngine, table: pl.LazyFrame) -> None:
    if _medians(engine, table) != SHUFFLED_ROWS * engine.size:
        raise AssertionError("The sum of the medians is wrong.")


def _medians(engine: spmd.SPMDEngine, table: pl.LazyFrame) -> object:
    """A median needs whole groups, so all rows are shuffled."""
    medians = table.group_by("key").agg(pl.col("value").median())
    return medians.select(pl.col("value").sum()).collect(engine=engine).item()


# One row from each rank to rank 0, and their sum back to all.
trivial = Query(lambda engine: pl.DataFrame({"x": [engine.rank]}), _check_sum)
shuffle = Query(_rows_for_every_rank, _check_medians)


def count_traffic(query: Query, ranks: int) -> Traffic:
    traffic = Traffic()
    _run(query, ranks, MEMORY_LIMIT, traffic)
    return traffic


def count_buffers(ranks: int, memory_limit: int, quiet_seconds: float = 1.0) -> int:
    """The bytes that pile up on a rank whose disk stalls while all ranks send it their rows.

    The table is twice the memory limit. The query is cancelled once nothing more moves.
    """
    zeros = pl.zeros(2 * memory_limit // 16 // ranks, pl.Int64, eager=True).rechunk()
    rows = pl.DataFrame({"key": zeros, "value": zeros})
    traffic = Traffic()

    def stall(intake: Intake) -> bool:
        moved = -1
        while moved != (moved := traffic.messages.total()):
            time.sleep(quiet_seconds)
        raise spmd.QueryCancelledError("All senders are waiting.")

    def run(engine: spmd.SPMDEngine, table: pl.LazyFrame) -> None:
        engine._runner.settings = replace(engine._runner.settings, always_spill=True)
        with contextlib.suppress(spmd.QueryCancelledError):
            _medians(engine, table)
            raise AssertionError("No rank needed its disk.")

    with patch.object(Intake, "_write_one", stall):
        _run(Query(lambda _: rows, run), ranks, memory_limit, traffic)
    return max(traffic.payload_received.values())


def _run(query: Query, ranks: int, memory_limit: int, traffic: Traffic) -> None:
    """Counts the query alone, without the engine's start and end."""
    send, lock, is_counting = ThreadTransport.send, threading.Lock(), False

    def counted(
        self: ThreadTransport, rank: int, header: bytes, parts: Sequence[bytes | memoryview]
    ) -> None:
        if is_counting:
            payload = sum(map(len, parts))
            with lock:
                traffic.payload_received[rank] += payload
                for end in (self.rank, rank):
                    traffic.messages[end] += 1
                    traffic.bytes[end] += len(header) + payload
        send(self, rank, header, parts)

    def switch() -> None:
        nonlocal is_counting
        is_counting = not is_counting

    def program(comm: spmd.Communicator) -> None:
        with spmd.SPMDEngine(comm, memory_limit=memory_limit, progress=False) as engine:
            try:
                table = engine.partitioned(query.rows(engine))
                together.wait()
                query.run(engine, table)
                together.wait()
            except BaseException:
                together.abort()
                raise

    together = threading.Barrier(ranks, switch)
    patient = replace(launch._settings, hold=math.inf, first_probe=math.inf)
    with (
        patch.object(ThreadTransport, "send", counted),
        patch.object(launch, "_settings", patient),
        # Or hundreds of progress threads would spend the processor on their clocks.
        patch.object(thread, "TICK", 0.25),
    ):
        spmd.run_threads(program, ranks, timeout=None)


def _figures(traffic: Traffic) -> list[str]:
    messages, sizes = traffic.messages.values(), [n / 1024 for n in traffic.bytes.values()]
    return [
        *(f"{summary(messages):.0f}" for summary in (max, statistics.mean)),
        *(f"{summary(sizes):.1f}" for summary in (max, statistics.mean)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--ranks", type=count, nargs="+", default=[4, 16, 64, 256])
    sizes = parser.parse_args().ranks
    if min(sizes) < 2:
        parser.error("a single rank sends nothing")
    # Each thread that waits for the interpreter lock wakes this often, and there are hundreds.
    sys.setswitchinterval(1.0)
    for name, query in {"trivial": trivial, "shuffle": shuffle}.items():
        header = [name, "most messages", "mean", "most KiB", "mean"]
        print_table(header, [[f"{n} ranks", *_figures(count_traffic(query, n))] for n in sizes])
    print_table(
        ["stalled disk", f"MiB in buffers, with a limit of {mebibytes(MEMORY_LIMIT)}"],
        [[f"{n} ranks", mebibytes(count_buffers(n, MEMORY_LIMIT), 1)] for n in sizes],
    )


if __name__ == "__main__":
    main()
