"""`engine.profiles()`, and the log."""

import gc
import logging
import re
import threading
import time
import weakref

import polars as pl
import pytest

import polars_spmd as spmd
from polars_spmd.engine.profiling import all_ranks, history
from tests.collectives.support import PATIENCE, eventually
from tests.engine.profiling.support import (
    AWKWARD_SHOWN,
    SECRET_URL,
    awkward_query,
    freeze_progress_thread,
    last_query,
    steps_of,
)
from tests.engine.support import Endless, assert_usable, fails_on, held_table, own_numbers
from tests.support.ranks import on_ranks

c = pl.col
FACTS = pl.select(v=pl.int_range(600)).with_columns(k=c("v") % 60).lazy()
NAMES = pl.select(k=pl.int_range(60)).with_columns(g=c("k") % 7).lazy()
JOINED = FACTS.filter(c("v") != 5).join(NAMES, on="k")


def profiled(query, strategy="by size", settings=None, **options):
    def work(engine):
        query.collect(engine=engine)
        return engine.profiles()

    return on_ranks(work, 3, strategy, settings, **options)[0]


def test_the_schema_is_the_same_before_any_query():
    empty = on_ranks(lambda engine: engine.profiles(), 1)[0]
    assert empty.is_empty()
    assert empty.schema == profiled(NAMES).schema
    assert empty.schema == {
        **dict.fromkeys(["query", "name", "call", "location", "status", "error"], pl.String),
        "rank": pl.Int64,
        "step": pl.String,
        **dict.fromkeys(["fragment", "exchange"], pl.Int64),
        **dict.fromkeys(["description", "strategy"], pl.String),
        "start": pl.Datetime("us", "UTC"),
        **dict.fromkeys(["seconds", "waiting_seconds"], pl.Float64),
        **dict.fromkeys(["rows", "bytes", "sent_rows", "sent_bytes", "spilled_bytes"], pl.Int64),
    }


def test_rank_0_sees_all_ranks_and_the_others_their_own():
    def work(engine):
        assert_usable(engine)
        alone = engine.profiles() if engine.rank == 0 else None
        assert_usable(engine)
        return alone, engine.profiles()

    (alone, root), (_, one), (_, two) = on_ranks(work)
    assert alone["rank"].unique().sort().to_list() == [0, 1, 2]
    assert root.select("query", "rank").n_unique() == 6
    assert root["status"].unique().to_list() == ["done"]
    assert root["location"].str.contains(r"^support\.py:\d+$").all()
    assert [set(each["rank"]) for each in (one, two)] == [{1}, {2}]
    assert one["description"].equals(root.filter(rank=1)["description"])


def test_numbers_and_descriptions_are_those_of_explain():
    query = JOINED.group_by("g").agg(c("v").median()).sort("g")
    explained = on_ranks(lambda engine: engine.explain(query), 1)[0]
    fragments = re.split(r"(?m)^fragment ", explained)[1:]
    profile = profiled(query, "shuffle", {"batch_rows": 100})
    assert set(profile.filter(step="fragment")["fragment"]) == set(range(len(fragments)))
    for row in profile.filter(c("fragment").is_not_null(), rank=1).iter_rows(named=True):
        text = fragments[row["fragment"]]
        if row["step"] == "fragment":
            assert all(f"  {line}" in text for line in row["description"].split("; "))
        elif f"exchange {row['exchange']}, {row['description']}" not in text:
            purpose = row["description"].partition(": ")[2]
            assert re.search(rf"{purpose} \([\d, ]*\b{row['exchange']}\b", text)


def test_rows_and_bytes_are_counted_on_each_rank():
    profile = profiled(FACTS.filter(c("v") < 450).group_by("k").agg(c("v").median()))
    assert steps_of(profile, "fragment", "filter")["rows"].to_list() == [200, 200, 50]
    shuffle = steps_of(profile, "exchange", "shuffle")
    assert (shuffle["rows"].sum(), shuffle["bytes"].sum()) == (450, 450 * 16)
    assert 0 < shuffle["sent_rows"].sum() < 450
    assert shuffle["sent_bytes"].equals(shuffle["sent_rows"] * 16)
    result = steps_of(profile, "exchange", "the result")
    assert result["rows"].to_list() == [60] * 3
    assert result["sent_rows"].equals(2 * steps_of(profile, "fragment", "group by")["rows"])
    assert profile["spilled_bytes"].sum() == 0


