"""Which of a UDF's values ranks compare. Each maker gives one rank's UDF."""

# A default value is the shortest way to capture one.
# ruff: noqa: B008

import argparse
import collections
import dataclasses
import datetime as dt
import enum
import functools
import json
import logging
import math
import operator
import os
import re
import sys
import threading
import types
from decimal import Decimal
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import polars_spmd as spmd
from polars_spmd.streaming.udfs.plain_values import MAX_DEPTH
from tests.streaming.udfs.support import (
    Frozen,
    Model,
    differences,
    in_module,
    logging_udf,
    summary,
)

pytestmark = pytest.mark.filterwarnings("ignore::polars.exceptions.PolarsInefficientMapWarning")


@dataclasses.dataclass
class Options:
    factor: int
    log: list = dataclasses.field(default_factory=list)

    def scale(self, x):
        self.log.append(x)
        return x * self.factor


class Colour(enum.Enum):
    RED, BLUE = range(2)


def cyclic(value):
    items = [value]
    items.append(items)
    return items


Point = collections.namedtuple("Point", "x y")
PLAIN = [
    *(int, float, str, bool, complex, Decimal, bytes, bytearray, range, np.float32, cyclic),
    *(Options, Frozen, Colour),
    lambda n: [0.0, -0.0][n],
    lambda n: [1, 1.0][n],
    lambda n: [None, 0][n],
    lambda n: dt.date(2020, 1, 1 + n),
    lambda n: dt.datetime(2020, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=n))),
    lambda n: dt.timedelta(n),
    lambda n: Path(str(n)),
    lambda n: re.compile("a", re.IGNORECASE * n),
    lambda n: [1, 2][:: 1 - 2 * n],
    lambda n: {"a": n, "b": 1 - n},
    lambda n: {"a", n},
    lambda n: {(1, "a"): [{"deep": (n,)}]},
    lambda n: collections.defaultdict(lambda: "other", a=n),
    lambda n: collections.deque([n]),
    lambda n: Point(0, n),
    lambda n: types.SimpleNamespace(x=n),
    lambda n: np.arange(10_000) == 5000 + n,
    lambda n: np.zeros((2 + n, 3 - n)),
    lambda n: np.array([{}, n], dtype=object),
    lambda n: np.array([n], dtype="datetime64[D]"),
    lambda n: pl.Series([n, 1 - n]),
    lambda n: pl.DataFrame({"x": [str(n)]}, schema={"x": pl.Categorical}),
    lambda n: pl.Series([{n}], dtype=pl.Object),
    lambda n: pl.LazyFrame({"x": [n]}),
    lambda n: pl.col("a") + n,
    lambda n: [pl.Int8, pl.Int16][n],
    lambda n: pa.table({"x": [n]}),
    lambda n: pa.array([n], pa.decimal256(50, 0)),
    lambda n: pa.table([[n], [0]], names=["x", "x"]),
    lambda n: collections.defaultdict(lambda: (0,), a=(np.full(2, n),)),
    lambda n: argparse.Namespace(x=n),
    operator.itemgetter,
]


@pytest.mark.parametrize("make", PLAIN)
def test_a_plain_value_is_compared(make):
    def capturing(n):
        value = make(n)
        return lambda x: repr([x, value])

    assert "the variable `value`" in differences(capturing)
    assert differences(capturing, (1, 1)) == []


def _scaled(factor, x):
    return x * factor


def _decorated(n):
    @functools.cache
    def cached(x):
        return x + n

    return lambda x: cached(x)


def _with_settings(n):
    class Settings:
        SEED = n

    return lambda x: x + Settings.SEED


def _with_module(n):
    settings = types.ModuleType("settings")
    vars(settings).update(SEED=n, RANK=2 * n)
    return lambda x: x + settings.SEED


def _with_class(n):
    class Helper:
        def shifted(self, x):
            return x + n

    return lambda x: Helper().shifted(x)


def _inherited(n):
    class Base:
        SEED = n

        def shifted(self, x):
            return x + self.SEED

        @staticmethod
        def static(x):
            return x + n

    class Child(Base):
        def shifted(self, x):
            return super().shifted(x)

    return Child


def _dispatched(n):
    function = functools.singledispatch(lambda x: x)
    function.register(int, lambda x: x + n)
    return function


