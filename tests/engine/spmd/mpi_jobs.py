"""Programs for `mpirun -n 3 python -m tests.engine.spmd.mpi_jobs NAME [ARGUMENT]`."""

import contextlib
import datetime as dt
import functools
import gc
import io
import json
import os
import random
import shutil
import sys
import tempfile
import threading
import time
import warnings
import zoneinfo
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from tests.collectives.support import eventually, on_another_thread, records_held
from tests.engine.agreement import pairs
from tests.engine.support import (
    assert_usable,
    fails_on,
    held_table,
    own_numbers,
    query_threads,
    rotated,
    until_id_is_taken,
)

N = pl.col("n")
ROWS = 2000


def a_strict_cast_fails_on_rank_1(engine):
    with pytest.raises(pl.exceptions.InvalidOperationError, match="Raised on rank 1"):
        fails_on(engine, 1).collect(engine=engine)


def rank_1_runs_another_query_or_a_collective(engine):
    table = own_numbers(engine)
    with pytest.raises(spmd.CollectiveMismatchError, match=r"rank 1: sort"):
        (table.sort("n") if engine.rank == 1 else table.head(1)).collect(engine=engine)
    with pytest.raises(spmd.CollectiveMismatchError, match="rank 1: barrier"):
        engine.comm.barrier() if engine.rank == 1 else table.collect(engine=engine)


def rank_1_is_slow_while_the_others_run_ahead(engine):
    table = own_numbers(engine, 1)
    if engine.rank == 1:
        assert [engine.comm.recv(source) for source in (0, 2)] == ["all started"] * 2
    running = [table.select(N + 3 * i).collect(engine=engine, background=True) for i in range(100)]
    if engine.rank != 1:
        engine.comm.send("all started", 1)
    assert pl.concat(each.fetch_blocking() for each in running)["n"].to_list() == [*range(300)]


def two_queries_start_in_opposite_orders(engine):
    both_running = threading.Barrier(2)
    queries = {i: held_table(engine, both_running.wait).select(N + i) for i in (10, 20)}
    results = {}
    with ThreadPoolExecutor(2) as pool:
        for i in rotated(queries, engine.rank):
            with until_id_is_taken(engine):
                results[i] = pool.submit(queries[i].collect, engine=engine)
    for i, result in results.items():
        assert result.result()["n"].to_list() == [i, i + 1, i + 2]


def _keep_if_named(names, rows):
    return rows.filter(pl.col("name").is_in(names))


def equal_queries_meet_however_each_process_built_them(engine):
    """Run with another hash seed on each rank."""
    names = {f"name {i}" for i in range(20)}
    assert len({tuple(order) for order in engine.comm.allgather(list(names))}) > 1
    rows = pl.DataFrame({"name": [f"name {i}" for i in range(30)], "n": range(30)})
    # Each process meets the categories in another order, and has other chunks and flags.
    pl.Series(rotated(rows["name"], engine.rank), dtype=pl.Categorical)
    rows = rows.with_columns(kind=pl.col("name").cast(pl.Categorical))
    cut = 1 + engine.rank
    table = pl.concat([rows[:cut], rows[cut:].sort("n")], rechunk=False)
    table = (table.set_sorted("n") if engine.rank else table).lazy()
    cached = table.head(20).cache()
    is_named = pl.col("name").is_in

    def under_a_name(query):
        with spmd.collective_id_scope(engine.comm, "with a UDF"):
            return query.collect(engine=engine)

    for query in (
        table.filter(is_named(names)),
        table.filter(is_named(pl.Series(list(names)).implode())),
        table.filter(pl.col("kind").is_in(names)),
        table.head(20).drop({"n", "kind"}),
        cached.join(cached, on="n"),
    ):
        assert on_another_thread(functools.partial(query.collect, engine=engine)).height == 20
    for query in (
        table.filter(pl.col("name").map_elements(lambda name: name in names, pl.Boolean)),
        table.map_batches(functools.partial(_keep_if_named, names), streamable=True),
    ):
        assert on_another_thread(functools.partial(under_a_name, query)).height == 20


def _mapped(function):
    words = pl.LazyFrame({"word": [f"word {i % 10}" for i in range(60)]})
    return words.select(pl.col("word").map_elements(function, pl.Int64))


def _bucket(text):
    return hash(text) % 1000


def a_udf_that_depends_on_the_hash_seed_is_refused(engine):
    """Run with another hash seed on each rank."""
    codes = {word: code for code, word in enumerate({f"word {i}" for i in range(10)})}
    for function, cause in [
        (lambda word: _bucket(word), "PYTHONHASHSEED"),
        (lambda word: codes[word], "`codes`.*rank_local"),
    ]:
        with pytest.raises(spmd.CollectiveMismatchError, match=cause):
            _mapped(function).collect(engine=engine)


