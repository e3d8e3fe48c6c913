"""A sink without `engine=` writes its rows once, however many ranks come with them."""

import asyncio
import inspect
import io
import os
import sqlite3
import threading
import warnings

import polars as pl
import pytest
from polars import collect_all
from polars.io.plugins import register_io_source
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.engine.duplicate_sinks import claims, keys
from polars_spmd.streaming.dsl import fingerprint
from polars_spmd.streaming.dsl.steps import StepReader
from tests.streaming.sinks.support import TABLE, contents, iceberg_catalog
from tests.support.mpi_launch import run_script
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.timeout(60)

LARGE = pl.DataFrame({"n": range(100_000), "key": ["a", "b"] * 50_000})
ONCE = ["refused", "refused", "wrote"]
EACH = ["wrote"] * 3


def attempt(write, *args):
    try:
        write(*args)
    except spmd.SPMDError as error:
        if "they were written once." not in str(error) or "engine=" not in str(error):
            raise
        return "refused"
    return "wrote"


def outcomes(write):
    return sorted(on_ranks(lambda engine: attempt(write, engine.rank)))


def in_turn(write, order=(0, 1, 2)):
    """By rank. Each starts when the one before it has ended."""

    def work(engine):
        for rank in order:
            if rank == engine.rank:
                outcome = attempt(write, rank)
            engine.comm.barrier()
        return outcome

    return on_ranks(work)


def key(frame, target="/out.csv", **options):
    (only,) = keys.of_call("sink_csv", frame, [target], options)
    return only


@pytest.mark.parametrize("format", ["parquet", "ipc", "csv", "ndjson"])
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "target", [str, lambda path: f"file://{path}", lambda path: pl.PartitionBy(path, key="key")]
)
def test_files(tmp_path, format, lazy, target):
    def write(folder):
        sink = getattr(TABLE.lazy(), f"sink_{format}")
        result = sink(target(tmp_path / folder / "out"), lazy=lazy, mkdir=True)
        return result.collect() if lazy else result

    write("plain")
    assert outcomes(lambda _: write("ranks")) == ONCE
    assert contents(tmp_path / "ranks") == contents(tmp_path / "plain")


@pytest.mark.parametrize("options", [{}, {"delta_write_options": {"name": "table"}}])
@pytest.mark.parametrize("rows", [TABLE, LARGE], ids=["small", "large"])
def test_delta(tmp_path, options, rows):
    pytest.importorskip("deltalake")
    assert outcomes(lambda _: rows.lazy().sink_delta(tmp_path, mode="append", **options)) == ONCE
    assert_frame_equal(pl.read_delta(str(tmp_path)), rows, check_row_order=False)


def test_a_delta_table_that_is_appended_to_itself(tmp_path):
    deltalake = pytest.importorskip("deltalake")
    TABLE.write_delta(tmp_path)

    def write(_):
        pl.scan_delta(str(tmp_path)).sink_delta(deltalake.DeltaTable(tmp_path), mode="append")

    assert in_turn(write) == ["wrote", "refused", "refused"]
    assert pl.read_delta(str(tmp_path)).height == 2 * TABLE.height


def test_different_delta_tables_as_sources(tmp_path):
    deltalake = pytest.importorskip("deltalake")
    for rank in range(3):
        TABLE.write_delta(tmp_path / str(rank))

    def write(rank):
        source = pl.scan_delta(deltalake.DeltaTable(tmp_path / str(rank)))
        source.sink_csv(tmp_path / "out.csv")

    assert in_turn(write) == EACH


def test_a_delta_merge_is_claimed_when_it_is_executed(tmp_path):
    pytest.importorskip("deltalake")
    TABLE.write_delta(tmp_path)
    merge = {"predicate": "s.n = t.n", "source_alias": "s", "target_alias": "t"}

    def write(_):
        merger = TABLE.lazy().sink_delta(tmp_path, mode="merge", delta_merge_options=merge)
        merger.when_matched_update({"x": "t.x + 1"}).execute()

    assert outcomes(write) == ONCE
    assert_frame_equal(pl.read_delta(str(tmp_path)).sort("n"), TABLE.with_columns(pl.col("x") + 1))


@pytest.mark.parametrize("by_name", [False, True])
def test_iceberg(tmp_path, by_name):
    catalog = iceberg_catalog(tmp_path)

    def write(_):
        if by_name:
            TABLE.lazy().sink_iceberg("space.table", mode="append", catalog=catalog)
        else:
            TABLE.lazy().sink_iceberg(catalog.load_table("space.table"), mode="append")

    assert outcomes(write) == ONCE
    assert_frame_equal(pl.scan_iceberg(catalog.load_table("space.table")).collect(), TABLE)


def awaited(start):
    async def main():
        return await start()

    return asyncio.run(main())


