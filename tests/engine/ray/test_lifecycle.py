import sys
import weakref

import polars as pl
import pytest

import polars_spmd as spmd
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


def test_cores_that_another_engine_holds_are_an_error_at_once(engine):
    with pytest.raises(
        spmd.SPMDError, match=r"is free beside .*RayEngine\(1 ranks\) from conftest"
    ):
        spmd.RayEngine(1, actor_options={"num_cpus": CPUS}, start_timeout=None)
    assert pl.LazyFrame({"a": [1]}).collect(engine=engine).item() == 1
    assert len(engine.actors) == 1


def test_a_cluster_that_others_have_taken_is_an_error(engine, monkeypatch):
    monkeypatch.setattr("polars_spmd.engine.ray.engine._engines", weakref.WeakSet())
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
