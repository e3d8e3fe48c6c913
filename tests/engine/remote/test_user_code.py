"""Ranks run what the driver would run, however the code and its variables have changed."""

import functools
import importlib
import pickle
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


def test_each_rank_has_a_modules_locks(engine, package):
    helpers = package.load(
        """
        import functools, struct, threading
        LOCAL, HEADER = threading.local(), struct.Struct("<I")
        LOCK, OPTIONS = threading.Lock(), {"lock": threading.RLock(), "limit": 5}
        class Model:
            lock, factor = threading.Lock(), 2
            @functools.cached_property
            def shift(self): return self.factor
        def scaled(x):
            with LOCK, Model.lock:
                x += getattr(LOCAL, "unset", HEADER.size)
                return min(x * Model.factor, OPTIONS["limit"]) + Model().shift
        """
    )
    check(engine, helpers.scaled)
    helpers.Model.factor, helpers.OPTIONS["limit"] = 3, 9
    check(engine, helpers.scaled)


def test_another_global_that_cannot_be_pickled_is_never_silently_different(engine, package):
    source = """
        import sqlite3
        DATABASE, CLIENT = sqlite3.connect(":memory:", check_same_thread=False), None
        def connected(x): return int(CLIENT is not None)
        def asked(x): return DATABASE.execute("SELECT 1").fetchone()[0]
    """
    helpers = package.load(source)
    helpers.CLIENT = helpers.sqlite3.connect(":memory:")
    with pytest.raises(spmd.SPMDError, match=r"`CLIENT`.*once_per_rank"):
        check(engine, helpers.connected)
    if isinstance(engine, spmd.RayEngine):  # Its actors import the module.
        check(engine, helpers.asked)


def test_objects_that_globals_share_stay_one(engine, package):
    helpers = package.load(
        """
        class Currency:
            def __init__(self, name): self.name = name
        USD, EUR = Currency("$"), Currency("€")
        RATES = {USD: 1, EUR: 2}
        def first(x): return x
        WEIGHTS, STEPS = {first: 10}, [first]
        def rate(x, currency=USD): return RATES.get(currency, 0) + WEIGHTS.get(STEPS[0], 0)
        """
    )
    euro = helpers.EUR
    for rate in (2, 3):
        helpers.RATES[euro] = rate
        check(engine, helpers.rate)
        check(engine, lambda x: helpers.rate(x, euro))


def test_any_global_keeps_its_identity_and_follows_a_change_that_is_undone(engine, package):
    package.load("class Settings: rate = 1\nsettings = Settings()\nheld = [Settings()]", "conf")
    source = """
        from .conf import held, settings
        inner, EMPTY = [held[0]], []
        TABLE = [EMPTY]
        def price(x, default=EMPTY):
            return x * settings.rate + inner[0].rate + (TABLE[0] is EMPTY is default)
    """
    first, second = package.load(source, "first"), package.load(source, "second")
    for module, rate in [(first, 1), (second, 100), (first, 1)]:
        first.settings.rate = first.held[0].rate = rate
        check(engine, module.price)


def test_what_run_has_loaded_stays_however_a_query_holds_it(engine, package):
    helpers = package.load(
        """
        class Model:
            weight = None
            def predict(self, x): return self.weight
        model = Model()
        def load(_): model.weight = 7
        """
    )
    engine.run(helpers.load)
    for function in (helpers.model.predict, lambda x: helpers.model.predict(x)):
        query = IDS.select(pl.col("id").map_elements(function, pl.Int64))
        assert set(query.collect(engine=engine)["id"]) == {7}


def test_the_classes_that_projects_have(engine, package):
    helpers = package.load(
        """
        import abc, dataclasses, enum, typing
        __version__, REGISTRY = "1.2", []
        T, Id = typing.TypeVar("T", bound=int), typing.NewType("Id", int)
        class Registering(abc.ABCMeta):
            def __init__(cls, *arguments): REGISTRY.append(cls)
        class Box(typing.Generic[T], metaclass=Registering):
            class Inner: pass
        class Mode(enum.Flag):
            R, W = 1, 2
            RW, READ = R | W, R
        @dataclasses.dataclass(frozen=True, slots=True)
        class Row:
            a: int
            b: int = 2
        ROW = Row(1)
        def shown(x: T) -> T:
            parts = dataclasses.asdict(dataclasses.replace(ROW, a=Id(x))), Box.Inner.__qualname__
            return len(str([parts, Mode.RW.value, Mode["READ"], len(REGISTRY), __version__]))
        """
    )
    check(engine, helpers.shown)
    check(engine, lambda _: len(helpers.__version__))


def test_what_comes_back_leaves_the_drivers_class_as_it_is(engine):
    class Row:
        def scaled(self):
            return rate

    def refuse(_):
        raise KeyError(Row())

    rate = 1
    assert [type(each) for each in engine.run(lambda _: Row())] == [Row] * 3
    with pytest.raises(KeyError):
        engine.run(refuse)
    rate = 10
    assert Row().scaled() == 10


def test_caches_dispatch_hooks_and_deleted_names(engine, package):
    helpers = package.load(
        """
        import contextlib, enum, functools, os
        SETTINGS, REGISTRY, OPTIONAL = {"factor": 2}, [], 1
        @functools.cache
        def factor(_): return SETTINGS["factor"]
        @functools.cache
        def token(): return int.from_bytes(os.urandom(4))
        @functools.singledispatch
        def converted(x): return 0
        @contextlib.contextmanager
        def two(): yield 2
        class Planet(enum.Enum):
            EARTH = (3, 4)
            def __init__(self, mass, radius): self.mass = mass
        class Rule:
            bonus = 1
            def __init_subclass__(cls): REGISTRY.append(cls)
        class Only(Rule):
            bonus = 5
        def score(x):
            with two() as total:
                total += factor(0) + token() + converted(x) + Planet.EARTH.mass
            try:
                total += OPTIONAL
            except NameError:
                pass
            return total + sum(each.bonus for each in REGISTRY)
        """
    )
    helpers.token()
    check(engine, helpers.score)
    helpers.SETTINGS["factor"] = 3
    helpers.factor.cache_clear()
    helpers.converted.register(int, lambda x: int(x * 100))
    del helpers.Only.bonus, helpers.OPTIONAL
    check(engine, helpers.score)


def test_names_that_no_code_shows(engine, package):
    helpers = package.load(
        """
        import functools, math, pickle, sqlite3
        rate_a, root, DATABASE = 1, functools.cache(math.isqrt), sqlite3.connect(":memory:")
        def unrelated(): return DATABASE
        class Model:
            def apply(self, x): return x + rate_a
        def saved(x, data): return pickle.loads(data).apply(root(x))
        def searched(x): return sum(v for k, v in globals().items() if k.startswith("rate_"))
        """
    )
    data, letter = pickle.dumps(helpers.Model()), "a"
    for rate in (2, 3):
        helpers.rate_a = rate
        check(engine, functools.partial(helpers.saved, data=data))
        check(engine, lambda _: getattr(helpers, "rate_" + letter))
    with pytest.warns(spmd.FallbackWarning, match=r"calls globals\(\)"):
        assert (
            IDS.select(pl.col("id").map_elements(helpers.searched, pl.Int64)).collect(
                engine=engine
            )["id"][0]
            == 3
        )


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
