"""What the commit costs: writing TPC-H's lineitem by month, beside an earlier revision's time.

The earlier revision is given `sync_on_close="all"`, since the commit syncs every file too.
"""

import argparse
import io
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import polars as pl

import polars_spmd as spmd
from benchmarks.arguments import count, positive_number
from benchmarks.folders import KEPT, REPOSITORY
from benchmarks.tpch.data import ensure_dataset
from polars_spmd.engine.launcher.mpiexec import find_launcher

CASES = ("new folder", "over the last run")


def measure(source: str, target: str, side: str) -> None:
    """Runs on the ranks. Rank 0 prints the seconds of each case."""
    assert Path(spmd.__file__).is_relative_to(os.getcwd()), "the wrong revision was imported"
    rows = pl.scan_parquet(source)
    parts = pl.PartitionBy(target, key={"month": pl.col("l_shipdate").dt.truncate("1mo")})
    options = {"sync_on_close": "all"} if side == "baseline" else {}
    with spmd.SPMDEngine(fallback="raise", progress=False) as engine:
        rows.head(10_000).sink_parquet(f"{target}.warm", engine=engine)
        for _ in CASES:
            os.sync()
            engine.comm.barrier()
            began = time.perf_counter()
            rows.sink_parquet(parts, engine=engine, **options)
            engine.comm.barrier()
            if engine.rank == 0:
                print(time.perf_counter() - began)


def compare(baseline: str, scale: float, ranks: int, rounds: int) -> None:
    source = ensure_dataset(scale).path("lineitem")
    summary = pl.len(), pl.col("l_orderkey").hash().sum()
    expected = pl.scan_parquet(source).select(summary).collect()
    times: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=KEPT) as scratch:
        archive = subprocess.check_output(["git", "archive", baseline], cwd=REPOSITORY)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(f"{scratch}/baseline", filter="data")
        trees = {"baseline": f"{scratch}/baseline", "current": str(REPOSITORY)}
        for turn in range(rounds):
            for side in list(trees)[:: -1 if turn % 2 else 1]:
                worker = [__file__, "--worker", str(source), target := f"{scratch}/out", side]
                command = [*find_launcher().command(ranks), sys.executable, "-P", *worker]
                environment = os.environ | {"PYTHONPATH": trees[side]}
                output = subprocess.check_output(command, cwd=trees[side], env=environment)
                for case, seconds in zip(CASES, output.split(), strict=True):
                    times[case, side].append(float(seconds))
                if not pl.scan_parquet(target).select(summary).collect().equals(expected):
                    sys.exit(f"The {side} side has written other rows.")
                shutil.rmtree(target)

    print(f"lineitem by month, scale factor {scale:g}, {ranks} ranks, medians of {rounds} rounds")
    print(f"{'seconds':<20}{baseline:>10}{'current':>10}{'ratio':>8}")
    for case in CASES:
        before, now = (statistics.median(times[case, side]) for side in trees)
        print(f"{case:<20}{before:>10.2f}{now:>10.2f}{now / before:>8.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.writes", description=__doc__)
    parser.add_argument("--baseline", default="0200b7b", help="a revision (default: 0200b7b)")
    parser.add_argument("--scale", type=positive_number, default=1, help="default: 1")
    parser.add_argument("--ranks", type=count, default=2, help="default: 2")
    parser.add_argument("--rounds", type=count, default=5, help="turns of each side (default: 5)")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        measure(*options.worker)
    else:
        compare(options.baseline, options.scale, options.ranks, options.rounds)


if __name__ == "__main__":
    main()
