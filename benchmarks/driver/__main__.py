"""Time UDFs on ProcessEngine beside other ways, its start, and small queries under --driver."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import polars as pl

from benchmarks.arguments import count
from benchmarks.driver import small_queries
from benchmarks.driver.udf import SOURCES, WAYS
from benchmarks.folders import REPOSITORY
from benchmarks.peers.environments import ensure_environment
from benchmarks.peers.isolation import loopback_only
from benchmarks.tables import print_table

_FIRST_QUERY = """
import sys, time
import polars as pl
import polars_spmd as spmd
began = time.perf_counter()
with spmd.ProcessEngine(int(sys.argv[1])) as engine:
    assert pl.LazyFrame({"a": [1, 1]}).group_by("a").len().collect(engine=engine).height == 1
    print(time.perf_counter() - began)
"""


def _output_of(*command: object) -> Any:
    job = subprocess.run([*map(str, command)], cwd=REPOSITORY, stdout=subprocess.PIPE, check=True)
    return json.loads(job.stdout.splitlines()[-1]) if job.stdout else None


def _seconds_of(*command: object) -> float:
    began = time.perf_counter()
    _output_of(*command)
    return time.perf_counter() - began


def compare_udfs(path: Path, options: argparse.Namespace) -> None:
    ways = [each for each in WAYS if each != "Daft" or options.daft]
    times, digests = defaultdict[tuple[str, str], list[float]](list), set()
    with loopback_only() as isolated:
        for way in ways * options.rounds:
            python = [*isolated, ensure_environment("daft")] if way == "Daft" else [sys.executable]
            outcomes = _output_of(*python, "-m", "benchmarks.driver.udf", way, path, options.ranks)
            for source, (seconds, digest) in outcomes.items():
                times[way, source].append(seconds)
                digests.add(digest)
    if len(digests) != 1:
        sys.exit("The answers differ.")
    plain = {source: median(times["plain", source]) for source in SOURCES}
    print(f"A UDF of {plain['file'] / options.rows * 1e6:.0f} µs a row, on {options.rows} rows")
    rows = []
    for way in ways:
        own = {source: median(times[way, source]) for source in SOURCES}
        rows.append([way, *(f"{x:.2f}" for s in SOURCES for x in (own[s], plain[s] / own[s]))])
    print_table(["", "file, s", "speed-up", "frame, s", "speed-up"], rows)


def compare_starts(options: argparse.Namespace) -> None:
    importing, starting, whole = [], [], []
    for _ in range(3 * options.rounds):
        importing.append(_seconds_of(sys.executable, "-c", "import polars"))
        began = time.perf_counter()
        starting.append(_output_of(sys.executable, "-c", _FIRST_QUERY, options.ranks))
        whole.append(time.perf_counter() - began)
    named = {
        "python -c 'import polars'": importing,
        "ranks and a first query": starting,
        "that whole script": whole,
    }
    rows = [
        [k, f"{median(v):.3f}", f"{median(v) / median(importing):.2f}"] for k, v in named.items()
    ]
    print_table(["", "s", "ratio"], rows)


def compare_small_queries(path: Path, options: argparse.Namespace) -> None:
    script = [small_queries.__file__, path]
    driver = ["-m", "polars_spmd", "run", "--driver", "-n", options.ranks]
    times, answers = defaultdict[str, list[float]](list), set()
    for _ in range(3 * options.rounds):
        for name, flags in {"python": [], "--driver": driver}.items():
            seconds, totals = _output_of(sys.executable, *flags, *script)
            times[name].append(seconds)
            answers.add(tuple(totals))
    if len(answers) != 1:
        sys.exit("The answers differ.")
    plain = median(times["python"])
    rows = [[name, f"{median(t):.3f}", f"{median(t) / plain:.2f}"] for name, t in times.items()]
    print_table([f"{small_queries.QUERIES} small queries", "s", "ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.driver", description=__doc__)
    parts = ("udf", "start", "small")
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--ranks", type=count, default=2, help="default: 2")
    parser.add_argument("--rounds", type=count, default=5, help="turns of each way (default: 5)")
    parser.add_argument("--rows", type=count, default=50_000, help="default: 50000")
    parser.add_argument("--daft", action="store_true", help="install Daft, and time it as well")
    options = parser.parse_args()
    print(f"Polars {pl.__version__}, {options.ranks} ranks, medians of runs in turns")
    with tempfile.TemporaryDirectory() as folder:
        number, path = pl.int_range(options.rows), Path(folder, "texts.parquet")
        text = pl.format("review {} says that it was rather good", number)
        pl.select(id=number, text=text).write_parquet(path)
        if "udf" in options.only:
            compare_udfs(path, options)
        if "start" in options.only:
            compare_starts(options)
        if "small" in options.only:
            compare_small_queries(path, options)


if __name__ == "__main__":
    main()