def test_a_slow_rank_has_the_time_in_its_fragment_and_the_others_wait():
    def work(engine):
        def slow(_seconds):
            if engine.rank == 1:
                eventually(lambda: len(at_the_end) == 2)
                time.sleep(0.1)

        def watched(rows):
            at_the_end.append(engine.rank)
            return rows

        table = held_table(engine, slow).select(
            c("n").map_batches(watched, is_elementwise=True, return_dtype=pl.Int64)
        )
        began = time.monotonic()
        table.group_by("n").agg(c("n").median().alias("m")).collect(engine=engine)
        took = time.monotonic() - began
        return took, engine.profiles()

    at_the_end = []
    took, profile = on_ranks(work)[0]
    assert steps_of(profile, "fragment", "partitioned table")["seconds"][1] >= 0.1
    assert steps_of(profile, "fragment")["waiting_seconds"].sum() == 0
    assert (profile["waiting_seconds"] <= profile["seconds"] + 1e-9).all()
    assert steps_of(profile, "exchange", "shuffle")["waiting_seconds"][0] > 0
    assert 0.1 <= profile.filter(rank=0)["seconds"].sum() <= took


HOT = pl.select(k=pl.repeat(7, 600, dtype=pl.Int64)).lazy().join(NAMES, on="k")
SUMS = FACTS.group_by("k").agg(c("v").sum())


@pytest.mark.parametrize(
    ("query", "forced", "fragment", "strategy"),
    [
        (JOINED, "all-gather", "join", "right side all-gathered; includes fragment 0"),
        (JOINED, "all-gather", "600 rows", "computed with fragment 2"),
        (JOINED, "shuffle", "join", "left side shuffled; right side shuffled"),
        (JOINED, "prune", "join", "left side filtered by the other's keys"),
        (JOINED, "unforced", "join", "on rank 0"),
        (HOT, "hot keys", "join", "hot keys spread"),
        (SUMS, "by size", "group by", "reduced on each rank first; shuffled"),
        (SUMS.group_by("k").len(), "by size", "len()", "in place"),
        (FACTS.map_batches(lambda rows: rows), "by size", "FALLBACK", "fallback"),
    ],
)
def test_the_strategy_is_the_one_that_ran(query, forced, fragment, strategy):
    profile = profiled(query, forced, {"batch_rows": 50}, fallback="silent")
    assert strategy in steps_of(profile, "fragment", fragment)["strategy"][0]


def test_reordered_joins_are_numbered_as_they_run():
    few = pl.select(g=pl.int_range(7), label=pl.int_range(7)).lazy().filter(c("label") == 3)
    query = JOINED.join(few, on="g").select(c("v").sum())
    planned = on_ranks(lambda engine: engine.explain(query), 1)[0].count("\nfragment") + 1
    fragments = steps_of(profiled(query, "sampled"), "fragment").filter(rank=0)
    joins = fragments.filter(c("description").str.starts_with("inner join"))
    assert sorted(fragments["fragment"]) == list(range(planned))
    by_number = joins.sort("fragment")["description"].str.extract(r"on (\w+)")
    assert by_number.to_list() == ["g", "k"]
    assert joins["strategy"].str.starts_with("reordered").all()
    assert not fragments["description"].str.starts_with("select").any()


def test_all_spill_is_in_the_profile():
    def work(engine):
        SUMS.sort("v").collect(engine=engine)
        return engine._runner.pool.statistics().spilled, engine.profiles()

    results = on_ranks(work, 2, "spill")
    profile = results[0][1]
    by_rank = profile.group_by("rank").agg(c("spilled_bytes").sum()).sort("rank")
    assert by_rank["spilled_bytes"].to_list() == [spilled for spilled, _ in results]
    assert (steps_of(profile, "exchange", "partial results")["spilled_bytes"] > 0).all()
    assert "in pieces" in steps_of(profile, "fragment", "group by")["strategy"][0]


