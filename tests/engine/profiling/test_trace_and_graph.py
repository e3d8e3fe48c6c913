"""`engine.write_trace` and `engine.show_graph`."""

import json
import re
import shutil
import threading
import time
from collections import defaultdict
from xml.etree import ElementTree

import msgspec
import polars as pl
import pytest

import polars_spmd as spmd
from polars_spmd.engine.profiling import all_ranks
from tests.engine.profiling.support import AWKWARD_SHOWN, awkward_query
from tests.engine.support import assert_usable, held_table
from tests.support.ranks import on_ranks


def read_trace(path):
    """Each track's slices, by the name of its process and its own number."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    tracks = defaultdict(list)
    for each in events:
        if each["ph"] == "X":
            tracks[names[each["pid"]], each["tid"]].append(each)
    return tracks


def test_concurrent_queries_get_tracks_of_their_own_and_nest(tmp_path):
    all_are_running = threading.Barrier(4)

    def work(engine):
        tables = [held_table(engine, all_are_running.wait) for _ in range(2)]
        for handle in [table.collect(engine=engine, background=True) for table in tables]:
            handle.fetch_blocking()
        awkward_query().collect(engine=engine)
        engine.write_trace(tmp_path / f"{engine.rank}.json")

    on_ranks(work, 2)
    (path,) = tmp_path.iterdir()
    assert path.name == "0.json"
    assert "hunter2" not in path.read_text()
    tracks = read_trace(path)
    assert [rank for rank, _ in tracks] == ["rank 0", "rank 0", "rank 1", "rank 1"]
    assert len({track for _, track in tracks}) == 4
    for slices in tracks.values():
        query_end = step_end = 0
        for each in slices:
            start, end = each["ts"], each["ts"] + each["dur"]
            if each["cat"] == "query":
                assert query_end <= start < end
                query_end, step_end = end, start
            else:
                assert step_end <= start < end <= query_end
                step_end = end
    names = {(each["cat"], each["name"]) for slices in tracks.values() for each in slices}
    assert any(kind == "waiting" and AWKWARD_SHOWN in name for kind, name in names)


@pytest.mark.parametrize("lead", [3600, -3600])
def test_a_rank_whose_clock_differs_is_put_on_the_same_timeline(lead, monkeypatch, tmp_path):
    answer = all_ranks._answer

    def by_another_clock(history, question):
        now, profiles = msgspec.msgpack.decode(
            answer(history, question), type=tuple[float, list[all_ranks.Profile]]
        )
        for each in profiles:
            each.began += lead
        return msgspec.msgpack.encode((now + lead, profiles))

    monkeypatch.setattr(all_ranks, "_answer", by_another_clock)

    def work(engine):
        assert_usable(engine)
        engine.write_trace(tmp_path / "trace.json")

    began = time.monotonic()
    on_ranks(work, 2)
    took = time.monotonic() - began
    tracks = read_trace(tmp_path / "trace.json")
    assert len(tracks) == 2
    assert all(0 <= each["ts"] <= took * 1e6 for slices in tracks.values() for each in slices)


def test_a_trace_that_cannot_be_written_fails_on_that_rank_alone(tmp_path):
    def work(engine):
        if engine.rank == 0:
            with pytest.raises(FileNotFoundError, match="missing"):
                engine.write_trace(tmp_path / "missing" / "trace.json")
        assert_usable(engine)

    on_ranks(work, 2)


@pytest.fixture
def engine():
    with spmd.SPMDEngine() as engine:
        yield engine


def test_the_graph_has_the_fragments_and_exchanges_of_explain():
    shared = pl.LazyFrame({"k": [1], "v": [2]})
    query = shared.join(shared.group_by("k").sum(), on="k").map_batches(lambda rows: rows)

    def work(engine):
        drawn = engine.show_graph(query, raw_output=True) if engine.rank == 1 else None
        assert_usable(engine)
        return engine.explain(query), drawn

    explained, source = on_ranks(work, 2)[1]
    for pattern in (r"fragment \d+", r"exchange \d+, [a-z -]+:", "FALLBACK"):
        assert re.findall(pattern, source) == re.findall(pattern, explained) != []
    inputs = re.findall(r"\d+", " ".join(re.findall(r"(?m), from (.*)$", explained)))
    assert re.findall(r"(?m)^  f(\d+)_\d+ ->", source) == inputs


def test_user_text_in_the_graph_is_quoted(engine):
    source = engine.show_graph(awkward_query(), raw_output=True)
    assert r"say \"hi\" \\N \\l <b>&amp;amp;</b> {0} %s é中\\x1b[2J\\nend" in source
    assert "hunter2" not in source


@pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz")
def test_graphviz_draws_user_text_as_it_is(engine, tmp_path):
    engine.show_graph(awkward_query(), show=False, output_path=tmp_path / "plan.svg")
    drawn = " ".join(
        " ".join(ElementTree.parse(tmp_path / "plan.svg").getroot().itertext()).split()
    )
    assert f"group by {AWKWARD_SHOWN}" in drawn


def test_a_graph_without_graphviz_or_a_lazy_frame_names_the_remedy(engine, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ImportError, match=r"apt install graphviz.*raw_output=True"):
        engine.show_graph(awkward_query())
    with pytest.raises(TypeError, match=r"call \.lazy\(\)"):
        engine.show_graph(pl.DataFrame())
