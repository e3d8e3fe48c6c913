"""`from_map`: the frames of a function of items, each loaded by one rank and once."""

import os
import sqlite3
import threading
from collections import Counter
from contextlib import closing
from functools import partial

import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from tests.streaming.scans.support import table
from tests.support.mpi_launch import run_script
from tests.support.ranks import on_ranks

c = pl.col
SCHEMA = table(0).schema
WHOLE = table(50)


def ten_rows(item):
    return table(10, 10 * item)


def logged(loads, items=range(5)):
    def load(item):
        loads.append(item)
        return ten_rows(item)

    return spmd.from_map(load, items, schema=SCHEMA)


def collected(query, *arguments, **options):
    return on_ranks(lambda engine: query.collect(engine=engine), *arguments, **options)[-1]


@pytest.mark.parametrize("count", [0, 1, 5])
@pytest.mark.parametrize("ranks", [1, 3, 7])
def test_ranks_load_consecutive_items(count, ranks):
    loads = []
    source = logged(loads, (item for item in range(count)))
    parts = on_ranks(lambda engine: engine.collect_local(source), ranks)
    assert_frame_equal(pl.concat(parts), table(10 * count))
    assert sorted(loads) == [*range(count)]
    assert max(map(len, parts)) == 10 * -(-count // ranks)
    assert_frame_equal(source.collect(), table(10 * count))


def yielding(item):
    yield ten_rows(item).head(3)
    yield pl.DataFrame()
    yield ten_rows(item).lazy().slice(3)


@pytest.mark.parametrize("local_engine", ["streaming", "in-memory"])
@pytest.mark.parametrize("load", [yielding, lambda item: ten_rows(item).partition_by("id")])
def test_an_item_may_have_several_frames(load, local_engine):
    source = spmd.from_map(load, [3, 0, 0, 4], schema=SCHEMA)
    expected = pl.concat(map(ten_rows, [3, 0, 0, 4]))
    assert_frame_equal(collected(source, local_engine=local_engine), expected)
    assert_frame_equal(source.collect(engine=local_engine), expected)


QUERIES = {
    "self-join": lambda t: t.join(t, on="name").sort("id", "id_right"),
    "filtered self-join": lambda t: (
        t.filter(c("id") > 7).select("id").join(t.filter(c("price") < 9), on="id").sort("id")
    ),
    "concat": lambda t: pl.concat([t.head(12), t, t.filter(c("id") % 2 == 0)]),
    "window": lambda t: t.with_columns(c("price") - c("price").mean().over("name")),
    "median": lambda t: t.filter(c("price") > c("price").median()),
    "count": lambda t: t.select(pl.len()),
    "tail": lambda t: t.filter(c("id") % 3 == 0).tail(4),
}


@pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)
def test_each_item_is_loaded_once_a_query(query):
    loads, expected = [], query(WHOLE.lazy()).collect()
    frame = query(logged(loads))
    plain = [partial(frame.collect, engine=each) for each in ("in-memory", "streaming")]
    ranks = [partial(collected, frame, *each) for each in [(1,), (3, "sampled"), (7, "spill")]]
    for run in [*plain, *ranks]:
        assert_frame_equal(run(), expected)
        assert sorted(loads) == [0, 1, 2, 3, 4]
        loads.clear()


def test_queries_that_are_collected_together_share_their_items():
    loads = []
    source = logged(loads)
    queries = [source.select(c("id").sum()), source.select(c("price").max())]
    total, most = on_ranks(lambda engine: pl.collect_all(queries, engine=engine))[0]
    assert (total.item(), most.item(), sorted(loads)) == (1225, 12.25, [0, 1, 2, 3, 4])


def test_planning_loads_nothing():
    loads = []
    source = logged(loads).filter(c("id") > 3).select("id")
    text = on_ranks(lambda engine: engine.explain(source))[0]
    assert "from_map logged.<locals>.load of 5 items: id" in text
    assert source.collect_schema().names() == ["id"]
    assert "PYTHON" in source.explain()
    assert loads == []


