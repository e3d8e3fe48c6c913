"""What checkpoints cost a job that does not fail: two engines on the same ranks take turns."""

import argparse
import hashlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from benchmarks.arguments import count, positive_number
from benchmarks.folders import fill_page_cache
from benchmarks.sides import launch
from benchmarks.tpch.data import Dataset, ensure_dataset
from benchmarks.tpch.queries import QUERIES

Work = Callable[[spmd.SPMDEngine], pl.DataFrame | None]

_UDF_ROWS = 500_000


def stretched(text: str) -> str:
    """Some microseconds of Python, for 64 bytes of output."""
    value = text.encode()
    for _ in range(64):
        value = hashlib.sha256(value).digest()
    return value.hex()


def smoothed(values: pl.Series) -> pl.Series:
    result = values.cast(pl.Float64).to_numpy()
    for _ in range(100):
        result = np.sin(result)
    return pl.Series(result)


def udf_jobs(dataset: Dataset, folder: Path) -> dict[str, Work]:
    def orders() -> pl.LazyFrame:
        return dataset.scan().orders.filter(pl.col("o_orderkey") <= 4 * _UDF_ROWS)

    hashed = pl.col("o_comment").map_elements(stretched, pl.String)
    lengths = pl.col("o_comment").map_elements(len, pl.Int64)
    waves = pl.col("o_totalprice").map_batches(smoothed, pl.Float64, is_elementwise=True)
    output = folder / "output.parquet"
    return {
        "hashes by row, to a file": lambda e: (
            orders().with_columns(hashed).sink_parquet(output, engine=e)
        ),
        "hashes by row, then a shuffle": lambda e: (
            orders()
            .with_columns(hashed)
            .group_by("o_custkey")
            .agg(pl.max("o_comment"))
            .sort("o_custkey")
            .collect(engine=e)
        ),
        "NumPy on batches": lambda e: dataset.scan().orders.select(waves.max()).collect(engine=e),
        "len of each row": lambda e: dataset.scan().orders.select(lengths.sum()).collect(engine=e),
    }


def medians(work: Work, engines: list[spmd.SPMDEngine], rounds: int) -> list[float]:
    """Each engine's seconds, after one untimed run. They must give one answer."""
    times, expected = {engine: list[float]() for engine in engines}, work(engines[0])
    for turn in range(rounds):
        for engine in engines[:: -1 if turn % 2 else 1]:
            engine.comm.barrier()
            began = time.monotonic()
            answer = work(engine)
            engine.comm.barrier()
            times[engine].append(time.monotonic() - began)
            if answer is not None and expected is not None:
                assert_frame_equal(answer, expected, check_row_order=False)
    return [statistics.median(each) for each in times.values()]


def measure(dataset: Dataset, folder: Path, rounds: int) -> None:
    """Runs on the ranks."""
    options = {"fallback": "raise", "progress": False}
    saved = folder / "checkpoints"
    with (
        spmd.SPMDEngine(**options) as plain,
        spmd.SPMDEngine(checkpoint_dir=saved, **options) as own,
    ):
        seen: set[Path] = set()

        def show(name: str, without: float, with_: float) -> None:
            new = set(saved.rglob("*.arrow")) - seen
            seen.update(new)
            size = sum(each.stat().st_size for each in new) / 2**20 / rounds
            if plain.rank == 0:
                print(f"{name:<30}{without:>9.2f}{with_:>9.2f}{with_ / without:>8.3f}{size:>12.1f}")

        if plain.rank == 0:
            print(f"{'seconds':<30}{'without':>9}{'with':>9}{'ratio':>8}{'MiB saved':>12}")
        queries = [
            medians(lambda e, q=query: q(dataset.scan()).collect(engine=e), [plain, own], rounds)
            for query in QUERIES.values()
        ]
        sides = list(zip(*queries, strict=True))
        show("TPC-H, total", *map(sum, sides))
        show("TPC-H, geometric mean", *map(statistics.geometric_mean, sides))
        for name, work in udf_jobs(dataset, folder).items():
            show(name, *medians(work, [plain, own], rounds))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoints", description=__doc__)
    add = parser.add_argument
    add("--scale", type=positive_number, default=1, help="scale factor (default: 1)")
    add("--ranks", type=count, default=2, help="MPI ranks (default: 2)")
    add("--rounds", type=count, default=7, help="turns of each engine (default: 7)")
    add("--worker", nargs=2, type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        data, folder = options.worker
        measure(Dataset(data, options.scale), folder, options.rounds)
        return 0
    fill_page_cache(data := ensure_dataset(options.scale).folder)
    print(f"Scale factor {options.scale:g}, Polars {pl.__version__}, ranks: {options.ranks}")
    with tempfile.TemporaryDirectory(dir=data.parent) as folder:
        arguments = [*sys.argv[1:], "--worker", str(data), folder]
        return launch("spmd", options.ranks, "benchmarks.checkpoints", arguments)


if __name__ == "__main__":
    sys.exit(main())
