"""`polars-spmd run --driver`: the script's output does not depend on where its queries ran."""

import sys
from pathlib import Path

import polars as pl
import pytest

from tests.engine.cli.support import polars_spmd, write_script
from tests.support.mpi_launch import run_command

PIPELINE = Path(__file__).with_name("pipeline.py")


def under_driver(*arguments):
    return polars_spmd("run", "--driver", "-n", "2", *arguments, timeout=100)


def places(profile):
    """For each query, in order."""
    queries = pl.read_csv(profile).group_by("query", maintain_order=True)
    ranks = queries.agg(pl.col("rank").null_count() == 0)["rank"]
    return ["ranks" if each else "driver" for each in ranks]


def test_a_pipeline_gives_the_same_output_and_sends_what_gains(tmp_path):
    plain = run_command([sys.executable, PIPELINE, tmp_path, "-n", "x"])
    profile = tmp_path / "profile.csv"
    job = under_driver("--profile", profile, "--explain", PIPELINE, tmp_path, "-n", "x")
    assert (job.stdout, job.returncode) == (plain.stdout, 0), job.stderr
    assert places(profile) == ["ranks", "driver", "ranks", "ranks"]
    reason = "the whole query on the driver: it takes less time there than it would take to send it"
    assert job.stderr.count(reason) == pl.read_csv(profile)["description"].eq(reason).sum() == 1
    assert job.stderr.count("result to the driver") == 3
    assert "Warning" not in job.stderr


def test_map_partitions_and_from_map_always_run_on_the_ranks(tmp_path):
    source = """
        import os, polars as pl, polars_spmd as spmd
        size = lambda df, comm: pl.DataFrame({"a": [comm.size]})
        sizes = spmd.map_partitions(pl.LazyFrame({"a": [1]}), size, schema={"a": int})
        print(sizes.collect().rows())
        process = lambda _: pl.DataFrame({"a": [os.getpid()]})
        print(spmd.from_map(process, [0, 1], schema={"a": int}).collect().n_unique())
    """
    assert under_driver(write_script(tmp_path, source)).stdout == "[(2,), (2,)]\n2\n"


AWKWARD = """
    import asyncio, io, multiprocessing, os, sqlite3, sys, threading, numpy as np, polars as pl
    import helpers, pickle, tempfile, warnings
    rows, a = pl.LazyFrame({"a": range(50)}), pl.col("a")
    def show(function):
        print(rows.select(a.map_elements(function, pl.Int64).sum()).collect().item())

    lock, seen, counts = threading.Lock(), [], np.zeros(1, int)
    show(lambda x: int(lock.locked()) + x)
    show(lambda x: seen.append(x) or x)
    show(lambda x: np.add.at(counts, 0, 1) or x)
    show(helpers.from_database)
    print(sorted(seen), counts)
    show(lambda x: int(hash(str(x)) == {each: hash(str(each)) for each in range(50)}[x]))
    hashes = [hash(str(each)) for each in range(50)]
    show(lambda x: int(hash(str(x)) == hashes[x]))
    print(pl.LazyFrame({"a": pl.Series([object()], dtype=pl.Object)}).collect().dtypes)

    with pl.Config(tbl_rows=2):
        print(rows.describe(), pl.collect_all([rows, rows.sum()]), rows.explain())
    print(list(rows.collect_batches(chunk_size=50)), rows.execute().lazy().collect(engine="cpu"))
    async def later(): return await rows.sum().collect_async()
    print(asyncio.run(later()), pl.sql("SELECT MAX(a) FROM rows", eager=True))
    rows.sink_csv(text := io.StringIO())
    rows.sink_batches(lambda batch: print(batch.height), chunk_size=50)
    rows.sink_ipc(f"{sys.argv[1]}/out", lazy=True).collect()
    print(len(text.getvalue()), pl.read_ipc(f"{sys.argv[1]}/out").height)
    with tempfile.NamedTemporaryFile() as file:
        rows.sink_csv(file.name)
        print(len(file.read()))
    class Unit: pass
    unit = pickle.dumps(Unit())
    show(lambda x: len(type(pickle.loads(unit)).__name__))
    warnings.simplefilter("error")
    pl.set_random_seed(1)
    print(rows.select(a.sample(3)).collect(), flush=True)
    if not (child := os.fork()):
        os._exit(0) if pl.__version__ < "2" else sys.exit(0)  # Polars 1 hangs in a fork's exit.
    os.waitpid(child, 0)
    try:
        rows.select("missing").collect()
    except pl.exceptions.ColumnNotFoundError as error:
        print(error)
    sys.exit(7)
"""
HELPERS = """
import sqlite3
print("helpers")
DATABASE = sqlite3.connect(":memory:", check_same_thread=False)
def from_database(x): return DATABASE.execute("SELECT ? + 1", [x]).fetchone()[0]
"""