def test_a_head_stops_early():
    loads = []
    source = logged(loads, range(30_000))
    for engine in ("in-memory", "streaming"):
        assert_frame_equal(source.head(15).collect(engine=engine), table(15))
        assert loads == [0, 1]
        loads.clear()
    assert_frame_equal(collected(source.head(15)), table(15))
    assert sorted(loads) == [0, 1, 10_000, 10_001, 20_000, 20_001]
    loads.clear()
    assert collected(source.filter(c("id") % 10 == 0).head(2))["id"].to_list() == [0, 10]
    assert len(loads) < 1000


def test_rows_stream_through_a_query():
    """Arrow counts the bytes of the frames that are still alive."""
    alive, before = [], pa.total_allocated_bytes()

    def load(_item):
        alive.append(pa.total_allocated_bytes() - before)
        return pl.from_arrow(pa.table({"n": pa.repeat(1, 1 << 17)}))

    query = spmd.from_map(spmd.rank_local(load), range(1000), schema={"n": pl.Int64}).sum()
    for run in (partial(collected, query, 2), partial(query.collect, engine="streaming")):
        assert run().item() == 1000 << 17
    assert max(alive) < (32 + 8 * pl.thread_pool_size()) << 20


def test_a_generator_stays_on_one_thread_and_is_closed():
    closed = threading.Semaphore(0)

    def load(count):
        with closing(sqlite3.connect(":memory:")) as connection:
            try:
                for number in range(count):
                    rows = connection.execute("SELECT ?", [number]).fetchall()
                    yield pl.DataFrame(rows, schema=["n"], orient="row")
            finally:
                connection.execute("SELECT 1")
                closed.release()

    source = spmd.from_map(load, [10**9], schema={"n": pl.Int64})
    query = source.select(c("n").map_batches(lambda n: n, pl.Int64, is_elementwise=True)).head(300)
    for run in (partial(collected, query), partial(query.collect, engine="streaming")):
        assert run()["n"].to_list() == [*range(300)]
        assert closed.acquire(timeout=30)


def test_a_failure_stops_the_other_ranks_between_items():
    def load(item):
        if item == 0:
            raise KeyError("no such sheet")
        while True:
            yield pl.DataFrame()

    source = spmd.from_map(load, range(3), schema=SCHEMA)

    def work(engine):
        with pytest.raises(KeyError, match=r"(?s)no such sheet.*for item 0 \(0\)"):
            source.collect(engine=engine)
        return spmd.from_map(ten_rows, [0], schema=SCHEMA).collect(engine=engine).height

    assert on_ranks(work) == [10] * 3


WRONG = {
    "a type": (lambda rows: rows.cast({"id": pl.Int32}), pl.exceptions.SchemaError),
    "a missing column": (lambda rows: rows.drop("price"), pl.exceptions.SchemaError),
    "another column": (lambda rows: rows.with_columns(more=1), pl.exceptions.SchemaError),
    "the order": (lambda rows: rows.select("price", "name", "id"), pl.exceptions.SchemaError),
    "no frame": (lambda rows: None, TypeError),
    "a dictionary": (lambda rows: rows.to_dict(), TypeError),
}


@pytest.mark.parametrize(("spoil", "error"), WRONG.values(), ids=WRONG)
def test_a_frame_that_does_not_match_names_its_item(spoil, error):
    def load(name):
        return spoil(table(2)) if name == "b.xlsx" else table(2)

    query = spmd.from_map(load, ["a.xlsx", "b.xlsx"], schema=SCHEMA).select("name")
    message = r"load of from_map, for item 1 \('b.xlsx'\), returned"
    with pytest.raises(error, match=message):
        collected(query)
    with pytest.raises((error, pl.exceptions.ComputeError), match=message):
        query.collect()


def test_columns_of_only_nulls_take_the_declared_type():
    source = spmd.from_map(lambda v: pl.DataFrame({"a": v}), [[], [None], [2]], schema={"a": int})
    assert_frame_equal(collected(source), pl.DataFrame({"a": [None, 2]}))


@pytest.mark.parametrize(
    "item",
    [
        "postgresql://ann:hunter2@db/shop",
        "host=db password=hunter2",
        ("ann", "hunter2"),
        {"password": "hunter2"},
    ],
)
def test_an_item_that_may_hold_a_password_is_named_by_its_position(item):
    with pytest.raises(TypeError, match="for item 0, returned") as caught:
        collected(spmd.from_map(lambda _: None, [item], schema=SCHEMA))
    assert "hunter2" not in "".join([str(caught.value), *getattr(caught.value, "__notes__", ())])


