"""Ranks compare the attributes of the user's objects that a result is computed from."""

import enum
import functools
import logging
import threading

import numpy as np
import polars as pl
import pytest

import polars_spmd as spmd
from tests.streaming.udfs.support import differences, in_module, summary
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::polars.exceptions.PolarsInefficientMapWarning")


class Slotted:
    __slots__ = ("offset", "unset")

    def __init__(self, offset):
        self.offset = offset


class Mode(enum.Enum):
    FAST, SLOW = range(2)


class Scorer:
    """All differs with `n` but `scale`."""

    def __init__(self, n):
        self.scale, self.offset, self.name, self.calls, self.log = 2, n, f"rank {n}", n, [n]
        self.codes = {"a": n, "b": 1 - n}
        self.weights, self.frame = np.full(3, n), pl.DataFrame({"x": [n]})
        self.settings, self.steps = {"scale": 2, "rank": n}, [lambda x: x + n]
        self.inner, self.mode = Slotted(n), Mode(n)
        self.lock, self.thread = threading.Lock(), threading.Thread(name=self.name)
        self.logger = logging.getLogger(self.name)

    def __call__(self, x):
        return x + self.offset

    def encode(self, x):
        return self.codes[x]

    def scaled(self, x):
        with self.lock:
            self.calls += 1
            self.log.append((self.name, x))
        return x * self.scale

    @property
    def shift(self):
        return self.offset

    @functools.cached_property
    def doubled(self):
        return 2 * self.scale


HELPERS = """
def shifted(x): return x + model.offset
def label(): return f"on {model.name}"
"""


def reading(body):
    return lambda n: in_module(f"{HELPERS}def f(x):\n {body}", model=Scorer(n), MODE=Mode(n))


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("return x + model.offset", "model.offset"),
        ("return model(x)", "model.offset"),
        ("return model.shift", "model.offset"),
        ("return shifted(x)", "model.offset"),
        ("return list(map(shifted, x))", "model.offset"),
        ("out = []\n out.append(model.offset)\n return out", "model.offset"),
        ("return f'{model.name}: {x}'", "model.name"),
        ("return model.encode(x)", "model.codes"),
        ("return model.codes.get(x)", "model.codes"),
        ("return model.weights @ x", "model.weights"),
        ("return model.frame.item(x, 0)", "model.frame"),
        ("return model.settings['rank']", "model.settings['rank']"),
        ("return model.inner.offset", "model.inner.offset"),
        ("return model.mode.value", "model.mode"),
        ("return MODE.value", "MODE"),
        ("for step in model.steps: x = step(x)\n return x", "n"),
    ],
)
def test_an_attribute_that_goes_into_the_result_is_compared(body, name):
    assert differences(reading(body)) == [f"the variable `{name}`"]
    assert differences(reading(body), (1, 1)) == []
    assert differences(lambda n: spmd.rank_local(reading(body)(n))) == []


@pytest.mark.parametrize(
    "body",
    [
        "return x * model.scale",
        "return x * model.settings['scale']",
        "return model.scaled(x)",
        "print(model.name)\n return x",
        "print(label())\n return x",
        "return print(model.name) or x",
        "return model.logger.info('%s', model.name) or x",
        "if model.offset == 0: print(x)\n return x",
        "if x is None: raise ValueError(model.name)\n return x",
        "return model.lock.locked()",
        "return model.thread.name",
        "return model.logger.name",
    ],
)
def test_other_attributes_may_differ(body):
    assert differences(reading(body)) == []
    assert summary(reading(body)(0)).state is None


def test_a_pandas_frame_is_compared_when_a_column_is_read_as_an_attribute():
    pandas = pytest.importorskip("pandas")

    def make(n):
        table = pandas.DataFrame({"code": [n]})
        return lambda x: table.code[x]

    assert differences(make) == ["the variable `table`"]


def test_a_property_may_be_cached_on_one_rank_only():
    def make(n):
        model = Scorer(0)
        assert not n or model.doubled
        return lambda x: x * model.doubled

    assert differences(make) == []


def test_reading_attributes_runs_none_of_the_users_code():
    ran = []

    class Lazy:
        def __get__(self, instance, owner):
            ran.append("descriptor")

    class Watched(Slotted):
        __slots__ = ()
        lazy = Lazy()
        eager = property(lambda _: ran.append("property"))

        def __getattr__(self, name):
            ran.append(name)

    def make(n):
        model = Watched(n)
        return lambda x: [model.lazy, model.eager, model.unset, model.missing, model.offset]

    assert differences(make) == ["the variable `model.offset`"]
    assert ran == []


FRAME = pl.LazyFrame({"key": ["a", "b"] * 50, "a": range(100)})


def test_ranks_name_the_attribute_that_differs():
    def work(engine):
        codes = pl.col("key").map_elements(Scorer(engine.comm.rank).encode, pl.Int64)
        with pytest.raises(spmd.CollectiveMismatchError, match=r"(?s)`self\.codes`.*rank_local"):
            FRAME.select(codes).collect(engine=engine)

    on_ranks(work, 2)


def test_counters_logs_locks_and_the_engine_pass_in_every_query():
    def work(engine):
        model = Scorer(engine.comm.rank)
        model.engine = engine
        doubled = pl.col("a").map_elements(
            lambda x: model.scaled(x) + 0 * model.engine.comm.rank, pl.Int64
        )
        return [FRAME.select(doubled.sum()).collect(engine=engine).item() for _ in range(2)]

    assert on_ranks(work, 2) == [[9900, 9900]] * 2