@pytest.mark.parametrize("rows", [TABLE, LARGE], ids=["small", "large"])
@pytest.mark.parametrize(
    "run",
    [
        lambda sink: sink.collect(),
        lambda sink: sink.execute(),
        lambda sink: sink.collect(background=True).fetch_blocking(),
        lambda sink: pl.collect_all(iter([TABLE.lazy(), sink])),
        lambda sink: collect_all([sink]),
        lambda sink: pl.collect_all([sink], lazy=True).collect(),
        lambda sink: awaited(sink.collect_async),
        lambda sink: awaited(lambda: pl.collect_all_async([sink])),
    ],
)
def test_ways_to_run_a_lazy_sink_made_before_the_engine(tmp_path, run, rows):
    sink = rows.lazy().sink_parquet(tmp_path / "out", lazy=True)
    assert outcomes(lambda _: run(sink.clone())) == ONCE
    assert_frame_equal(pl.read_parquet(tmp_path / "out"), rows)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize("format", ["csv", "delta"])
def test_a_late_rank_is_refused_after_the_sink_has_changed_its_input(tmp_path, order, format):
    if format == "delta":
        pytest.importorskip("deltalake")
        TABLE.write_delta(tmp_path)
    else:
        TABLE.write_csv(tmp_path / "old.csv")

    def write(_):
        if format == "delta":
            rows = pl.scan_delta(str(tmp_path)).with_columns(pl.col("n") + 1)
            rows.sink_delta(tmp_path, mode="overwrite")
        else:
            pl.scan_csv(tmp_path / "*.csv").sink_csv(tmp_path / "new.csv")

    found = in_turn(write, order)
    assert [found[rank] for rank in order] == ["wrote", "refused", "refused"]
    if format == "delta":
        assert sorted(pl.read_delta(str(tmp_path))["n"]) == list(range(1, 21))


def test_an_input_that_has_changed_gives_different_rows(tmp_path):
    def write(rank):
        TABLE.head(rank + 1).write_csv(tmp_path / "in.csv")
        pl.scan_csv(tmp_path / "in*.csv").sink_csv(tmp_path / "out.csv")

    assert in_turn(write) == EACH


@pytest.fixture
def waiting(monkeypatch):
    """Set once two ranks have been told to wait."""
    event, told, apply = threading.Event(), set(), claims._ClaimTable._apply

    def spy(ledger, message):
        answer = apply(ledger, message)
        if answer.must_wait:
            told.add(message.rank)
        if len(told) == 2:
            event.set()
        return answer

    monkeypatch.setattr(claims._ClaimTable, "_apply", spy)
    return event


def held_until(event, *, fail_once=None):
    def hold(frame):
        assert event.wait(20)
        if fail_once is not None and fail_once.acquire(blocking=False):
            raise OSError("the disk is full")
        return frame

    return TABLE.lazy().map_batches(hold, schema=TABLE.schema)


def test_a_rank_is_refused_only_after_the_write_has_ended(tmp_path, waiting):
    def work(_):
        outcome = attempt(held_until(waiting).sink_parquet, tmp_path / "out")
        assert_frame_equal(pl.read_parquet(tmp_path / "out"), TABLE)
        return outcome

    assert sorted(on_ranks(work)) == ONCE


def test_a_write_that_fails_leaves_the_rows_to_another_rank(tmp_path, waiting):
    first = threading.Lock()

    def work(_):
        try:
            return attempt(held_until(waiting, fail_once=first).sink_parquet, tmp_path / "out")
        except OSError:
            return "failed"

    assert sorted(on_ranks(work)) == ["failed", "refused", "wrote"]
    assert_frame_equal(pl.read_parquet(tmp_path / "out"), TABLE)


def test_a_rank_that_comes_after_the_engine_has_failed(tmp_path):
    written, found = threading.Event(), []

    def work(engine):
        if engine.rank == 1:
            assert written.wait(20)
        if engine.rank == 2:
            with pytest.raises(spmd.SPMDError):
                engine.comm.barrier()
            found.append(attempt(TABLE.lazy().sink_csv, tmp_path / "other.csv"))
            found.append(attempt(TABLE.lazy().sink_csv, tmp_path / "out.csv"))
            return
        TABLE.lazy().sink_csv(tmp_path / "out.csv")
        written.set()
        engine.comm.barrier()

    with pytest.raises(spmd.SPMDError, match="written once"):
        on_ranks(work)
    assert found == ["wrote", "refused"]


def test_a_loop_writes_once_each_time(tmp_path):
    def work(_):
        return [attempt(TABLE.lazy().sink_csv, tmp_path / "out.csv") for _ in range(4)]

    assert [sorted(each) for each in zip(*on_ranks(work), strict=True)] == [ONCE] * 4


