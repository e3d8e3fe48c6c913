"""`local_batches`: every rank gets as many batches, and every row comes once."""

import gc
import itertools
import pickle
import threading
from collections import Counter

import numpy as np
import polars as pl
import pytest
from polars import col
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.streaming.exchange import random_shuffle
from polars_spmd.streaming.exchange.permutation import Permutation
from polars_spmd.streaming.memory.spill_file import SpillFile
from tests.collectives.support import eventually, wait_for
from tests.engine.support import assert_usable, fails_on, own_numbers
from tests.streaming.memory.support import sales, usage
from tests.streaming.operators.catalogue import TABLE
from tests.support.ranks import cut, on_ranks

pytestmark = pytest.mark.timeout(60)

NUMBERS = pl.DataFrame({"n": range(103)})


def batches_of(parts, size, query=lambda t: t, strategy="by size", **options):
    """By rank."""

    def work(engine):
        table = engine.partitioned(parts[engine.rank])
        reader = engine.local_batches(query(table), size, **options)
        batches = list(reader)
        assert len(reader) == len(batches)
        return batches

    return on_ranks(work, len(parts), strategy)


def whole(by_rank):
    return pl.concat(itertools.chain(*by_rank))


def rows_on(ranks, query, strategy="by size", settings=None, seed=7, **options):
    def work(engine):
        return list(engine.local_batches(query(engine), 500, shuffle=True, seed=seed))

    return whole(on_ranks(work, ranks, strategy, settings, **options))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("ranks", [1, 4, 11])
def test_all_ranks_get_as_many_batches_and_every_row_comes_once(ranks, shuffle):
    cases = [*itertools.product([103, 3, 0], [1, 5, 25, 1000], [False, True])]

    def work(engine):
        own = cut(NUMBERS, *([2, 0, 90] + [1] * 7)[: ranks - 1])[engine.rank]
        table = engine.partitioned(own)
        # The filter empties most ranks.
        return [
            [
                *engine.local_batches(
                    table.filter(col("n") < rows), size, shuffle=shuffle, drop_last=d
                )
            ]
            for rows, size, d in cases[:: 1 if ranks < 10 else 5]
        ]

    results = zip(*on_ranks(work, ranks), strict=True)
    for (rows, size, drop_last), by_rank in zip(
        cases[:: 1 if ranks < 10 else 5], results, strict=True
    ):
        count = rows // (size * ranks) if drop_last else -(-rows // (size * ranks))
        assert [*map(len, by_rank)] == [count] * ranks
        batches = [*itertools.chain(*by_rank)]
        assert all(each.schema == NUMBERS.schema and each.height <= size for each in batches)
        assert sum(each.is_empty() for each in batches) == max(0, count * ranks - rows)
        numbers = [n for each in batches for n in each["n"]]
        kept = count * size * ranks if drop_last else rows
        assert len(numbers) == len(set(numbers) & set(range(rows))) == kept
        assert shuffle or numbers == [*range(kept)]


@pytest.mark.parametrize("strategy", ["unforced", "shuffle", "spill", "network"])
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "seed": 1}], ids=str)
def test_columns_of_all_kinds_keep_their_values(strategy, options):
    table = TABLE.with_columns(
        nothing=None,
        category=col("row").cast(pl.String).cast(pl.Categorical),
        struct=pl.struct("k", "l"),
        array=pl.concat_arr("row", "row"),
        **{"^a pattern$": col("row")},
    )
    parts = cut(table, 0, 9, 0)
    got = batches_of(parts, 2, lambda t: t.sort("row", descending=True), strategy, **options)
    assert_frame_equal(whole(got).sort("row") if options else whole(got).reverse(), table)
    few = batches_of(parts, 2, lambda t: t.head(1), strategy, **options)
    assert [each.schema for (each,) in few] == [table.schema] * 4


@pytest.mark.parametrize("shuffle", [False, True])
def test_rows_without_columns_are_counted(shuffle):
    def work(engine):
        rows = pl.DataFrame(height=103).lazy()
        return [each.shape for each in engine.local_batches(rows, 40, shuffle=shuffle, seed=1)]

    assert on_ranks(work, 2, fallback="silent") == [[(40, 0), (11, 0)], [(40, 0), (12, 0)]]