def test_what_ranks_cannot_do_is_a_fallback_with_the_same_output(tmp_path):
    script = write_script(tmp_path, AWKWARD)
    (tmp_path / "helpers.py").write_text(HELPERS)
    plain = run_command([sys.executable, script, tmp_path], check=False)
    job = under_driver("--always-distribute", script, tmp_path)
    assert plain.returncode == 7, plain.stderr
    assert (job.stdout, job.returncode) == (plain.stdout, 7), job.stderr
    fallbacks = [line for line in job.stderr.splitlines() if "The driver runs it alone" in line]
    causes = ["_thread.lock", "`seen`", "`counts`", "`DATABASE`", "Object", "set_random_seed"]
    assert [cause in line for cause, line in zip(causes, fallbacks, strict=True)] == [True] * 6
    small = under_driver(script, tmp_path)
    assert (small.stdout, small.returncode) == (plain.stdout, 7), small.stderr


def test_a_udf_is_sent_while_it_is_slow_and_flags_reach_the_engine(tmp_path):
    source = """
        import os, time, polars as pl
        rows, driver = pl.LazyFrame({"a": range(8)}), os.getpid()
        def is_here(function):
            pids = rows.select(pl.col("a").map_elements(function, pl.Int64)).collect()["a"]
            return set(pids) == {driver}
        slow = lambda _: time.sleep(0.05) or os.getpid()
        print(is_here(lambda _: os.getpid()), is_here(slow), is_here(slow))
        seen = []
        is_here(lambda _: seen.append(time.sleep(0.05)) or 0)
    """
    script = write_script(tmp_path, source)
    job = under_driver("--fallback", "raise", "--memory-limit", "1GiB", script)
    assert (job.stdout, job.returncode) == ("True False False\n", 1)
    assert job.stderr.startswith(f'Traceback (most recent call last):\n  File "{script}", line 10')
    assert "FallbackError" in job.stderr


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["-n", "2", "--memory-limit", "1GiB"], "--memory-limit needs --driver"),
        (["--driver", "--label"], "--label does not go with --driver"),
        (["--driver", "-n", "1", "--memory-limit", "much"], "memory_limit must be"),
    ],
)
def test_bad_flags_stop_it_before_the_script(tmp_path, flags, text):
    job = polars_spmd("run", *flags, write_script(tmp_path, "print('ran')"))
    assert (job.stdout, job.returncode) == ("", 2)
    assert text in job.stderr


def test_a_query_that_has_handed_out_rows_is_not_run_again_on_the_driver(tmp_path):
    source = """
        import io, numpy as np, polars as pl, polars_spmd as spmd
        counts, batches, text = np.zeros(1), [], io.StringIO()
        def tally(values): return np.add.at(counts, 0, 1) or values
        column = pl.col("a").map_batches(tally, pl.Int64, is_elementwise=True)
        rows = pl.LazyFrame({"a": range(100)}).select(column)
        for sink, target in (rows.sink_batches, batches.append), (rows.sink_csv, text):
            try:
                sink(target)
            except spmd.SPMDError as error:
                print("`counts`" in str(error), "not run again" in str(error))
        for values in [x for each in batches for x in each["a"]], text.getvalue().split():
            print(len(values) == len(set(values)))
    """
    job = under_driver("--always-distribute", write_script(tmp_path, source))
    assert job.stdout.split() == ["True"] * 6, job.stderr
