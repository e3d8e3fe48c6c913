"""`engine.as_default()` on thread ranks. `tests/engine/remote/` has it with a driver."""

import asyncio
import contextlib
import contextvars
import copy
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
from polars.io.plugins import register_io_source

import polars_spmd as spmd
from polars_spmd.common import polars_compat
from polars_spmd.engine.base import affinity

ROWS = pl.DataFrame({"n": [3, 1, 2]})
FORMATS = ["parquet", "ipc", "csv", "ndjson"]


def own_rank(engine):
    """Only `engine` can read it."""
    return engine.partitioned(pl.DataFrame({"n": [engine.rank]}))


def selecting_functions():
    names = "select_engine", "select_engine_in_methods"
    return [getattr(*polars_compat.owner_and_name(name)) for name in names]


@contextlib.contextmanager
def named_engine(name):
    """An engine of one rank, which answers every query with its name."""
    with spmd.SPMDEngine(progress=False) as engine:
        engine._run = lambda *_: pl.DataFrame({"n": [name]})
        yield engine


@pytest.fixture
def first():
    with named_engine("first") as engine:
        yield engine


@pytest.fixture
def second():
    with named_engine("second") as engine:
        yield engine


def chosen(**options):
    return pl.LazyFrame({"n": ["polars"]}).collect(**options).item()


@pytest.mark.spmd(3)
def test_code_that_collects_by_itself(spmd_engine):
    def total(rows):
        return rows.sum().collect().item()

    rows = own_rank(spmd_engine)
    with spmd_engine.as_default() as engine:
        assert engine is spmd_engine
        spmd_engine.comm.barrier()  # All ranks' blocks are open at once.
        assert total(rows) == 3
        spmd_engine.comm.barrier()


@pytest.mark.spmd(2)
async def test_every_way_to_run_a_query(spmd_engine):
    rows = own_rank(spmd_engine)
    with copy.copy(spmd_engine).as_default():
        results = [
            *pl.collect_all([rows, rows]),
            await rows.collect_async(),
            *await pl.collect_all_async([rows]),
            rows.collect(background=True).fetch_blocking(),
            pl.concat(rows.collect_batches()),
            rows.execute().lazy().collect(),
            rows.sql("select n from self").collect(),
            pl.SQLContext(rows=rows).execute("select n from rows").collect(),
            rows.pipe(lambda each: each.collect()),
            ROWS.pipe(lambda _: rows.collect()),
            pl.concat(each.collect() for each in [rows]),
        ]
        if spmd_engine.rank == 0:
            assert "SCAN" in rows.explain()
            assert "graph" in ROWS.lazy().show_graph(raw_output=True, plan_stage="ir")
    assert [each["n"].to_list() for each in results] == [[0, 1]] * len(results)


@pytest.mark.spmd(3)
@pytest.mark.parametrize("kind", FORMATS)
def test_a_sink_writes_each_row_once(spmd_engine, tmp_path, kind):
    folder, sink = spmd_engine.comm.broadcast(tmp_path), getattr(ROWS.lazy(), f"sink_{kind}")
    with spmd_engine.as_default():
        sink(folder / "direct")
        sink(folder / "lazy", lazy=True).collect()
        pl.collect_all([sink(folder / "all", lazy=True)])
        sink(pl.PartitionBy(folder / "parts", max_rows_per_file=10))
    for name in ("direct", "lazy", "all", "parts/*"):
        assert getattr(pl, f"scan_{kind}")(folder / name).collect().equals(ROWS)


@pytest.mark.spmd(3)
def test_sink_batches_gets_each_row_once(spmd_engine):
    seen = []
    with spmd_engine.as_default():
        ROWS.lazy().sink_batches(lambda rows: seen.extend(rows["n"]))
    assert sorted(n for each in spmd_engine.comm.allgather(seen) for n in each) == [1, 2, 3]


@pytest.mark.skipif(polars_compat.IS_POLARS_1, reason="Polars 1 leaves the write to deltalake")
@pytest.mark.spmd(2, fallback="silent")
def test_a_table_gets_one_commit(spmd_engine, tmp_path):
    deltalake = pytest.importorskip("deltalake")
    folder = spmd_engine.comm.broadcast(tmp_path)
    with spmd_engine.as_default():
        ROWS.lazy().sink_delta(folder, mode="append")
    assert deltalake.DeltaTable(folder).version() == 0
    assert pl.read_delta(folder).height == 3


@pytest.mark.spmd(2)
def test_the_guard_for_sinks_is_back_after_the_block(spmd_engine, tmp_path):
    sink = ROWS.lazy().sink_csv(spmd_engine.comm.broadcast(tmp_path) / "out", lazy=True)
    with spmd_engine.as_default():
        if spmd_engine.rank == 0:
            pl.collect_all([ROWS.lazy()], engine="streaming")
    if spmd_engine.rank == 0:
        pl.collect_all([sink])
    spmd_engine.comm.barrier()
    if spmd_engine.rank == 1:
        with pytest.raises(spmd.SPMDError, match="rank 0 has already written"):
            pl.collect_all([sink])