def test_failed_running_and_cancelled_queries_are_there():
    def work(engine):
        with pytest.raises(pl.exceptions.InvalidOperationError):
            fails_on(engine, 1).collect(engine=engine)
        with pytest.raises(pl.exceptions.ColumnNotFoundError):
            NAMES.select("missing").collect(engine=engine)
        endless = Endless(engine)
        handle = endless.query.collect(engine=engine, background=True)
        assert endless.started.wait(PATIENCE)
        engine.comm.barrier()
        running = last_query(engine.profiles())
        engine.comm.barrier()
        handle.cancel()
        with pytest.raises(spmd.QueryCancelledError):
            handle.fetch_blocking()
        return running, engine.profiles()

    running, profile = on_ranks(work, 2)[0]
    assert set(running["status"]) == {"running"}
    assert set(steps_of(running, "fragment", "partitioned")["rank"]) == {0, 1}
    outcomes = profile.select("status", c("error").str.extract(r"\w+", 0), "rank")
    assert outcomes.unique(maintain_order=True).rows() == [
        (status, error, rank)
        for status, error in [
            ("failed", "InvalidOperationError"),
            ("failed", "ColumnNotFoundError"),
            ("cancelled", "QueryCancelledError"),
        ]
        for rank in (0, 1)
    ]


def test_user_text_stays_text_and_credentials_are_left_out():
    def refuse(_rows):
        raise OSError(f"\x1b[2J cannot read {SECRET_URL}")

    def work(engine):
        awkward_query().collect(engine=engine)
        with pytest.raises(OSError, match="cannot read"):
            NAMES.select(c("k").map_batches(refuse, pl.Int64, is_elementwise=True)).collect(
                engine=engine
            )
        return engine.profiles()

    profile = on_ranks(work, 2)[0]
    assert len(steps_of(profile, "exchange", AWKWARD_SHOWN)) == 2
    assert len(steps_of(profile, "fragment", "***@example.invalid")) == 2
    assert profile["error"][-1].startswith("OSError: \\x1b[2J cannot read")
    for text in profile.select(pl.col(pl.String)).unpivot()["value"].drop_nulls():
        assert text.isprintable()
        assert "hunter2" not in text


def test_only_recent_queries_are_kept_and_nothing_of_their_plans(monkeypatch):
    monkeypatch.setattr(history, "_RECENT_QUERIES", 2)

    def work(engine):
        class Model:
            def __call__(self, values):
                return values

        for number in range(6):
            model = Model()
            scored = c("n").map_batches(model, pl.Int64, is_elementwise=True)
            own_numbers(engine).select(scored.alias(f"run {number}")).collect(engine=engine)
        gone = weakref.ref(model)
        del model, scored
        eventually(lambda: gc.collect() >= 0 and gone() is None)
        assert len(engine._runner.history._ended) == 4
        return engine.profiles()

    texts = steps_of(on_ranks(work, 2)[0], "fragment", "run ")["description"]
    assert texts.str.extract(r"run (\d)").to_list() == ["4", "4", "5", "5"]


def test_a_rank_that_does_not_answer_is_named_and_left_out(monkeypatch):
    monkeypatch.setattr(all_ranks, "_PATIENCE", 0.05)
    all_are_done = threading.Barrier(2, timeout=PATIENCE)

    def work(engine):
        assert_usable(engine)
        thaw = freeze_progress_thread(engine) if engine.rank else None
        all_are_done.wait()
        if thaw is None:
            with pytest.warns(UserWarning, match="the profiles lack rank 1"):
                assert set(engine.profiles()["rank"]) == {0}
        all_are_done.wait()
        if thaw is not None:
            thaw.set()
        assert_usable(engine)  # The late reply does no harm.

    on_ranks(work, 2)


def test_a_closed_engine_still_has_its_own_rows():
    def work(engine):
        assert_usable(engine)
        return engine

    engine = on_ranks(work, 2)[0]
    with pytest.warns(UserWarning, match="lack rank 1.*inside the engine's `with` block") as caught:
        assert set(engine.profiles()["rank"]) == {0}
    assert caught[0].filename == __file__


def test_each_log_record_names_its_rank_and_query(caplog):
    with caplog.at_level(logging.DEBUG, "polars_spmd"):
        query = profiled(JOINED, "all-gather")["query"][0]
        logging.getLogger("polars_spmd").info("of no rank")
    *records, other = caplog.records
    assert (other.rank, other.query) == (None, None)
    assert {record.query for record in records} == {query}
    for rank in range(3):
        begun, *choices, ended = (each.getMessage() for each in records if each.rank == rank)
        assert re.fullmatch(r"collect at test_profiles.py:\d+ has begun", begun)
        assert choices == ["fragment 2: right side all-gathered"]
        assert ": done after " in ended