class Span:
    __slots__ = ("start",)

    def __init__(self, start):
        self.start = start


def entry_of(folder, rank):
    return sorted(os.scandir(folder), key=lambda each: each.name)[rank]


DIFFERENT_ITEMS = {
    "a value": lambda rank, _: [f"postgresql://ann:hunter2@db{rank}/shop"],
    "the count": lambda rank, _: range(rank),
    "the order": lambda rank, _: [rank, 1 - rank],
    "an object": lambda rank, _: [Span(rank)],
    "another package's object": lambda rank, _: [pa.field(str(rank), pa.int8())],
    "a directory entry": lambda rank, folder: [entry_of(folder, rank)],
    "a closure": lambda rank, _: [lambda: rank],
    "a partial": lambda rank, _: [partial(ten_rows, rank)],
}


@pytest.mark.parametrize("items", DIFFERENT_ITEMS.values(), ids=DIFFERENT_ITEMS)
def test_ranks_with_other_items_are_refused(items, tmp_path):
    for name in "ab":
        (tmp_path / name).touch()

    def work(engine):
        def source(rank):
            load = spmd.rank_local(lambda _: table(1))
            return spmd.from_map(load, items(rank, tmp_path), schema=SCHEMA)

        with pytest.raises(spmd.CollectiveMismatchError, match="other items on rank 1") as caught:
            source(engine.rank).collect(engine=engine)
        assert "hunter2" not in str(caught.value)
        return source(1).collect(engine=engine).height

    assert on_ranks(work, 2) == [len(items(1, tmp_path))] * 2


def test_ranks_with_another_function_are_refused():
    def work(engine):
        address = f"postgresql://ann:hunter2@db{engine.rank}/shop"

        def load(_item):
            yield table(len(address))

        functions = [lambda _: table(1), lambda _: table(2)]
        for each in (load, functions[engine.rank], partial(table, first=engine.rank)):
            with pytest.raises(spmd.CollectiveMismatchError, match="rank_local") as caught:
                spmd.from_map(each, [1, 2], schema=SCHEMA).collect(engine=engine)
            assert "hunter2" not in str(caught.value)
        own = spmd.from_map(spmd.rank_local(functions[engine.rank]), [1, 2], schema=SCHEMA)
        return own.collect(engine=engine).height

    assert on_ranks(work, 2) == [3, 3]


def test_a_function_with_state_falls_back():
    def work(engine):
        seen = Counter()

        def load(_item):
            seen["rows"] += 10
            return table(10, seen["rows"] - 10)

        return spmd.from_map(load, range(5), schema=SCHEMA).collect(engine=engine)

    with pytest.raises(spmd.FallbackError, match=r"from_map.*changes the variable `seen"):
        on_ranks(work)
    assert_frame_equal(on_ranks(work, fallback="silent")[1], WHOLE)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fn": "read"}, TypeError, "a function of one item, not str"),
        ({"items": "a.xlsx"}, TypeError, "iterable of items, not str"),
        ({"items": 5}, TypeError, "iterable of items, not int"),
        ({"items": WHOLE}, TypeError, "iterable of items, not DataFrame"),
        ({"schema": {}}, ValueError, "at least one column"),
        ({"schema": None}, ValueError, "at least one column"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        spmd.from_map(**{"fn": ten_rows, "items": [1], "schema": SCHEMA} | arguments)


def test_under_mpirun_with_the_engine_as_polars_default():
    source = """
        import polars as pl, polars_spmd as spmd

        loads = []

        def load(item):
            loads.append(item)
            return pl.LazyFrame({"item": [item] * 3}).collect()  # One rank's own query.

        with spmd.SPMDEngine(fallback="raise") as engine:
            pl.Config.set_engine_affinity(engine)
            rows = spmd.from_map(load, [7, 5], schema={"item": pl.Int64})
            both = pl.concat([rows, rows]).collect()["item"].to_list()
            assert both == [7, 7, 7, 5, 5, 5] * 2, both
            assert engine.comm.allgather(loads) == [[], [7], [5]]
            print("ok")
    """
    assert run_script(source, 3, env={"POLARS_MAX_THREADS": "1"}).stdout.count("ok") == 3
