"""Ranks run what the driver would run, however the code and its variables have changed."""

import importlib
import sys
import textwrap
import uuid

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd

IDS = pl.LazyFrame({"id": range(12)})


class Package:
    """A user's package in a folder, whose module `helpers` can be edited."""

    def __init__(self, folder):
        self.name = f"user_{uuid.uuid4().hex}"
        self.folder = folder / self.name
        self.folder.mkdir()
        self.write("", "__init__")

    def write(self, source, module="helpers"):
        (self.folder / f"{module}.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()

    def load(self, source, module="helpers"):
        self.write(source, module)
        if loaded := sys.modules.get(f"{self.name}.{module}"):
            return importlib.reload(loaded)
        return importlib.import_module(f"{self.name}.{module}")


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return Package(tmp_path)


def check(engine, function):
    query = IDS.select(pl.col("id").map_elements(function, pl.Int64))
    assert "on the driver" not in engine.explain(query)
    assert_frame_equal(query.collect(engine=engine), query.collect())


def test_a_changed_global_an_edit_and_a_reload(engine, package):
    source = """
        FACTOR = 2
        def offset(): return {}
        def scaled(x): return x * FACTOR + offset()
    """
    helpers = package.load(source.format(1))
    package.write(source.format(10))  # Not reloaded, so it must not count.
    check(engine, helpers.scaled)
    helpers.FACTOR = 3
    check(engine, helpers.scaled)
    check(engine, lambda x: helpers.scaled(x) + helpers.FACTOR)
    earlier = helpers.scaled
    helpers = package.load(source.format(100) + "    def added(x): return -scaled(x)")
    for function in (helpers.scaled, helpers.added, earlier):
        check(engine, function)
    helpers.offset = lambda: 1000
    check(engine, helpers.added)


def test_classes_caches_sentinels_and_imports_inside_a_function(engine, package):
    source = """
        import dataclasses, enum, functools, typing
        MISSING = object()
        Pair = typing.NamedTuple("Pair", [("a", int), ("b", int)])
        class Sign(enum.Enum):
            PLUS = {0}
        @dataclasses.dataclass
        class Base:
            shift: int = {0}
            weight = 1
            def apply(self, x): return x * self.weight + self.shift
        class Model(Base):
            def apply(self, x): return super().apply(x) + Sign.PLUS.value
        MODEL = Model()
        @functools.cache
        def cached(x): return x + {0}
        def score(x, default=MISSING):
            from . import settings
            assert default is MISSING and isinstance(MODEL, Base)
            return MODEL.apply(cached(x)) + Pair(1, 2).b + settings.BONUS
    """
    settings = package.load("BONUS = 0", "settings")
    helpers = package.load(source.format(1))
    check(engine, helpers.score)
    helpers.Base.weight, helpers.MODEL.shift, settings.BONUS = 5, 7, 9
    check(engine, helpers.score)
    helpers = package.load(source.format(2))
    check(engine, helpers.score)
    check(engine, helpers.Model(4).apply)


def test_a_large_global_is_sent_once_and_again_when_it_changes(engine, package):
    helpers = package.load("TABLE = list(range(100_000))\ndef look_up(x): return TABLE[x]")
    held = [engine.run(lambda _: id(helpers.TABLE)) for _ in range(2)]
    assert held[0] == held[1]
    helpers.TABLE[3] = -1
    check(engine, helpers.look_up)


def test_a_global_that_cannot_be_pickled_is_the_ranks_own_if_it_looks_the_same(engine, package):
    helpers = package.load(
        """
        import threading
        LOCK, FACTOR, CLIENT = threading.Lock(), 2, None
        OPTIONS = {"lock": threading.Lock(), "limit": 5}
        def scaled(x):
            with LOCK:
                return min(x * FACTOR, OPTIONS["limit"]) + (CLIENT is None)
        """
    )
    helpers.FACTOR = 3
    check(engine, helpers.scaled)
    helpers.OPTIONS["limit"] = 6
    with pytest.raises(spmd.SPMDError, match=r"`OPTIONS`.*cannot be pickled.*restart"):
        check(engine, helpers.scaled)
    helpers.OPTIONS["limit"], helpers.CLIENT = 5, helpers.LOCK
    with pytest.raises(spmd.SPMDError, match=r"`CLIENT`.*once_per_rank"):
        check(engine, helpers.scaled)


def test_a_namespace_and_an_error_of_the_users(engine, package):
    helpers = package.load(
        """
        import polars as pl
        class Refused(Exception): pass
        @pl.api.register_series_namespace(__package__)
        class Own:
            def __init__(self, series): self.series = series
            def doubled(self): return self.series * 2
        def double(x): return pl.Series([x]).NAME.doubled().item()
        def refuse(x): raise Refused(x)
        """.replace("NAME", package.name)
    )
    check(engine, helpers.double)
    with pytest.raises(helpers.Refused):
        check(engine, helpers.refuse)


def test_once_per_rank_in_a_module_is_built_anew_after_a_reload(engine, package):
    source = """
        import uuid, polars_spmd
        @polars_spmd.once_per_rank
        def token(): return uuid.uuid4()
    """
    helpers = package.load(source)
    first, second = (engine.run(lambda _: helpers.token()) for _ in range(2))
    package.load(source)
    assert first == second
    assert len({*first, *engine.run(lambda _: helpers.token())}) == 6