def local_query(rows):
    return rows.lazy().filter(pl.col("n") >= 0).collect()


@pytest.mark.parametrize("has_affinity", [False, True])
def test_eager_methods_and_their_udfs_stay_local(first, second, tmp_path, has_affinity):
    def column(values):
        return local_query(values.to_frame())["n"]

    with pl.Config(engine_affinity=second if has_affinity else None), first.as_default():
        assert ROWS.sort("n").group_by("n").len().join(ROWS, on="n").height == 3
        assert ROWS.gather_every(2)["n"].to_list() == [3, 2]
        assert ROWS.describe()["n"][0] == ROWS["n"].describe()["value"][0] == 3
        assert ROWS.sql("select max(n) from self").item() == 3
        assert ROWS.with_columns(k=0, v=1).pivot("n", index="k").shape == (1, 4)
        assert pl.align_frames(ROWS, ROWS, on="n")[0].height == 3
        for kind in FORMATS:
            getattr(ROWS, f"write_{kind}")(tmp_path / kind)
            assert getattr(pl, f"read_{kind}")(tmp_path / kind).equals(ROWS)
        assert ROWS.select(pl.col("n").map_batches(column, pl.Int64)).equals(ROWS)
        assert ROWS["n"].map_elements(lambda _: chosen(), pl.String)[0] == "polars"
        assert ROWS.lazy().map_batches(local_query).collect(engine="in-memory").equals(ROWS)
        assert chosen() == "first"


@pytest.mark.spmd(2, fallback="silent")
def test_udfs_and_sources_in_a_query_stay_local(spmd_engine):
    def source(*_):
        yield local_query(ROWS)

    rows = ROWS.lazy()
    with spmd_engine.as_default():
        for query in (
            rows.map_batches(local_query),
            rows.map_batches(local_query, streamable=True),
            rows.select(
                pl.col("n").map_batches(
                    lambda s: local_query(s.to_frame())["n"], pl.Int64, is_elementwise=True
                )
            ),
            register_io_source(source, schema=lambda: local_query(ROWS).schema),
            rows.pipe_with_schema(lambda lf, _: lf.head(local_query(ROWS).height)),
        ):
            before = spmd_engine.profiles()["query"].n_unique()
            assert query.collect().equals(ROWS)
            assert spmd_engine.profiles()["query"].n_unique() == before + 1


def test_blocks_nest_and_end_on_an_exception(first, second):
    with first.as_default():
        with pytest.raises(KeyError, match="second"), second.as_default():
            raise KeyError(chosen())
        assert chosen() == "first"
    assert chosen() == "polars"


def test_it_ranks_between_the_argument_and_the_affinity(first, second):
    with pl.Config(engine_affinity=second):
        with first.as_default():
            assert chosen() == chosen(engine="auto") == "first"
            assert (chosen(engine=second), chosen(engine="streaming")) == ("second", "polars")
        assert chosen() == "second"


def test_other_threads_are_unaffected(first):
    with first.as_default(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(chosen).result() == "polars"
        assert pool.submit(contextvars.copy_context().run, chosen).result() == "first"


def test_sibling_tasks_are_unaffected(first):
    async def main():
        barrier = asyncio.Barrier(2)

        async def task(block):
            with block:
                await barrier.wait()
                name = chosen()
                await barrier.wait()
                return name

        return await asyncio.gather(task(first.as_default()), task(contextlib.nullcontext()))

    assert asyncio.run(main()) == ["first", "polars"]


def test_a_copy_of_the_context_does_not_outlast_the_block(first, second):
    with first.as_default():
        with second.as_default():
            context = contextvars.copy_context()
        assert context.run(chosen) == "first"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_is_unaffected(first):
    with first.as_default():
        if (child := os.fork()) == 0:
            os._exit(affinity.default_engine() is not None)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("block_is_first", [False, True])
def test_nothing_stays_patched_if_a_block_and_an_engine_overlap(first, block_is_first):
    """An engine of several ranks replaces one of the same functions."""
    before, turns = selecting_functions(), threading.Barrier(3, timeout=30)

    def rank(comm):
        with spmd.SPMDEngine(comm):
            turns.wait()
            turns.wait()

    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as block:
        if block_is_first:
            block.enter_context(first.as_default())
        ranks = pool.submit(spmd.run_threads, rank, 2)
        turns.wait()
        if block_is_first:
            block.close()
        else:
            block.enter_context(first.as_default())
        turns.wait()
        ranks.result()
        (result,) = pl.collect_all([ROWS.lazy()])
        assert len(result) == (3 if block_is_first else 1)
    assert selecting_functions() == before