def settings_are_compared_where_they_change_the_result(engine):
    prices = pl.LazyFrame({"price": [Decimal("1.50")] * 3, "rate": [1234.5678] * 3})
    as_text = prices.select(pl.struct("rate").cast(pl.String))
    with pl.Config(**{"float_precision": 2, "tbl_rows": 3} if engine.rank == 0 else {}):
        doubled = prices.select(pl.concat_list(pl.col("rate") * 2))
        assert_frame_equal(doubled.collect(engine=engine), doubled.collect())
        with pytest.raises(spmd.CollectiveMismatchError, match="float_precision is 2 on rank 0"):
            as_text.collect(engine=engine)
    refused = pytest.raises(spmd.CollectiveMismatchError, match="trim_decimal_zeros")
    with pl.Config(trim_decimal_zeros=engine.rank == 2), refused:
        prices.sink_csv(io.BytesIO(), engine=engine)
    with pl.Config(float_precision=2):
        assert_frame_equal(as_text.collect(engine=engine), as_text.collect())


def ranks_with_one_seed_draw_different_numbers(engine):
    pool = pl.int_range(10**5, eager=True)
    in_udf = pl.col("a").map_batches(lambda a: pool.sample(len(a)), pl.Int64, is_elementwise=True)
    in_list = pl.concat_list(pl.col("a") * 0 + at for at in range(64)).list.sample(8)
    rows = engine.partitioned(pl.DataFrame({"a": range(4)}))
    for drawn in (in_udf, in_list):
        pl.set_random_seed(0)
        assert rows.select(drawn).collect(engine=engine).n_unique() == 4 * engine.size


def time_zones_are_compared_where_a_udf_uses_them(engine):
    local_hour = _mapped(lambda word: dt.datetime.fromtimestamp(len(word)).hour)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "JST-9" if engine.rank == 1 else "UTC0")
        time.tzset()
        with pytest.raises(spmd.CollectiveMismatchError, match="time-zone data for local time"):
            local_hour.collect(engine=engine)
        assert _mapped(len).collect(engine=engine).height == 60
    time.tzset()

    times = pl.LazyFrame({"t": [dt.datetime(2020, 7, 1)] * 6})
    times = times.select(pl.col("t").dt.replace_time_zone("Europe/Oslo"))
    with tempfile.TemporaryDirectory() as folder:
        if engine.rank == 1:  # Its host has other rules for the zone.
            Path(folder, "Europe").mkdir()
            other = next(
                Path(each, "Asia/Tokyo") for each in zoneinfo.TZPATH if Path(each).exists()
            )
            shutil.copy(other, Path(folder, "Europe/Oslo"))
            zoneinfo.reset_tzpath([folder])
            zoneinfo.ZoneInfo.clear_cache()
        with pytest.raises(spmd.CollectiveMismatchError, match="time-zone data for Europe/Oslo"):
            times.select(pl.col("t").map_elements(str, pl.String)).collect(engine=engine)
        assert (
            times.select(pl.col("t").dt.epoch("s").max()).collect(engine=engine).item()
            == 1593554400
        )
    zoneinfo.reset_tzpath()


def each_case():
    """Prints the name of each case that passed on all ranks."""
    with spmd.SPMDEngine(timeout=30) as engine:
        for case in CASES:
            case(engine)
            assert_usable(engine)
            if engine.rank == 0:
                print(case.__name__, flush=True)


CASES = [
    a_strict_cast_fails_on_rank_1,
    rank_1_runs_another_query_or_a_collective,
    rank_1_is_slow_while_the_others_run_ahead,
    two_queries_start_in_opposite_orders,
    equal_queries_meet_however_each_process_built_them,
    a_udf_that_depends_on_the_hash_seed_is_refused,
    settings_are_compared_where_they_change_the_result,
    ranks_with_one_seed_draw_different_numbers,
    time_zones_are_compared_where_a_udf_uses_them,
]


def _one_of_64(table, i):
    key = (N % (i + 2)).alias("key")
    return [
        table.group_by(key).agg(N.sum()).sort("key"),
        table.sort(key, N, descending=True),
        table.join(table.select(N + i, other=N), on="n").sort("n"),
        table.select(N.cum_sum() + i),
        table.select(N.max().over(key)),
        table.select(key).unique().sort("key"),
        table.filter(N % (i + 2) == 0).select(N.mean()),
        table.slice(ROWS - i, ROWS + i),
    ][i % 8]


