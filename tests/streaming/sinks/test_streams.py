"""File objects and `sink_batches` callbacks are rank 0's alone."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.streaming.sinks import relay
from tests.streaming.sinks.support import SPLITS, TABLE, fails_cleanly, spread
from tests.support.ranks import on_ranks


@pytest.mark.parametrize(("kind", "buffer"), [("csv", io.StringIO), ("parquet", io.BytesIO)])
def test_only_rank_0_writes_its_file_object(kind, buffer):
    def work(engine):
        file = None if engine.rank == 2 else buffer()
        getattr(spread(engine), f"sink_{kind}")(file, engine=engine)
        return file and file.getvalue()

    first, second, _ = on_ranks(work)
    assert_frame_equal(getattr(pl, f"read_{kind}")(buffer(first)), TABLE)
    assert not second


def test_a_file_object_that_fails_raises_everywhere(tmp_path):
    class Full(io.RawIOBase):
        def write(self, _data):
            raise OSError("no room")

    with pytest.raises(Exception, match="no room") as plain:
        TABLE.lazy().sink_csv(Full())
    fails_cleanly(
        tmp_path, lambda engine: spread(engine).sink_csv(Full(), engine=engine), plain.type
    )


@pytest.mark.parametrize("heights", SPLITS.values(), ids=SPLITS)
def test_batches_come_in_order_and_in_chunks(heights):
    def work(engine):
        batches = []
        function = batches.append if engine.rank < 2 else lambda _: batches.append("rank 2")
        spread(engine, TABLE, heights).sink_batches(function, chunk_size=6, engine=engine)
        return batches

    first, *others = on_ranks(work, strategy="shuffle")
    assert [len(batch) for batch in first] == [6, 6, 6, 2]
    assert_frame_equal(pl.concat(first), TABLE)
    assert others == [[], []]


@pytest.mark.parametrize("wanted", [1, 8, 12])
def test_a_callback_that_returns_true_ends_the_query(monkeypatch, wanted):
    monkeypatch.setattr(relay, "RUN_AHEAD_BYTES", 0)

    def work(engine):
        seen = []

        def take(batch):
            seen.append(batch["n"].item())
            return len(seen) == wanted

        spread(engine).sink_batches(take, chunk_size=1, engine=engine)
        return seen, spread(engine).select(pl.len()).collect(engine=engine).item()

    assert on_ranks(work, strategy="shuffle") == [([*range(wanted)], 20), ([], 20), ([], 20)]


def test_an_error_in_the_callback_keeps_its_type(tmp_path):
    def take(_batch):
        raise KeyError("unwelcome")

    fails_cleanly(
        tmp_path, lambda engine: spread(engine).sink_batches(take, engine=engine), KeyError
    )


def test_rank_0_is_sent_no_more_than_it_can_write(monkeypatch):
    """Rank 1 has computed all its rows while rank 0 is still at its first."""
    rows = 200
    has_computed, sent_by_then = threading.Event(), []
    sent = []
    supplier = relay._Supplier
    start, serve = supplier.__init__, supplier._serve

    def counting(self, context, exchange, send, requests):
        def noting(batch, ranks):
            sent.append(batch)
            send(batch, ranks)

        start(self, context, exchange, noting, requests)

    def serving(self, *, until_bytes):
        if until_bytes == 0:
            has_computed.set()
        serve(self, until_bytes=until_bytes)

    monkeypatch.setattr(supplier, "__init__", counting)
    monkeypatch.setattr(supplier, "_serve", serving)

    def take(_batch):
        assert has_computed.wait(30)
        sent_by_then.append(len(sent))

    def work(engine):
        table = spread(engine, pl.DataFrame({"n": range(rows)}), [1])
        table.sink_batches(take, chunk_size=1, engine=engine)

    on_ranks(work, 2, "shuffle")
    assert len(sent_by_then) == rows
    # Polars itself reads a few batches ahead of its sink.
    assert max(count - written for written, count in enumerate(sent_by_then)) < rows // 4


@pytest.mark.parametrize(
    "write",
    [
        lambda table, engine: table.sink_csv(io.BytesIO(), engine=engine),
        lambda table, engine: table.sink_batches(print, engine=engine),
    ],
)
def test_they_need_a_named_scope_on_another_thread(write):
    def work(engine):
        with ThreadPoolExecutor(1) as pool:
            return type(pool.submit(write, spread(engine), engine).exception())

    assert on_ranks(work) == [spmd.ScopeError] * 3
