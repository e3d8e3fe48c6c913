"""Ranks compare the attributes of the user's objects that can change a result."""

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
        self.logger, self.trace = logging.getLogger(self.name), [] if n else None
        self.allowed = {"ab"[n % 2]}

    def __call__(self, x):
        return x + self.offset

    def encode(self, x):
        return self.codes[x]

    def screen(self, x):
        if x in self.allowed:
            return 1
        return 0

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
def is_large(x): return x > model.offset
def doubled(x): return 2 * x
def mark(row): row["marked"] = True
def note(x):
 if model.offset: return
 print(x)
class Box:
 def open(self): self.is_open = True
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


@pytest.mark.parametrize(
    "body",
    [
        "return 1 if x > model.offset else 0",
        "return 'a' if x > model.offset else 'b'",
        "return x + (1 if model.offset else 2)",
        "return str('a' if model.offset else 'b').upper() + x",
        "return 1 if model.offset < x < 5 else 0",
        "return model.offset and 'a' or 'b'",
        "return (min if model.offset else max)(x)",
        "return x.lower() if model.offset else x.upper()",
        "if x > model.offset: return 'a'\n return 'b'",
        "if x > model.offset: return x",
        "if x or model.offset: return 1\n return 0",
        "if model.offset:\n  if x: return 1\n return 0",
        "if is_large(x): return 1\n return 0",
        "if any(map(is_large, x)): return 1\n return 0",
        "if model.offset: x = -x\n return x",
        "y = 'a'\n if model.offset: y = 'b'\n print(y)\n return doubled(y)",
        "big = False\n if x > model.offset: big = True\n if big: return 1\n return 0",
        "match model.offset:\n  case 0: return 'a'\n  case _: return 'b'",
        "while x > model.offset: x //= 2\n return x",
        "for _ in range(model.offset): x *= 2\n return x",
        "for _ in range(9):\n  x *= 2\n  if x > model.offset: break\n return x",
        "n = 0\n for y in x:\n  if y < model.offset: continue\n  n += 1\n return n",
        "return [y for y in x if y > model.offset]",
        "return [1 if y > model.offset else 0 for y in x]",
        "return sum(1 for y in x if y > model.offset)",
        "while True:\n  if model.offset: yield 1\n  yield 2",
        "out = []\n if model.offset: out.append('a')\n return out",
        "out = set()\n if model.offset: out.add('a')\n return len(out)",
        "if model.offset: x.reverse()\n return x",
        "if model.offset: x['a'] = None\n return x",
        "if model.offset: del x['a']\n return x",
        "if model.offset: mark(x)\n return x",
        "box = Box()\n if model.offset: box.open()\n return box.is_open",
        "n = 0\n def bump():\n  nonlocal n\n  n += 1\n if model.offset: bump()\n return n",
        "with model.lock:\n  if model.offset: return 1\n return 0",
        "try: return int(x)\n except ValueError: return 1 if model.offset else 0",
    ],
)
def test_an_attribute_that_chooses_the_result_is_compared(body):
    assert differences(reading(body)) == ["the variable `model.offset`"]
    assert differences(reading(body), (1, 1)) == []


@pytest.mark.parametrize(
    "body",
    [
        "if model.offset: print(x)",
        "if model.offset: print(x)\n else: model.logger.info(x)\n return x * 2",
        "if model.offset: return x\n print(x)\n return x",
        "if model.offset: model.log.append(x)\n return x * model.scale",
        "if model.offset: model.calls += 1\n return x * model.scale",
        "if model.offset: print(x.upper(), x.sort(), doubled(x))\n return doubled(x)",
        "if model.offset:\n  text = f'{x}'\n  print(text)\n return x",
        "if model.offset:\n  with open('log') as file: file.write(x)\n return x",
        "if model.offset and x or model.name: print(x)\n return 1 if x else 0",
        "if x:\n  if model.offset: print(x)\n  return 1\n return 0",
        "if model.offset: raise ValueError\n return x",
        "assert model.offset < 5\n return x",
        "print('a' if model.offset else 'b')\n return x",
        "model.offset and print(x)\n return x",
        "return note(x) or x",
        "for code in model.codes: print(code)\n return x",
        "out = []\n for y in x:\n  if model.offset: print(y)\n  out.append(y)\n return out",
        "n = 0\n for y in x:\n  n += y\n  if model.offset: print(n)\n return n",
        "while x > 1:\n  x //= 2\n  if model.offset: print(x)\n return x",
        "for y in x:\n  if model.offset: print(y)\n  yield y",
        "for y in x:\n  yield y\n  if model.offset: print(y)",
        "with model.lock:\n  if model.offset: model.calls += 1\n  return x",
        "try:\n  if model.offset: print(x)\n finally: print(x)\n return x",
        "if model.trace is not None: model.trace.append(x)\n return x * model.scale",
    ],
)
def test_an_attribute_that_chooses_only_what_is_logged_may_differ(body):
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


@pytest.mark.parametrize(("method", "name"), [("encode", "codes"), ("screen", "allowed")])
def test_ranks_name_the_attribute_that_differs(method, name):
    def work(engine):
        codes = pl.col("key").map_elements(getattr(Scorer(engine.comm.rank), method), pl.Int64)
        with pytest.raises(spmd.CollectiveMismatchError, match=rf"(?s)`self\.{name}`.*rank_local"):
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
