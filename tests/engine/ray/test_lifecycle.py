import sys

import polars as pl
import pytest

import polars_spmd as spmd
from tests.engine.ray.support import gated, hidden_files, on_actor, wait_until
from tests.support.local_ray import CPUS


@pytest.mark.parametrize(
    ("ranks", "options", "error", "text"),
    [
        (0, {}, ValueError, "at least 1"),
        (2, {"comm": None}, TypeError, "no option 'comm'"),
        (2, {"address": ["127.0.0.1"]}, ValueError, "list of 2"),
        (2, {"ports": 5000}, TypeError, "must be a range"),
        (2, {"start_timeout": 0}, ValueError, "positive"),
        (2, {"actor_options": {"max_restarts": 1}}, ValueError, "restarts its actors itself"),
        (CPUS + 1, {}, spmd.SPMDError, f"has {CPUS} in all"),
        (1, {"local_engine": "gpu"}, spmd.SPMDError, "need 1 GPU each"),
        (1, {"fallback": "never"}, ValueError, "fallback must be one of"),
    ],
)
def test_bad_options(ray, ranks, options, error, text):
    with pytest.raises(error, match=text):
        spmd.RayEngine(ranks, **options)


def test_a_cluster_that_is_taken_is_an_error(engine):
    pl.LazyFrame({"a": [1]}).collect(engine=engine)
    with pytest.raises(spmd.SPMDError, match=r"has not started.*is free"):
        spmd.RayEngine(1, actor_options={"num_cpus": CPUS}, start_timeout=0.3)


def test_an_engine_does_not_outlive_its_ray(ray, engine, table, monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    with pytest.raises(spmd.SPMDError, match="Ray has been shut down"):
        table.collect(engine=engine)


def test_shutting_ray_down_under_a_query_does_not_end_the_program(ray, engine, table, monkeypatch):
    def wait_until_shut_down(refs, **_):
        ray.get(refs)  # So that the shared engine is left idle.
        monkeypatch.setattr(ray, "is_initialized", lambda: False)
        sys.exit(0)  # As Ray does.

    table.collect(engine=engine)
    monkeypatch.setattr(ray, "wait", wait_until_shut_down)
    with pytest.raises(spmd.SPMDError, match="Ray has been shut down"):
        table.collect(engine=engine)


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(spmd.SPMDError, match=r"polars-spmd\[ray\]"):
        spmd.RayEngine(2)


def test_options_reach_the_ranks_and_an_exception_ends_everything(ray, engine, table, tmp_path):
    def leave_in_mid_query():
        with other:
            running.append(sink.collect(engine=other, background=True))
            wait_until((tmp_path / "reached").exists)
            raise KeyError

    other, running = spmd.RayEngine(1, fallback="raise", memory_limit="64MiB"), []
    assert on_actor(other.actors[0], lambda rank: rank._runner.pool.limit) == 64 << 20
    with pytest.raises(spmd.FallbackError):
        pl.io.plugins.register_io_source(lambda *_: iter(()), schema={"a": pl.Int8}).collect(
            engine=other
        )
    with pytest.raises(spmd.SPMDError, match="another engine"):
        table.execute(engine=other).lazy().collect(engine=engine)
    sink = gated(table, tmp_path).sink_csv(tmp_path / "out.csv", lazy=True)
    with pytest.raises(KeyError):
        leave_in_mid_query()

    with pytest.raises(spmd.QueryCancelledError):
        running[0].fetch_blocking()
    assert hidden_files(tmp_path) == []
    with pytest.raises(spmd.SPMDError, match="closed"):
        table.collect(engine=other)
    with pytest.raises(ray.exceptions.RayActorError):
        on_actor(other.actors[0], lambda _: wait_until(lambda: False))
    other.close()
