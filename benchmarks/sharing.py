"""Time a short query of higher priority beside many long ones, and a PageRank loop on execute."""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from polars import col
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from benchmarks.arguments import count, positive_number
from benchmarks.ranks import Ranks
from benchmarks.sides import Runner
from benchmarks.tables import print_table

_DAMPING = 0.85
_EDGES_PER_NODE = 10
_SECONDS_BETWEEN_SHORT = 0.5


def write_edges(path: Path, edges: int) -> None:
    random, nodes = np.random.default_rng(0), max(1, edges // _EDGES_PER_NODE)
    ends = {name: random.integers(nodes, size=edges) for name in ("src", "dst")}
    pl.DataFrame(ends).write_parquet(path, row_group_size=1 << 17)


def _long_queries(path: Path, copies: int) -> list[pl.LazyFrame]:
    edges = pl.scan_parquet(path)
    many = pl.concat([edges] * copies)
    return [
        many.group_by(col("src") % 50_000).agg(col("dst").sum()).select(col("dst").max()),
        many.select((col("src").sin() + col("dst").cos() > 1).sum()),
        edges.join(edges.filter(col("dst") % 10 == 0), on="src").select(col("dst_right").sum()),
        edges.head(4_000_000).sort("dst", "src").select(col("src").diff().abs().sum()),
    ]


def _short_query(path: Path) -> pl.LazyFrame:
    rows = pl.scan_parquet(path).head(1_000_000)
    return rows.group_by(col("dst") % 100).agg(col("src").max()).sort("dst")


def time_priorities(
    runner: Runner, path: Path, queued: int, turns: int
) -> tuple[dict[str, list[float]], list[pl.DataFrame]]:
    """The seconds of each kind of run, and the long queries' answers and then the short one's."""
    engine, long = runner.engine, _long_queries(path, 4)

    def timed(query: pl.LazyFrame, priority: int = 0) -> float:
        runner.barrier()
        began = time.monotonic()
        answers.append(query.collect(engine=engine.with_options(priority=priority)))
        return time.monotonic() - began

    answers: list[pl.DataFrame] = []
    timed(_short_query(path))
    seconds = {"long, idle": [*map(timed, long)]}
    seconds["short, idle"] = [timed(_short_query(path)) for _ in range(turns)]
    batch = [long[at % len(long)].collect(engine=engine, background=True) for at in range(queued)]
    busy = seconds["short, higher priority"] = []
    for _ in range(turns):
        time.sleep(_SECONDS_BETWEEN_SHORT)
        busy.append(timed(_short_query(path), priority=1))
    seconds["unfinished at the end"] = [engine.queries().height]
    seconds["short, same priority"] = [timed(_short_query(path))]
    return seconds, [*(each.fetch_blocking() for each in batch), answers[0], *answers[5:]]


def report_priorities(ranks: Ranks, path: Path, queued: int, turns: int) -> None:
    (seconds, answers), *_ = ranks.call(time_priorities, [path, queued, turns])
    long, short = pl.collect_all(_long_queries(path, 4), engine="streaming"), _short_query(path)
    expected = [long[at % len(long)] for at in range(queued)]
    expected += [short.collect()] * (len(answers) - queued)
    for answer, right in zip(answers, expected, strict=True):
        assert_frame_equal(answer, right)
    (unfinished,) = seconds.pop("unfinished at the end")
    idle = statistics.median(seconds["short, idle"])
    rows = [
        [
            name,
            f"{(middle := statistics.median(each)):.3f}",
            f"{max(each):.3f}",
            f"{middle / idle:.1f}",
        ]
        for name, each in seconds.items()
    ]
    print(f"\nBeside {queued} long queries, {unfinished} of them unfinished after the last turn")
    print_table(["query", "median, s", "most, s", "over the short one's idle time"], rows)


def _weighted(edges: pl.LazyFrame) -> pl.LazyFrame:
    return edges.with_columns(weight=1 / pl.len().over("src"))


def _first_scores(edges: pl.LazyFrame) -> pl.LazyFrame:
    return edges.select(node="src").unique().with_columns(score=1.0)


def _shares(edges: pl.LazyFrame, scores: pl.LazyFrame) -> pl.LazyFrame:
    joined = edges.join(scores, left_on="src", right_on="node")
    return joined.select(node="dst", score=col("score") * col("weight"))


def _summed(shares: pl.LazyFrame) -> pl.LazyFrame:
    return shares.group_by("node").agg(col("score").sum())


def _damped(sums: pl.LazyFrame) -> pl.LazyFrame:
    return sums.with_columns(1 - _DAMPING + _DAMPING * col("score"))


def with_execute(engine: spmd.SPMDEngine, own: pl.DataFrame) -> Iterator[pl.LazyFrame]:
    by_source = spmd.repartition(engine.partitioned(own), "src")
    edges = _weighted(by_source).execute(engine=engine).lazy()
    scores = _first_scores(edges).execute(engine=engine).lazy()
    while True:
        yield (scores := _damped(_summed(_shares(edges, scores))).execute(engine=engine).lazy())


def by_hand(engine: spmd.SPMDEngine, own: pl.DataFrame, sums_first: bool) -> Iterator[pl.DataFrame]:
    edges = _weighted(engine.comm.shuffle(own, "src").lazy()).collect(engine="streaming").lazy()
    scores = _first_scores(edges).collect(engine="streaming")
    while True:
        shares = _shares(edges, scores.lazy())
        local = (_summed(shares) if sums_first else shares).collect(engine="streaming")
        arrived = engine.comm.shuffle(local, "node")
        yield (scores := _damped(_summed(arrived.lazy())).collect(engine="streaming"))


LOOPS = {
    "by hand, sums before the shuffle": partial(by_hand, sums_first=True),
    "by hand, sums after it": partial(by_hand, sums_first=False),
    "execute": with_execute,
}


def time_pagerank(
    runner: Runner, path: Path, iterations: int
) -> tuple[dict[str, list[tuple[float, float, int]]], int]:
    """Each iteration's CPU time, time and bytes sent; and the rows sent to place or join them."""
    engine = runner.engine
    own, costs, scores = engine.collect_local(pl.scan_parquet(path)), {}, {}
    loops = {name: loop(engine, own) for name, loop in LOOPS.items()}
    # In turns, since the machine's speed drifts within one loop. The first includes the set-up.
    for _ in range(iterations):
        for name, loop in loops.items():
            scores[name], cost = runner.measured(partial(next, loop))
            costs.setdefault(name, []).append((cost.cpu_seconds, cost.seconds, cost.bytes_sent))
    answer = scores.pop("execute").sort("node").collect(engine=engine)
    for other in scores.values():
        assert_frame_equal(answer, pl.concat(engine.comm.allgather(other)).sort("node"))
    placing = col("description").str.contains("^(shuffle|all-gather): (rows by src|left|right)")
    return costs, engine.profiles().filter(placing)["sent_rows"].sum()


def report_pagerank(ranks: Ranks, path: Path, edges: int, iterations: int) -> None:
    by_rank, (moved, *_) = zip(*ranks.call(time_pagerank, [path, iterations]), strict=True)
    cpu, rows = {}, []
    for name in LOOPS:
        costs = np.array([each[name] for each in by_rank])  # By rank, iteration and measure.
        cpu[name], _, sent = costs.sum(axis=(0, 1))
        seconds = costs[:, :, 1].max(axis=0).sum()
        rows.append([name, f"{cpu[name]:.1f}", f"{seconds:.1f}", f"{sent / (1 << 20):.0f}"])
    best = min(seconds for name, seconds in cpu.items() if name != "execute")
    print(f"\n{iterations} PageRank iterations on {edges:,} edges")
    header = ["loop", "CPU, s", "time, s", "sent, MiB", "CPU over the best by hand"]
    print_table(header, [[*row, f"{cpu[row[0]] / best:.2f}"] for row in rows])
    print(f"Rows of edges or scores that execute sent to place or join them: {moved:,}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharing", description=__doc__)
    add, parts = parser.add_argument, ["priorities", "pagerank"]
    add("--parts", choices=parts, nargs="+", default=parts)
    add("--scale", type=positive_number, default=10, help="millions of edges (default: 10)")
    add("--ranks", type=count, default=2, help="MPI ranks (default: 2)")
    add("--queued", type=count, default=80, help="long queries (default: 80)")
    add("--turns", type=count, default=21, help="runs of the short query (default: 21)")
    add("--iterations", type=count, default=50, help="of PageRank, up to 95 (default: 50)")
    add("--memory-limit", default="3GiB", help="the engine's memory_limit (default: 3GiB)")
    options = parser.parse_args()

    ranks, edges = Ranks(options.ranks, 1800, options.memory_limit), int(options.scale * 1e6)
    print(f"{ranks.count} MPI rank(s), Polars {pl.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        write_edges(path := Path(folder, "edges.parquet"), edges)
        if "priorities" in options.parts:
            report_priorities(ranks, path, options.queued, options.turns)
        if "pagerank" in options.parts:
            report_pagerank(ranks, path, edges, options.iterations)
    return 0


if __name__ == "__main__":
    sys.exit(main())
