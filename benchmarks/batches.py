"""Time an epoch of `local_batches` beside Ray Data, on a table beyond the ranks' memory limit."""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from benchmarks.arguments import count, positive_number
from benchmarks.folders import KEPT, ensure_folder, fill_page_cache
from benchmarks.heap import HeapLog
from benchmarks.peers.environments import ensure_environment, locked_version
from benchmarks.peers.isolation import loopback_only
from benchmarks.ranks import Ranks
from benchmarks.sides import Runner, run_job
from benchmarks.tables import mebibytes, print_table
from polars_spmd.common.sizes import parse_size

_FEATURES = 16
ROW_BYTES = 8 + 8 + 4 * _FEATURES
_FILES = 16
_ROW_GROUP = 1 << 16
_WARM_UP_ROWS = 100_000

SHUFFLED, IN_ORDER = "local_batches, shuffled", "local_batches, in order"
SLOW_READER = "collect_batches, read at the end"


class Epoch(NamedTuple):
    """One pass of all ranks. The heap is the largest rank's peak, and `spilled` their sum."""

    seconds: float
    first_batch: float
    rows: int
    id_sum: int
    heap: int = 0
    spilled: int = 0


def ensure_table(rows: int, parent: Path) -> Path:
    def fill(folder: Path) -> None:
        random = np.random.default_rng(0)
        for number in range(_FILES):
            ids = np.arange(rows * number // _FILES, rows * (number + 1) // _FILES)
            features = {f"x{at}": random.random(len(ids), np.float32) for at in range(_FEATURES)}
            part = pl.DataFrame(
                {"id": ids, "label": random.integers(10, size=len(ids)), **features}
            )
            part.write_parquet(folder / f"{number:02}.parquet", row_group_size=_ROW_GROUP)

    return ensure_folder(parent / f"rows-{rows}", fill)


def read_epoch(runner: Runner, folder: Path, way: str, batch_size: int) -> tuple[int, float, Epoch]:
    """Runs on each rank. Gives its process and the start, and its own part."""
    engine, table = runner.engine, pl.scan_parquet(folder)

    def batches(rows: pl.LazyFrame) -> Iterable[pl.DataFrame]:
        if way != SLOW_READER:
            return engine.local_batches(rows, batch_size, shuffle=way == SHUFFLED, seed=0)
        reader = rows.collect_batches(engine=engine)
        while not engine.queries().is_empty():
            time.sleep(0.01)
        return reader

    def read(rows: pl.LazyFrame) -> tuple[float, int, int]:
        first, height, total = 0.0, 0, 0
        for batch in batches(rows):
            first = first or time.monotonic()
            height, total = height + len(batch), total + int(batch["id"].to_numpy().sum())
        return first, height, total

    read(table.head(_WARM_UP_ROWS))
    before = engine._runner.pool.statistics().spilled
    (first, *sums), cost = runner.measured(lambda: read(table))
    spilled = engine._runner.pool.statistics().spilled - before
    return os.getpid(), cost.start, Epoch(cost.seconds, first - cost.start, *sums, 0, spilled)


def on_ranks(ranks: Ranks, folder: Path, way: str, batch_size: int) -> Epoch:
    """In a job of its own, whose heap no earlier query has grown."""
    heaps = HeapLog()
    parts = ranks.call(read_epoch, [folder, way, batch_size], heaps)
    peaks = [heaps.peak(at, at + e.seconds).by_process.get(process, 0) for process, at, e in parts]
    seconds, first, rows, ids, _, spilled = zip(*(each for *_, each in parts), strict=True)
    copies = ranks.count if way == SLOW_READER else 1
    sums = sum(rows) // copies, sum(ids) // copies
    return Epoch(max(seconds), max(first), *sums, max(peaks), sum(spilled))


def on_ray_data(options: argparse.Namespace, folder: Path, rows: int) -> dict[str, Epoch]:
    program = [str(ensure_environment("ray_data")), "-m", "benchmarks.peers.on_ray_data"]
    program += [f"--workers={options.ranks}", f"--batch-size={options.batch_size}"]
    program += [f"--table-bytes={rows * ROW_BYTES}", f"--buffer-rows={options.buffer_rows}"]
    with tempfile.TemporaryDirectory() as scratch, loopback_only() as isolated:
        output = Path(scratch, "epochs.json")
        if status := run_job([*isolated, *program, str(folder), str(output)]):
            sys.exit(f"Ray Data ended with status {status}; see above.")
        epochs = json.loads(output.read_text())
    return {f"Ray Data, {name}": Epoch(*each) for name, each in epochs.items()}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.batches", description=__doc__)
    add = parser.add_argument
    add("--ranks", type=count, default=2, help="MPI ranks, and Ray Data's readers (default: 2)")
    add("--memory-limit", default="64MiB", help="each rank's (default: 64MiB)")
    add("--times", type=positive_number, default=10, help="the table over all limits (default: 10)")
    add("--batch-size", type=count, default=4096, help="(default: 4096)")
    add("--buffer-rows", type=count, default=100_000, help="Ray Data's (default: 100000)")
    add("--without-ray", action="store_true", help="leave out Ray Data")
    add("--rounds", type=count, default=1, help="the median one is shown (default: 1)")
    add("--timeout", type=positive_number, default=600, help="seconds (default: 600)")
    options = parser.parse_args()
    if not (limit := parse_size(options.memory_limit)):
        parser.error("--memory-limit must be a size, such as 1GiB")
    # In equal shares, since Ray Data would leave out the rest.
    rows = int(options.times * limit / ROW_BYTES) * options.ranks
    folder = ensure_table(rows, KEPT / "batches")
    fill_page_cache(folder)
    ranks, rounds = Ranks(options.ranks, options.timeout, options.memory_limit), []
    for _ in range(options.rounds):
        ways = SHUFFLED, IN_ORDER, SLOW_READER
        epochs = {way: on_ranks(ranks, folder, way, options.batch_size) for way in ways}
        for way, each in epochs.items():
            if (each.rows, each.id_sum) != (rows, rows * (rows - 1) // 2):
                print(f"WRONG: {way} gives other rows than the table's")
                return 1
        rounds.append(epochs | ({} if options.without_ray else on_ray_data(options, folder, rows)))

    medians = {way: sorted(each[way] for each in rounds)[len(rounds) // 2] for way in rounds[0]}
    print(
        f"{rows:,} rows of {ROW_BYTES} bytes in batches of {options.batch_size}, {options.ranks} "
        f"ranks, memory_limit {options.memory_limit}, Polars {pl.__version__}, "
        f"Ray {locked_version('ray_data')}\n"
    )
    header = ["", "time, s", "ratio", "first batch, s", "million rows/s", "heap, MiB"]
    print_table(
        [*header, "spilled, MiB"],
        [
            [
                way,
                f"{each.seconds:.2f}",
                f"{each.seconds / medians[SHUFFLED].seconds:.2f}",
                f"{each.first_batch:.2f}",
                f"{each.rows / each.seconds / 1e6:.2f}",
                *(mebibytes(size) if each.heap else "" for size in (each.heap, each.spilled)),
            ]
            for way, each in medians.items()
        ],
    )
    print("\nHeaps are the largest rank's peak RssAnon. This engine's rows are right.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
