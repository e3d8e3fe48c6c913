import asyncio
import datetime
import gc
import io
import os
import pickle
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from benchmarks.tpch.answers import assert_same_answer
from benchmarks.tpch.queries import QUERIES
from polars_spmd.engine.profiling import progress
from polars_spmd.engine.remote import running_queries
from polars_spmd.engine.remote.messages import SLOTS
from polars_spmd.engine.remote.packing import pack
from polars_spmd.engine.remote.query import RemoteQuery
from polars_spmd.streaming.dsl.portable import PortablePlans
from polars_spmd.streaming.memory.batch_queue import BatchQueue
from tests.engine.remote.support import gated, on_worker, wait_until, workers_of
from tests.integration.tpch.conftest import dataset  # noqa: F401


def totals(frame):
    return frame.group_by("key").agg(pl.col("id").sum()).sort("key")


@pytest.mark.parametrize("name", QUERIES)
def test_tpch(engine, dataset, name):  # noqa: F811
    query = QUERIES[name](dataset.scan())
    with warnings.catch_warnings():
        warnings.simplefilter("error", spmd.FallbackWarning)
        assert_same_answer(query.collect(engine=engine), query.collect(engine="streaming"))


@pytest.mark.parametrize(
    "query",
    [
        lambda t: t,
        totals,
        lambda t: t.filter(pl.col("id") > 29_990),
        lambda t: t.filter(pl.col("id") < 0),
        lambda t: t.select(pl.len()),
        lambda t: t.select(),
        lambda t: t.with_columns(pl.col("key").cast(pl.String).cast(pl.Categorical)),
        lambda t: t.with_columns(pl.col("id").map_elements(int.bit_count, pl.Int64)).tail(9),
        lambda t: pl.concat([t, t.head(3), t]).with_row_index(),
        lambda t: t.join(t.select("id", other="key"), on="id").sort("id"),
        lambda t: t.sql("SELECT part, COUNT(*) AS n FROM self GROUP BY part ORDER BY part"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*without columns")
def test_files_and_frames_give_the_plain_answer(engine, table, rows, query):
    for source in (table, rows.lazy(), rows.head(5).lazy()):
        assert_frame_equal(query(source).collect(engine=engine), query(source).collect())


def test_a_large_frame_leaves_the_plan_and_each_rank_gets_only_its_rows(engine):
    frame = pl.select(
        bytes=pl.int_range(60_000).cast(pl.String).cast(pl.Binary) + b"\xcc\xcc\xcc\x80",
        number=pl.int_range(60_000) * 0xCCCC,
        day=pl.lit(datetime.date(2020, 1, 1)),
    )
    queries = [frame.lazy(), frame.lazy().select(pl.col("number").max())]
    package = pack("collect", PortablePlans(queries), pl.QueryOptFlags(), engine._pool)

    assert sum(map(len, package.spec.plans)) < 10_000
    (partition,) = package.partitions(1, 3).values()
    assert_frame_equal(partition.rows, frame[20_000:40_000])
    for got, query in zip(pl.collect_all(queries, engine=engine), queries, strict=True):
        assert_frame_equal(got, query.collect())


def test_functions_run_on_all_workers_with_their_share_of_the_cores(engine, table):
    def where(ids):
        return pl.Series([[os.getpid(), pl.thread_pool_size()]] * len(ids))

    seen = table.select(pl.col("id").map_batches(where, pl.List(pl.Int64), is_elementwise=True))
    processes, threads = zip(*seen.unique().collect(engine=engine)["id"].to_list(), strict=True)

    assert {*processes} == {on_worker(engine, at, lambda _: os.getpid()) for at in range(3)}
    assert max(threads) <= max(1, os.cpu_count() // 3)


def test_more_threads_than_slots_with_functions_that_look_alike(engine, table, rows):
    def run(factor):
        scaled = pl.col("id").map_batches(lambda s: s * factor, pl.Int64, is_elementwise=True)
        return table.select(scaled.sum()).collect(engine=engine).item()

    with ThreadPoolExecutor(SLOTS + 8) as pool:
        answers = list(pool.map(run, range(SLOTS + 8)))
    assert answers == [rows["id"].sum() * factor for factor in range(SLOTS + 8)]


@pytest.mark.filterwarnings("ignore:.*unstable")
def test_async_and_background_forms(engine, table):
    async def run():
        one = totals(table).collect_async(engine=engine)
        return await asyncio.gather(one, pl.collect_all_async([totals(table)], engine=engine))

    one, (other,) = asyncio.run(run())
    background = totals(table).collect(engine=engine, background=True)
    for answer in (one, other, background.fetch_blocking()):
        assert_frame_equal(answer, totals(table).collect())


@pytest.mark.parametrize("has_started", [False, True])
def test_cancelling(engine, table, tmp_path, has_started):
    query = gated(table, tmp_path).collect(engine=engine, background=True)
    if has_started:
        wait_until((tmp_path / "reached").exists)
    query.cancel()
    with pytest.raises(spmd.QueryCancelledError):
        query.fetch_blocking()
    (tmp_path / "open").touch()
    assert_frame_equal(totals(table).collect(engine=engine), totals(table).collect())


def test_ctrl_c_stops_the_query_and_spares_the_workers(engine, table, tmp_path):
    def press():
        wait_until((tmp_path / "reached").exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    table.head(1).collect(engine=engine)
    workers = workers_of(engine)
    threading.Thread(target=press).start()
    with pytest.raises(KeyboardInterrupt):
        gated(table, tmp_path).collect(engine=engine)
    wait_until(lambda: not engine._queries._running)
    (tmp_path / "open").touch()
    assert_frame_equal(totals(table).collect(engine=engine), totals(table).collect())
    assert workers_of(engine) == workers


def test_ctrl_c_while_a_query_is_started_stops_it(engine, table, tmp_path, monkeypatch):
    def interrupted(*arguments):
        monkeypatch.setattr(running_queries, "start_query_thread", start)
        start(*arguments)
        wait_until((tmp_path / "reached").exists)
        raise KeyboardInterrupt

    start = running_queries.start_query_thread
    monkeypatch.setattr(running_queries, "start_query_thread", interrupted)
    with pytest.raises(KeyboardInterrupt):
        gated(table, tmp_path).collect(engine=engine)
    wait_until(lambda: not engine._queries._running)
    (tmp_path / "open").touch()
    assert_frame_equal(totals(table).collect(engine=engine), totals(table).collect())


def test_an_error_keeps_its_type_and_names_its_rank(engine, table):
    query = table.select(pl.when(pl.col("id") > 29_000).then("id").otherwise(0).cast(pl.Int8))
    with pytest.raises(pl.exceptions.InvalidOperationError, match="Raised on rank 2"):
        query.collect(engine=engine)
    with pytest.raises(pl.exceptions.ColumnNotFoundError):
        table.select("missing").collect(engine=engine)


def test_an_error_class_that_only_the_driver_has(engine, table):
    class Refused(Exception):
        pass

    def refuse(ids):
        if 29_999 in ids:
            raise Refused("not this row")
        return ids

    query = table.select(pl.col("id").map_batches(refuse, pl.Int64, is_elementwise=True))
    with pytest.raises(Refused, match=r"(?s)not this row.*Raised on rank 2"):
        query.collect(engine=engine)


def test_what_cannot_be_sent_says_so(engine, table):
    lock = threading.Lock()
    with pytest.raises(spmd.SPMDError, match=r"cannot be sent to the (actors|ranks)"):
        table.map_batches(lambda df: lock and df).collect(engine=engine)
    with pytest.raises(spmd.SPMDError, match="belongs to the process"):
        table.map_batches(lambda df: engine and df).collect(engine=engine)
    with pytest.raises(spmd.SPMDError, match="Object"):
        pl.LazyFrame({"a": pl.Series([object()], dtype=pl.Object)}).collect(engine=engine)


def test_fallbacks_are_reported_on_the_driver(engine, table, rows):
    query = table.map_batches(lambda df: df.reverse())
    with pytest.warns(spmd.FallbackWarning, match="Rank 0 runs it alone") as caught:
        assert_frame_equal(query.collect(engine=engine), rows.reverse())
    assert [each.filename for each in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error", spmd.FallbackWarning)
        with pytest.raises(spmd.FallbackWarning):
            query.collect(engine=engine)


def test_a_fallback_that_one_rank_meets_while_it_runs_reaches_the_driver(engine, table):
    def plant(_):
        from polars_spmd.streaming.runtime.context import ExecutionContext

        original = ExecutionContext.materialize

        def materialize(*arguments):  # As when a GPU refuses a step.
            ExecutionContext.materialize = original
            warnings.warn("refused", spmd.FallbackWarning, stacklevel=1)
            return original(*arguments)

        ExecutionContext.materialize = materialize

    table.head(1).collect(engine=engine)
    on_worker(engine, 2, plant)
    with pytest.warns(spmd.FallbackWarning, match="refused"):
        table.collect(engine=engine)


def test_warnings_of_functions_reach_the_driver_once_each(engine, table):
    class Odd(UserWarning):
        pass

    def complain(ids):
        warnings.warn("odd ids", Odd, stacklevel=1)
        return ids

    query = table.select(pl.col("id").map_batches(complain, pl.Int64, is_elementwise=True))
    for _ in range(2):
        with pytest.warns(Odd, match="odd ids") as caught:
            query.collect(engine=engine)
        assert [each.filename for each in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error", Odd)
        with pytest.raises(Odd):
            query.execute(engine=engine)


def test_an_open_file_is_read_on_the_driver(engine, rows, table, tmp_path):
    rows.write_ipc(tmp_path / "rows.ipc")
    with open(tmp_path / "rows.ipc", "rb") as file:
        queries = [pl.scan_ipc(file), table]
        with pytest.warns(spmd.FallbackWarning, match="The driver runs it alone"):
            answers = pl.collect_all(queries, engine=engine)
        assert "on the driver" in engine.explain(queries[0])
    for answer in answers:
        assert_frame_equal(answer, rows)
    buffer = io.BytesIO(rows.head(9).write_csv().encode())
    assert_frame_equal(pl.scan_csv(buffer).collect(engine=engine), rows.head(9))


def test_explain_and_graph(engine, table):
    for text in (engine.explain(totals(table)), engine.show_graph(totals(table), raw_output=True)):
        assert "shuffle" in text
        assert "result to the driver" in text


def test_profiles_and_trace_name_the_drivers_line(engine, table, tmp_path):
    totals(table).collect(engine=engine)
    latest = engine.profiles().filter(pl.col("query") == pl.col("query").last())
    engine.write_trace(tmp_path / "trace.json")

    assert set(latest["rank"]) == {0, 1, 2}
    assert latest["location"].str.starts_with("test_queries.py:").all()
    assert f"collect at {latest['location'][0]}" in (tmp_path / "trace.json").read_text()


def test_progress_shows_on_the_driver(engine, table, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_DELAY", 1.0)
    query = gated(table, tmp_path).collect(engine=engine, background=True)
    wait_until(lambda: "collect at test_queries.py" in capsys.readouterr().err)
    (tmp_path / "open").touch()
    query.fetch_blocking()
    assert "done after" in capsys.readouterr().err


def test_as_the_default_engine(engine, table, rows):
    with pl.Config(engine_affinity=engine):
        answer = totals(table).collect()
        assert rows.describe().height == 9
    assert_frame_equal(answer, totals(table).collect())


def test_batches(engine, table, rows):
    batches = list(table.collect_batches(engine=engine, chunk_size=7000))
    assert [len(each) for each in batches] == [7000] * 4 + [2000]
    assert_frame_equal(pl.concat(batches), rows)
    assert list(table.head(0).collect_batches(engine=engine)) == []


def test_an_unread_iterator_pauses_its_query_and_a_dropped_one_ends_it(engine, table, monkeypatch):
    added, original = [], BatchQueue.add
    monkeypatch.setattr(BatchQueue, "add", lambda *call: added.append(call) or original(*call))
    monkeypatch.setattr("polars_spmd.engine.remote.engine._BATCHES_AHEAD", 0)
    reader = table.collect_batches(engine=engine)
    wait_until(lambda: len(added) == 1)
    assert table.select(pl.len()).collect(engine=engine).item() == 30_000
    assert len(added) == 1
    del reader
    wait_until(lambda: not engine._queries._running)
    assert len(added) == 1


def test_batches_spill_on_the_driver_if_their_query_cannot_pause(engine, table, rows, monkeypatch):
    monkeypatch.setattr("polars_spmd.engine.remote.engine._BATCHES_AHEAD", 0)
    monkeypatch.setattr(RemoteQuery, "keeps_others_waiting", True)
    pool = engine._memory
    before = pool.statistics().spilled
    reader = table.collect_batches(engine=engine.with_options(memory_limit="1MiB"))
    wait_until(lambda: not engine._queries._running)
    assert pool.statistics().spilled > before
    assert_frame_equal(pl.concat(reader), rows)
    assert (pool.statistics().used, pool.statistics().open_files) == (0, 0)


def test_local_batches_are_for_the_function_of_run(engine, table, rows):
    with pytest.raises(spmd.SPMDError, match=r"engine that run\(\) gives"):
        engine.local_batches(table, 4000)
    held = table.execute(engine=engine).lazy()
    by_rank = engine.run(lambda rank, lf: [*rank.local_batches(lf, 4000)], held)
    assert [[*map(len, each)] for each in by_rank] == [[4000, 4000, 2000]] * 3
    assert_frame_equal(pl.concat(map(pl.concat, by_rank)), rows)


def tables_held(engine):
    return [
        on_worker(engine, at, lambda rank: sorted(each.height for each in rank._tables.values()))
        for at in range(3)
    ]


def test_execute_leaves_rows_on_the_workers_until_the_result_is_dropped(engine, table, rows):
    gc.collect()
    wait_until(lambda: tables_held(engine) == [[]] * 3)
    result = table.execute(engine=engine)
    later = totals(result.lazy())

    assert (result.n_rows_total, tables_held(engine)) == (30_000, [[10_000]] * 3)
    assert_frame_equal(result.head, rows.head(5))
    del result
    assert_frame_equal(later.collect(engine=engine), totals(table).collect())
    with pytest.raises(Exception, match="pass engine="):
        later.collect()
    del later
    gc.collect()
    wait_until(lambda: tables_held(engine) == [[]] * 3)


def test_a_result_of_execute_shows_its_rows(engine, table, rows, capsys):
    result = table.execute(engine=engine)
    result.lazy().show()
    result.lazy().filter(pl.col("id") > 29_000).show(2, tbl_hide_column_data_types=True)
    shown = capsys.readouterr().out
    rows.show()
    rows.filter(pl.col("id") > 29_000).show(2, tbl_hide_column_data_types=True)
    assert shown == capsys.readouterr().out
    assert str(rows.head()) in repr(result)
    for each in (result, result.lazy()):
        assert rows.head()._repr_html_() in each._repr_html_()


def test_executing_a_bare_frame_does_not_serialise_it(engine, rows, monkeypatch):
    monkeypatch.setattr(PortablePlans, "_source_for", None)
    result = rows.lazy().execute(engine=engine)
    assert_frame_equal(result.lazy().collect(engine=engine), rows)
    with pytest.raises(Exception, match="cannot be serialised"):
        pickle.dumps(result.lazy())