@pytest.mark.parametrize("rank", range(3))
def test_one_rank_alone_while_the_others_close(tmp_path, rank):
    def work(engine):
        for _ in range(2 if engine.rank == rank else 0):
            TABLE.lazy().sink_csv(tmp_path / "out.csv")

    on_ranks(work)
    assert_frame_equal(pl.read_csv(tmp_path / "out.csv"), TABLE)


def adding(number):
    return lambda series: series + number


def named(rank):
    return lambda _: f"{rank}.csv"


@pytest.mark.parametrize("rows", [TABLE, LARGE], ids=["small", "large"])
@pytest.mark.parametrize(
    "query",
    [
        lambda rows, rank: rows.with_columns(pl.col("n") + rank).lazy(),
        lambda rows, rank: rows.lazy().filter(pl.col("n") % 3 == rank),
        lambda rows, rank: rows.lazy().filter(pl.col("n").is_in([*range(50), 50 + rank])),
        lambda rows, rank: rows.lazy().select(pl.col("n").shuffle(rank)),
        lambda rows, rank: rows.lazy().slice(rank, 1),
        lambda rows, rank: rows.lazy().join(TABLE.head(rank + 1).lazy(), on="n"),
        lambda rows, rank: rows.sample(fraction=1, shuffle=True, seed=rank).lazy().head(2),
        lambda rows, rank: rows.lazy().select(pl.col("n").map_batches(adding(rank), pl.Int64)),
    ],
)
def test_only_equal_rows_are_refused(tmp_path, rows, query):
    assert in_turn(lambda rank: query(rows, rank).sink_csv(tmp_path / "out.csv")) == EACH
    assert outcomes(lambda _: query(rows, 1).sink_csv(tmp_path / "out.csv")) == ONCE


@pytest.mark.parametrize(
    "write",
    [
        lambda path, rank: TABLE.lazy().sink_csv(path / f"{rank}.csv"),
        lambda path, rank: TABLE.lazy().sink_csv(
            pl.PartitionBy(path, file_path_provider=named(rank), max_rows_per_file=99)
        ),
        lambda path, rank: (
            LARGE.lazy()
            .sink_csv(
                pl.PartitionBy(path, file_path_provider=named(rank), key=pl.lit(1)), lazy=True
            )
            .collect()
        ),
        lambda path, _: TABLE.lazy().sink_csv(path / "out", engine="streaming"),
        lambda path, _: TABLE.lazy().sink_csv(path / "out", lazy=True).collect(engine="in-memory"),
        lambda path, _: collect_all([TABLE.lazy().sink_csv(path / "o", lazy=True)], engine="cpu"),
        lambda path, _: TABLE.lazy().select(pl.col("n").shuffle()).sink_csv(path / "out"),
        lambda path, _: LARGE.lazy().select(pl.col("n").shuffle()).sink_csv(path / "out"),
        lambda path, _: TABLE.write_parquet(path / "out"),
        lambda _, __: TABLE.lazy().sink_csv(io.BytesIO()),
        lambda _, __: TABLE.lazy().sink_csv(io.BytesIO(), lazy=True).collect(),
        lambda _, __: TABLE.lazy().sink_csv(os.devnull),
        lambda _, __: TABLE.lazy().sink_batches(lambda _: None, lazy=True).collect(),
    ],
)
def test_what_each_rank_may_write(tmp_path, write):
    assert in_turn(lambda rank: write(tmp_path, rank)) == EACH


def test_a_function_that_reads_the_engine_gives_different_rows(tmp_path):
    def work(engine):
        column = pl.col("n").map_batches(lambda series: series + engine.rank, pl.Int64)
        return attempt(TABLE.lazy().select(column).sink_csv, tmp_path / "out.csv")

    assert on_ranks(work) == EACH


def test_a_function_that_holds_a_connection_is_still_compared():
    def query():
        connection = sqlite3.connect(":memory:")
        return TABLE.lazy().select(pl.col("n").map_batches(lambda n: connection and n, pl.Int64))

    assert key(query()) == key(query()) != key(TABLE.lazy())


def test_a_path_on_a_hosts_own_disk_is_that_hosts(monkeypatch):
    def keys_on_two_hosts(is_shared):
        monkeypatch.setattr(keys, "_is_shared", lambda _: is_shared)
        for host in (b"one", b"two"):
            monkeypatch.setattr(keys, "this_host", lambda host=host: host)
            yield key(TABLE.lazy())

    assert len(set(keys_on_two_hosts(is_shared=False))) == 2
    assert len(set(keys_on_two_hosts(is_shared=True))) == 1