def test_balancing_sends_only_rows_whose_rank_changes():
    def work(engine):
        table = engine.partitioned(cut(NUMBERS.head(90), 35, 30)[engine.rank])
        engine.local_batches(table, 10)
        steps = engine.profiles().filter(col("description").str.contains("whose rank changes"))
        engine.comm.barrier()
        return steps.sort("rank")["sent_rows"].to_list()

    assert on_ranks(work)[0] == [5, 5, 0]


def test_a_seed_repeats_the_order_wherever_the_rows_are_and_however_they_spill(tmp_path):
    table = sales(70_000)
    table.write_parquet(tmp_path / "sales.parquet", row_group_size=5000)

    def scan(_engine):
        return pl.scan_parquet(tmp_path / "sales.parquet")

    def on_last_rank(engine):
        return engine.partitioned(table if engine.rank == 2 else table.clear())

    first = rows_on(3, scan)
    assert_frame_equal(first.sort("row"), table)
    assert abs(first.select(pl.corr("row", pl.int_range(pl.len()))).item()) < 0.02
    assert_frame_equal(rows_on(3, scan, "stealing", memory_limit="1MiB"), first)
    assert_frame_equal(rows_on(3, on_last_rank, "spill"), first)
    assert_frame_equal(rows_on(1, scan), first)
    assert (rows_on(3, scan, seed=8)["row"] == first["row"]).sum() < 20


@pytest.mark.parametrize(
    "query",
    [
        lambda t, _: t.group_by("key").agg(mean=(col("amount") / 7).mean(), rows=col("row")),
        lambda t, _: t.join(t.select("key", other="row"), on="key").select(col("amount") % 5),
        lambda t, _: t.sort(col("amount") % 3).select(col("row") / 2),
        lambda t, engine: t.unique("key").select("key").execute(engine=engine).lazy(),
    ],
    ids=["group_by", "join with equal rows", "sort with ties", "execute"],
)
def test_a_seed_repeats_the_order_of_rows_that_come_in_any(query):
    table = sales(3000)

    def run(rows, strategy):
        got = rows_on(3, lambda engine: query(rows.lazy(), engine), strategy)
        return got.with_columns(pl.selectors.list().list.sort())

    first = run(table, "by size")
    assert_frame_equal(run(table.reverse(), "spill"), first)
    # Equal rows are spread like any others.
    values = first.to_series()
    assert (values == values.shift()).mean() < 0.25


def test_a_scan_that_changes_between_counting_and_reading_is_refused(tmp_path, monkeypatch):
    NUMBERS.write_parquet(tmp_path / "numbers.parquet")
    shuffle = random_shuffle.shuffle

    for change in (lambda rows: rows.head(100), lambda rows: pl.concat([rows, rows])):

        def changed(context, exchange, partition, *rest, change=change):
            return shuffle(context, exchange, partition.then(change(partition.frame)), *rest)

        monkeypatch.setattr(random_shuffle, "shuffle", changed)
        with pytest.raises(spmd.SPMDError, match="has changed while it was read"):
            rows_on(1, lambda _: pl.scan_parquet(tmp_path / "numbers.parquet"))


def test_without_a_seed_each_call_draws_anew():
    def work(engine):
        table = NUMBERS.lazy()
        return [[*engine.local_batches(table, 10, shuffle=True)] for _ in range(2)]

    first, second = map(whole, zip(*on_ranks(work), strict=True))
    assert not first.equals(second)
    assert first.sort("n").equals(NUMBERS)
    assert second.sort("n").equals(NUMBERS)


def chi_squared_score(counts):
    """In standard deviations from what uniform draws give."""
    counts, freedom = np.asarray(counts), len(counts) - 1
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    return abs(statistic - freedom) / (2 * freedom) ** 0.5


def test_all_orders_of_a_few_rows_are_equally_likely():
    orders = Counter(tuple(Permutation(4, seed)(range(4))) for seed in range(2400))
    assert len(orders) == 24
    assert chi_squared_score([*orders.values()]) < 4


