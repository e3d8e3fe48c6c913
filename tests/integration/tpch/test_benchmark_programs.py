"""Each benchmark runs to its end on tiny data. Nothing here depends on how long that takes."""

import sys

import polars as pl
import pytest

from benchmarks import batches, memory, scaling, sharing, shuffle
from benchmarks.harness.command import both_sides, comparison_parser
from benchmarks.harness.comparison import compare
from benchmarks.harness.job import Contender
from benchmarks.harness.report import print_report
from benchmarks.ranks import Ranks
from benchmarks.skew import data as skew_data
from benchmarks.skew import hot_key, slow_rank
from benchmarks.suites.answers import check_answers
from benchmarks.suites.catalog import SUITES

pytestmark = pytest.mark.timeout(120)

TWO_RANKS = Ranks(2, timeout=90, memory_limit="1GiB")

# Each query's name says what this contender does with it, unless it stands in for plain Polars.
ERRATIC = """
import os, time
from benchmarks.harness.outcomes import Answer, Cost
from benchmarks.harness.serving import serve, worker_options

def run(name, folder):
    if options.side == "plain" or name == "right":
        return Answer("right", Cost(0, 2 if options.side == "plain" else 6, threads=1))
    if name == "wrong":
        return Answer("wrong", Cost(0, 1, threads=1))
    if name == "crashes":
        os._exit(3)
    if name == "hangs":
        time.sleep(60)
    raise ValueError

assert os.getpgrp() == os.getpid(), "a signal to this job's group would reach the benchmark"
options = worker_options()
serve(options, run)
"""


def test_large_results(tmp_path):
    suite = SUITES["large_results"]
    folder = suite.ensure_data(0.005, tmp_path)
    options = comparison_parser("", None).parse_args(["--check-only"])
    sides = both_sides(options, ["benchmarks.suites.worker", suite.name], folder, check_answers)

    results = compare([*suite.queries], sides, timeout=60, sample_heaps=True)

    for name, result in results.items():
        assert result.problems == {}, name
        assert result.expected.rows > 0
        assert result.measured["spmd"].bytes_sent > result.measured["plain"].bytes_sent == 0
    if sys.platform == "linux":
        first = results["groups"].measured["spmd"]
        assert first.heap > first.largest_heap > 0


@pytest.mark.parametrize("name", ["groups_and_joins", "clicks", "features"])
def test_a_suite_s_queries_fit_its_data(name, tmp_path):
    tables = SUITES[name].open(SUITES[name].ensure_data(0.001, tmp_path))
    for query in SUITES[name].queries.values():
        query.build(tables).collect_schema()


def test_scaling(dataset, capsys):
    arguments = "--ranks 1 2 --rounds 2 --queries q06 --warm-up 0"
    times = scaling.measure(dataset, scaling.parse_options(arguments.split()))
    scaling.report(times)

    assert times.select("ranks", "round").rows() == [(1, 1), (1, 2), (2, 1), (2, 2)]
    assert times["cpu_seconds"].min() > 0
    assert "(q06)" in capsys.readouterr().out


@pytest.mark.parametrize("stays", [False, True])
def test_a_peer_s_troubles_are_reported_and_left_out_of_its_mean(stays, capsys):
    def check(values, expected):
        assert values == [expected]

    command = [sys.executable, "-c", ERRATIC, "--data=.", "--scale=1"]
    contenders = [Contender(name, "", command, check, 1, stays=stays) for name in ("plain", "peer")]

    results = compare(["wrong", "raises", "crashes", "hangs", "right"], contenders, timeout=2)
    print_report("", results, contenders, check_only=False)

    kinds = [problem.kind for result in results.values() for problem in result.problems.values()]
    assert kinds == ["WRONG", "FAILED", "FAILED", "TIMEOUT"]
    assert all(result.is_sound for result in results.values())
    assert "peer / plain: geometric mean 3.00 over 1 " in capsys.readouterr().out


def test_shuffle():
    seen = TWO_RANKS.call(shuffle.measure, [1000, 1])
    first, second = (rank["strings"] for rank in seen)

    shuffle.check_shuffle([first, second])
    with pytest.raises(AssertionError, match="different ranks"):
        shuffle.check_shuffle([first, first, second, second])
    with pytest.raises(AssertionError, match=r"rows, not|values differ"):
        shuffle.check_shuffle([first])


def test_memory(dataset, tmp_path):
    output, expected = tmp_path / "parts.parquet", memory.expected_digest(dataset, "join_and_sort")
    assert memory.measure(TWO_RANKS, dataset, "join_and_sort", output).spilled == 0
    memory.check_output(output, expected, is_sorted=True)

    first, *_, last = sorted(output.iterdir())
    rows = pl.read_parquet(first)
    rows.with_columns(pl.col("o_comment").reverse()).write_parquet(first)
    with pytest.raises(AssertionError, match="values differ"):
        memory.check_output(output, expected, is_sorted=True)

    first.unlink()
    rows.write_parquet(last.with_stem("later"))
    with pytest.raises(AssertionError, match="not sorted"):
        memory.check_output(output, expected, is_sorted=True)


def test_batches(tmp_path):
    epoch = batches.on_ranks(TWO_RANKS, batches.ensure_table(1000, tmp_path), batches.SHUFFLED, 64)
    assert (epoch.rows, epoch.id_sum, epoch.spilled) == (1000, sum(range(1000)), 0)


def test_hot_key(tmp_path, monkeypatch, capsys):
    folder = skew_data.ensure_data(0.005, tmp_path)
    # Only in this process, which computes the answers to match.
    monkeypatch.setitem(hot_key.QUERIES, "join_left", hot_key.QUERIES["join_full"])

    assert not hot_key.report(TWO_RANKS, folder, [*hot_key.QUERIES])
    wrong = [line for line in capsys.readouterr().out.splitlines() if "WRONG" in line]
    assert [line.split()[0] for line in wrong] == ["join_left"]


def test_slow_rank(tmp_path):
    folder = skew_data.ensure_data(0.005, tmp_path)
    assert slow_rank.report(TWO_RANKS, folder, ["slow_groups"], even_seconds=0.001)


def test_sharing(tmp_path, capsys):
    sharing.write_edges(path := tmp_path / "edges.parquet", 40_000)
    sharing.report_priorities(TWO_RANKS, path, queued=4, turns=1)
    sharing.report_pagerank(TWO_RANKS, path, 40_000, iterations=3)
    report = capsys.readouterr().out
    assert "short, higher priority" in report
    # About half of the edges change their rank, once.
    assert 19_000 < int(report.split()[-1].replace(",", "")) < 30_000