def test_servers_count_and_credentials_do_not():
    def url_keys(port, secret):
        url = "s3://bucket/out.csv"
        options = {"aws_endpoint_url": f"http://127.0.0.1:{port}", "aws_secret_access_key": secret}
        sink = TABLE.lazy().sink_csv(
            url, storage_options=options, credential_provider=None, lazy=True
        )
        return {key(TABLE.lazy(), url, storage_options=options), *keys.of_lazy_sinks([sink])}

    assert len(url_keys(1, "a")) == 2
    assert url_keys(1, "a") == url_keys(1, "b")
    assert not url_keys(1, "a") & url_keys(2, "a")
    writes = keys.of_call("sink_csv", TABLE.lazy(), ["http://me:secret@127.0.0.1/a?sig=secret"], {})
    assert writes
    assert "secret" not in str(writes)


def test_a_large_frame_is_not_serialised(tmp_path, monkeypatch):
    TABLE.write_parquet(tmp_path / "in")
    monkeypatch.delattr(pl.LazyFrame, "serialize")
    query = LARGE.lazy().filter(pl.col("n") > 3).group_by("key").agg(pl.col("n").sum()).sort("n")
    for frame in LARGE.lazy(), query, query.join(pl.scan_parquet(tmp_path / "in"), on="key"):
        assert key(frame)
        assert keys.of_lazy_sinks([frame.sink_csv(tmp_path / "out", lazy=True)])


def test_sources_that_call_python_beside_a_large_frame(tmp_path):
    pytest.importorskip("deltalake")
    TABLE.write_delta(tmp_path)
    plugin = register_io_source(lambda *_: iter([TABLE]), schema=lambda: TABLE.schema)
    piped = TABLE.lazy().pipe_with_schema(lambda frame, _: frame)
    for source in pl.scan_delta(str(tmp_path)), plugin, piped, pl.concat([piped, piped.head()]):
        assert key(LARGE.lazy().join(source, on="n"))


def test_a_querys_fingerprint_stays_the_same(tmp_path):
    TABLE.write_parquet(tmp_path / "in")
    frame = pl.scan_parquet(tmp_path / "in").filter(pl.col("n") > 3)
    before = fingerprint.describe([StepReader().read(frame)]), key(frame)
    assert (fingerprint.describe([StepReader().read(frame)]), key(frame)) == before


def test_polars_is_changed_only_while_an_engine_is_open(tmp_path):
    def functions():
        return pl.LazyFrame.collect, pl.LazyFrame.sink_csv, pl.collect_all

    before = functions()
    assert on_ranks(lambda _: functions(), 1) == [before]
    during = on_ranks(lambda _: functions())[0]
    assert during != before
    assert [*map(inspect.signature, during)] == [*map(inspect.signature, before)]
    with pytest.raises(ZeroDivisionError):
        on_ranks(lambda _: 1 / 0)
    assert functions() == before


def test_warnings_point_at_the_program(tmp_path):
    def work(engine):
        if engine.rank == 1:
            TABLE.lazy().sink_parquet(tmp_path / "out", sinked_paths_callback=lambda _: None)
            TABLE.lazy().collect(background=True).fetch_blocking()

    with pl.Config(warn_unstable=True), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        on_ranks(work)
    wanted = [each for each in caught if "sinked_paths" in str(each) or "background" in str(each)]
    assert [each.filename for each in wanted] == [__file__] * 2


def test_mpi_ranks(tmp_path):
    pytest.importorskip("deltalake")
    script = f"""
        import os
        from concurrent.futures import ThreadPoolExecutor
        import polars as pl
        import polars_spmd as spmd

        os.chdir({str(tmp_path)!r})
        WORDS = {{"some", "words", "in", "a", "set"}}
        rows = pl.LazyFrame({{"n": range(1000)}})
        large = pl.select(n=pl.int_range(100_000), key=pl.lit("a", pl.Categorical)).lazy()

        def mapped(function):
            return rows.select(pl.col("n").map_batches(function, pl.Int64))

        def count_writers(frame, name):
            try:
                frame.sink_csv(name)
            except spmd.SPMDError:
                return 0
            return 1

        with spmd.SPMDEngine() as engine:
            RANK = engine.rank
            with ThreadPoolExecutor() as pool:
                wrote = [
                    count_writers(mapped(lambda n: n + len(WORDS)), "a"),
                    count_writers(mapped(lambda n: n + RANK), "b"),
                    count_writers(large.filter(pl.col("n") > 3), "c"),
                    pool.submit(count_writers, rows, "d").result(),
                ]
            assert [*map(sum, zip(*engine.comm.allgather(wrote)))] == [1, 3, 1, 1]
            with pl.Config(engine_affinity=engine):
                rows.sink_csv("e")
                pl.collect_all([rows.sink_csv("f", lazy=True)])
            rows.sink_delta("table", mode="append")
    """
    job = run_script(script, 3, check=False, timeout=50)
    assert job.returncode != 0
    assert "they were written once" in job.stderr, job.stderr
    assert pl.read_csv(tmp_path / "f").height == 1000
    assert pl.read_delta(str(tmp_path / "table")).height == 1000