@pytest.mark.parametrize("size", [(1 << 16) + 1, 1 << 17, 300_007])
def test_a_large_permutation_has_no_pattern(size):
    permutation = Permutation(size, 0)
    positions = permutation(range(size))
    assert (np.sort(positions) == np.arange(size)).all()
    assert (permutation(range(999, 20_000)) == positions[999:20_000]).all()
    part = positions * 32 // size
    for other in [np.arange(size) * 32 // size, *(np.roll(part, lag) for lag in (1, 256, 512))]:
        assert chi_squared_score(np.bincount(part * 32 + other)) < 4
    assert chi_squared_score(np.bincount(positions % 32 * 32 + np.arange(size) % 32)) < 4


# With so little memory, the pieces of ten times as much have to be divided twice more.
@pytest.mark.parametrize(
    ("shuffle", "limit", "times", "trips"),
    [(False, 2 << 20, 10, 1), (True, 2 << 20, 10, 3), (True, 8 << 20, 2, 1)],
)
def test_a_table_beyond_the_memory_limit_goes_through(tmp_path, shuffle, limit, times, trips):
    rows = 2 * times * limit // 800
    table = pl.select(n=pl.int_range(rows), values=pl.concat_arr([pl.int_range(rows)] * 99))
    table.write_ipc(tmp_path / "table.ipc", record_batch_size=limit // 64 // 800)

    def work(engine):
        reader = engine.local_batches(pl.scan_ipc(tmp_path / "table.ipc"), 50, shuffle=shuffle)
        numbers = pl.concat(each["n"] for each in reader)
        used = usage(engine)
        assert used.peak <= limit
        assert limit < used.spilled < (trips + 0.2) * times * limit
        eventually(lambda: (usage(engine).used, usage(engine).open_files) == (0, 0))
        return numbers

    numbers = pl.concat(on_ranks(work, 2, memory_limit=limit))
    assert numbers.is_sorted() != shuffle
    assert numbers.sort().equals(table["n"])


def test_unread_rows_make_way_for_a_query():
    table = pl.DataFrame({"n": range(200_000)})

    def work(engine):
        reader = engine.local_batches(table.lazy(), 1000)
        first, before = next(reader), usage(engine).spilled
        pl.LazyFrame({"n": range(450_000)}).execute(engine=engine)
        assert usage(engine).spilled > before
        return pl.concat([first, *reader])

    (got,) = on_ranks(work, 1, memory_limit="8MiB")
    assert_frame_equal(got, table)


def test_the_next_batch_is_read_while_the_caller_has_this_one(monkeypatch):
    table, readers, read = pl.DataFrame({"n": range(100_000)}), [], SpillFile.read

    def spy(file, extent, *columns):
        readers.append((threading.current_thread().name, extent.height))
        return read(file, extent, *columns)

    def work(engine):
        reader = engine.local_batches(table.lazy(), 10_000)
        for batches_read in range(3):
            eventually(lambda n=batches_read: sum(h for _, h in readers) >= (n + 1) * 10_000)
            assert sum(height for _, height in readers) < (batches_read + 2) * 10_000
            next(reader)

    monkeypatch.setattr(SpillFile, "read", spy)
    on_ranks(work, 1, "spill", memory_limit="1MiB")
    assert all(name.startswith("spmd-prefetch") for name, _ in readers)


@pytest.mark.parametrize("strategy", ["by size", "spill"])
@pytest.mark.parametrize("batches_read", [0, 1])
def test_a_dropped_iterator_leaves_nothing_behind(strategy, batches_read):
    def work(engine):
        reader = engine.local_batches(sales(5000).lazy(), 10, shuffle=True)
        assert len([*itertools.islice(reader, batches_read)]) == batches_read
        assert usage(engine).used > 0
        del reader
        eventually(lambda: (usage(engine).used, usage(engine).open_files) == (0, 0))

    earlier = set(threading.enumerate())
    gc.disable()
    try:
        on_ranks(work, 2, strategy)
    finally:
        gc.enable()
    eventually(lambda: all(t in earlier or "prefetch" not in t.name for t in threading.enumerate()))


def test_batches_can_be_read_after_the_engine_has_closed():
    readers = on_ranks(lambda engine: engine.local_batches(NUMBERS.lazy(), 10), 2, "spill")
    assert_frame_equal(whole(readers), NUMBERS)


def test_no_rank_waits_for_one_that_leaves_its_loop():
    others_have_read = threading.Event()

    def work(engine):
        rows = 0
        for batch in engine.local_batches(NUMBERS.lazy(), 5, shuffle=True):
            rows += batch.height
            if engine.rank == 0:
                wait_for(others_have_read)
                break
        others_have_read.set()
        assert_usable(engine)
        return rows

    assert on_ranks(work, 3, "spill") == [5, 34, 35]


@pytest.mark.parametrize("how", ["raises", "closes the engine", "goes on"])
def test_a_collective_in_the_loop_fails_once_a_rank_has_left_it(how):
    steps = Counter()

    def work(engine):
        for step, batch in enumerate(engine.local_batches(NUMBERS.lazy(), 5)):
            if engine.rank == 1 and step == 2:
                if how == "raises":
                    raise KeyError("no such label")
                break
            steps[step, engine.comm.allreduce(batch.height)] += 1
        if how == "goes on":
            NUMBERS.lazy().collect(engine=engine)

    with pytest.raises(KeyError if how == "raises" else spmd.CollectiveMismatchError):
        on_ranks(work)
    assert set(steps) == {(0, 15), (1, 15)}


@pytest.mark.spmd(3)
@pytest.mark.parametrize(
    "own", [{"batch_size": 3}, {"shuffle": False}, {"seed": 2}, {"seed": None}, {"drop_last": True}]
)
def test_ranks_with_different_arguments_all_raise(spmd_engine, own):
    options = {"batch_size": 2, "shuffle": True, "seed": 1} | (own if spmd_engine.rank == 2 else {})
    with pytest.raises(spmd.CollectiveMismatchError, match=f"{next(iter(own))}="):
        spmd_engine.local_batches(NUMBERS.lazy(), **options)
    assert_usable(spmd_engine)


@pytest.mark.spmd(2)
@pytest.mark.parametrize(
    ("own", "error", "text"),
    [
        ({"lf": NUMBERS}, TypeError, "expected a LazyFrame"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"batch_size": 2.0}, TypeError, "batch_size must be an integer"),
        ({"batch_size": True}, TypeError, "batch_size must be an integer"),
        ({"shuffle": "no"}, TypeError, "shuffle must be True or False"),
        ({"drop_last": None}, TypeError, "drop_last must be True or False"),
        ({"seed": 0.5}, TypeError, "seed must be an integer"),
        ({"seed": -1}, ValueError, "seed must not be negative"),
    ],
)
def test_a_wrong_argument_on_one_rank_is_raised_on_all(spmd_engine, own, error, text):
    options = {"lf": NUMBERS.lazy(), "batch_size": np.int64(2)} | (own if spmd_engine.rank else {})
    with pytest.raises(error, match=text):
        spmd_engine.local_batches(**options)
    assert_usable(spmd_engine)


@pytest.mark.spmd(2)
def test_the_call_raises_a_querys_error_on_all_ranks(spmd_engine, tmp_path):
    with pytest.raises(pl.exceptions.InvalidOperationError, match="rank 1"):
        spmd_engine.local_batches(fails_on(spmd_engine, 1), 2, shuffle=True)
    with pytest.raises(pl.exceptions.InvalidOperationError, match="sink"):
        spmd_engine.local_batches(NUMBERS.lazy().sink_csv("unwritten.csv", lazy=True), 2)
    assert_usable(spmd_engine)


@pytest.mark.spmd(1)
def test_neither_the_iterator_nor_the_engine_can_be_sent_to_a_worker(spmd_engine):
    for each in (spmd_engine.local_batches(own_numbers(spmd_engine), 2), spmd_engine):
        with pytest.raises(spmd.SPMDError, match="num_workers=0"):
            pickle.dumps(each)