REACHED = {
    "super": (lambda n: _inherited(n)().shifted, "`self.SEED`"),
    "new object": (lambda n: lambda x, k=_inherited(n): k().shifted(x), ".SEED`"),
    "static method": (lambda n: lambda x, k=_inherited(n): k().static(x), "`n`"),
    "later element": (lambda n: lambda x, e=(1, _inherited(n)()): e[1].static(x), "`n`"),
    "constant key": (lambda n: lambda x, d={"a": n}: d["a"], "`d['a']`"),
    "singledispatch": (_dispatched, "`n`"),
    "frompyfunc": (lambda n: lambda x, g=np.frompyfunc(lambda y: n, 1, 1): g(x), "`n`"),
    "ties": (lambda n: lambda x, d={n: 0, 1 - n: 0}: max(d, key=d.get), "the order of"),
    "global": (lambda n: in_module("def f(x): return x + SEED", SEED=n), "`SEED`"),
    "helper": (lambda n: in_module("def g(): return S\ndef f(x): return g()", S=n), "`S`"),
    "comprehension": (lambda n: lambda x: sum(x * n for _ in range(2)), "`n`"),
    "default": (lambda n: lambda x, seed=n: x + seed, "`seed`"),
    "keyword default": (lambda n: lambda x, *, seed=n: x + seed, "`seed`"),
    "partial": (lambda n: functools.partial(_scaled, n), "`factor`"),
    "partial by keyword": (lambda n: functools.partial(lambda x, k: x * k, k=n), "`k`"),
    "partial of a builtin": (lambda n: functools.partial(operator.add, n), ""),
    "method of a dictionary": (lambda n: {1: n}.get, ""),
    "method of a dataclass": (lambda n: Options(n).scale, "`self.factor`"),
    "callable dataclass": (Frozen, ".factor`"),
    "functions in a list": (lambda n: lambda x, fs=(lambda: n,): fs[x](), "`n`"),
    "cached helper": (_decorated, "`n`"),
    "vectorized": (lambda n: np.vectorize(lambda x: x + n), "`n`"),
    "class attribute": (_with_settings, "`Settings.SEED`"),
    "module attribute": (_with_module, "`settings.SEED`"),
    "method of a class": (_with_class, "`n`"),
    "attribute of a model": (lambda n: lambda x, model=Model(n): model.device, "`model.device`"),
    "constant": (lambda n: in_module(f"def f(x): return x + {n}"), "the code of f"),
    "operator": (lambda n: in_module(f"def f(x): return x {'+-'[n]} 1"), "the code of f"),
    "another builtin": (lambda n: lambda x, g=(math.sin, math.cos)[n]: g(x), "`g`"),
    "order that shows": (lambda n: lambda x, d={n: 0, 1 - n: 0}: list(d).index(x), "`d`"),
}


@pytest.mark.parametrize("case", REACHED)
def test_a_value_is_found_however_the_function_reaches_it(case):
    make, name = REACHED[case]
    assert any(name in each for each in differences(make))
    assert differences(make, (1, 1)) == []
    assert summary(make(0)).state is None


def _after_lookups(n):
    names = collections.defaultdict(lambda: "other", a="first")
    names[n]
    return lambda x: names[x]


def _with(value):
    return lambda x: x if value else json.loads(str(x))


@dataclasses.dataclass
class Node:
    left: "Node | None" = None
    right: "Node | None" = None
    missing: "Node | None" = None

    @property
    def itself(self):
        return self


def _walking(roots):
    def walk(x):
        for node in roots:
            while node.left:
                node = node.missing if x is None else node.left if x else node.itself.right
        return node.itself.itself is None

    return walk


class Parser:
    def __init__(self, log):
        self.log = log

    def parse(self, x):
        self.log.append(x)
        return x


def _noted(x, table, log):
    log.append(x)
    return table[x]


HARMLESS = {
    "a tree": lambda n: _walking([Node(Node(), Node(), Node())]),
    "properties": lambda n: lambda x, path=Path("a/b"): path.parent.name + x,
    "method of a property": lambda n: (lambda path: lambda x: path.parent.joinpath(x))(Path()),
    "log beside a value": lambda n: lambda x, d={"k": 1, "log": [n]}: d["log"].append(x) or d["k"],
    "log in a new object": lambda n: lambda x, log=[n]: Parser(log).parse(x),
    "log by keyword": lambda n: lambda x, a={}, b=[n]: _noted(x, log=b, table=a),
    "first match": lambda n: lambda x, words=["a"]: next((w for w in words if w in x), None),
    "a buffer": lambda n: lambda x, b=np.full(1, n): (np.add(x, 1, out=b), x)[1],
    "logs": logging_udf,
    "global counter": lambda n: in_module("def f(x):\n global N\n N += 1\n return x", N=n),
    "log in a dataclass": lambda n: Options(2, [n]).scale,
    "the log's own method": lambda n: [n].append,
    "model": Model,
    "lock": lambda n: _with(threading.Lock()),
    "logger": lambda n: lambda x, log=logging.getLogger(str(n)): log.info(x),
    "printing": lambda n: lambda x: print(x, file=sys.stderr),
    "order of a dictionary": lambda n: lambda x, d={n: 0, 1 - n: 0}: d[x],
    "order of a set": lambda n: lambda x, s={8 * n, 8 - 8 * n}: any(w in x for w in s),
    "chunks": lambda n: _with(pl.concat([pl.Series([1]), pl.Series([2])], rechunk=n == 0)),
    "defaults that were looked up": _after_lookups,
    "a copy that it changes": lambda n: lambda x, base=[1]: (y := base[:]).append(x) or y,
    "numpy's append": lambda n: lambda x: np.append(np.add(x, 1), 2),
    "marked": lambda n: spmd.rank_local(lambda x: x + n),
    "marked helper": lambda n: lambda x, g=spmd.rank_local(Model(n).encode): g(x),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_what_cannot_change_the_result_is_no_difference(case):
    assert differences(HARMLESS[case]) == []
    assert summary(HARMLESS[case](0)).state is None


def test_an_environment_variable_that_it_names_is_compared(monkeypatch):
    def make(n):
        monkeypatch.setenv("MODEL_VERSION", str(n))
        return lambda x: os.environ["MODEL_VERSION"]

    assert differences(make) == ["the environment variable MODEL_VERSION"]


def test_nesting_past_the_limit_is_refused_by_name():
    def nested(depth):
        deep = functools.reduce(lambda inner, _: [inner], range(depth), 0)
        return summary(lambda x: deep).hashes([])

    assert nested(MAX_DEPTH) != nested(MAX_DEPTH - 1)
    with pytest.raises(spmd.SPMDError, match=r"`deep`.*nested.*rank_local"):
        nested(100 * MAX_DEPTH)


def test_rank_local_takes_only_a_function():
    with pytest.raises(TypeError, match="rank_local takes a function, not Expr"):
        spmd.rank_local(pl.col("a"))