def sixty_four_threads(failing):
    """64 queries, and among them pairs of others that differ in one thing.

    With `failing`, 11 of the queries fail, each on the one rank that holds a certain row.
    """
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        served = stack.enter_context(pairs.serving(folder))
        engine = stack.enter_context(spmd.SPMDEngine(timeout=100, fallback="warn"))
        # Only the pairs' own sources may fall back.
        warnings.simplefilter("error", spmd.FallbackWarning)
        warnings.filterwarnings("ignore", "Python source|the whole query", spmd.FallbackWarning)
        inputs = engine.comm.broadcast(served)
        twins = [(name, which) for name in pairs.PAIRS for which in (0, 1)]
        table, whole = own_numbers(engine, ROWS), pl.LazyFrame({"n": range(engine.size * ROWS)})

        def run(i):
            if i >= 64:
                pairs.run(engine, inputs, *twins[i - 64])
            elif failing == "True" and i % 5 == 0 and i % 8 != 7:  # A slice may skip the row.
                rank = i % engine.size
                is_the_row = N.eq(rank * ROWS + i)
                zero = pl.when(is_the_row).then(pl.lit("x")).otherwise(pl.lit("0")).cast(pl.Int64)
                with pytest.raises(pl.exceptions.InvalidOperationError, match=f"on rank {rank}"):
                    _one_of_64(table.select(N + zero), i).collect(engine=engine)
            else:
                result = _one_of_64(table, i).collect(engine=engine)
                assert_frame_equal(result, _one_of_64(whole, i).collect())

        # Unseeded, so that every launch tries new orders; they are printed for a failure.
        order = random.sample(range(count := 64 + len(twins)), count)
        print(f"rank {engine.rank} starts in the order {order}", flush=True)
        with ThreadPoolExecutor(count) as pool:
            assert len([*pool.map(run, order)]) == count


def sixty_four_steps():
    """64 queries whose steps call collectives. Of each 8, one is cancelled, timed out or fails."""
    with spmd.SPMDEngine(timeout=100, fallback="raise") as engine:
        table, whole = own_numbers(engine, ROWS), pl.LazyFrame({"n": range(engine.size * ROWS)})
        errors = {1: spmd.QueryCancelledError, 2: spmd.QueryCancelledError, 3: ZeroDivisionError}

        def query(rows, i):
            def running_total(df, comm):
                sums = comm.alltoall([(i, df["n"].sum())] * comm.size)
                assert {which for which, _ in sums} == {i}
                return df.select(N.cum_sum() + sum(each for _, each in sums[: comm.rank]))

            def counts(df, comm):
                is_culprit = comm.rank == i % comm.size
                if i % 8 == 1 and is_culprit:
                    engine.cancel(f"query {i}")
                if i % 8 in (1, 2):
                    comm.recv((comm.rank + 1) % comm.size)  # Nothing is ever sent.
                if i % 8 == 3 and is_culprit:
                    raise ZeroDivisionError
                own = comm.shuffle(df.select(N % (i + 2)), "n").group_by("n").len()
                return own.select(N * pl.col("len") + comm.allreduce(df.height))

            for step in (running_total, counts):
                rows = spmd.map_partitions(rows, step, schema={"n": pl.Int64})
            return rows.sort("n")

        def run(i):
            limit = 0.05 * i if i % 8 == 2 else None
            named = engine.with_options(name=f"query {i}", time_limit=limit, priority=i // 60)
            if i % 8 in errors:
                with pytest.raises(errors[i % 8], match=f"'query {i}'"):
                    query(table, i).collect(engine=named)
            else:
                result = query(table, i).collect(engine=named)
                assert_frame_equal(result, query(whole, i).collect())

        order = random.sample(range(64), 64)
        print(f"rank {engine.rank} starts in the order {order}", flush=True)
        with ThreadPoolExecutor(64) as pool:
            assert len([*pool.map(run, order)]) == 64
        assert engine.queries().is_empty()
        assert_usable(engine)


def _resources():
    gc.collect()
    sys._clear_type_cache()
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return {
        "python_threads": threading.active_count(),
        "threads": int(status["Threads"]),
        "files": len(os.listdir("/proc/self/fd")),
        "python_blocks": sys.getallocatedblocks(),
        "resident_kib": int(status["RssAnon"].split()[0]),
    }


def many_small_queries(count):
    """Prints each rank's resources after each fifth of `count` queries, a tenth of which fail."""
    samples = []
    with spmd.SPMDEngine(timeout=100) as engine:
        for i in range(1, int(count) + 1):
            must_fail = i % 10 == 0
            if must_fail:
                query = fails_on(engine, i % engine.size)
            else:
                query = own_numbers(engine).group_by((N + i) % 2).len()
            expectation = pytest.raises(pl.exceptions.InvalidOperationError)
            with expectation if must_fail else contextlib.nullcontext():
                if i % 3:
                    rows = query.collect(engine=engine)
                else:
                    rows = query.collect(engine=engine, background=True).fetch_blocking()
                assert rows["len"].sum() == 4 * engine.size
            if i % (int(count) // 5) == 0:
                engine.comm.barrier()
                eventually(lambda: not query_threads())
                samples.append({**_resources(), "records": records_held(engine.comm)})
        by_rank = engine.comm.gather(samples)
        if by_rank is not None:
            print(json.dumps(by_rank))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
