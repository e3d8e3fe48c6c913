"""What is compared of a UDF, and whether it can be spread. Each maker gives one rank's UDF."""

# A default value is the shortest way to capture one.
# ruff: noqa: B008

import argparse
import collections
import dataclasses
import datetime as dt
import enum
import functools
import hashlib
import io
import itertools
import json
import logging
import math
import operator
import os
import queue
import re
import sys
import sysconfig
import threading
import types
from decimal import Decimal
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import polars_spmd as spmd
from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.udfs import dataflow
from polars_spmd.streaming.udfs.plain_values import MAX_DEPTH
from polars_spmd.streaming.udfs.summary import reason_for_one_rank, udfs_of

pytestmark = pytest.mark.filterwarnings("ignore::polars.exceptions.PolarsInefficientMapWarning")

TABLE = pl.LazyFrame({"a": [1]})


def summary(function):
    reader = StepReader()
    (udf,) = udfs_of(reader.read(TABLE.select(pl.col("a").map_elements(function, pl.Int64))))
    return udf


def differences(make, values=(0, 1)):
    first, second = (summary(make(value)).hashes([]) for value in values)
    return sorted(name for name in first | second if first.get(name) != second.get(name))


def in_module(source, **variables):
    """The function `f` of a script that has these global variables."""
    module = types.ModuleType("script")
    vars(module).update(variables, __file__=__file__)
    exec(source, vars(module))
    return module.f


@dataclasses.dataclass
class Options:
    factor: int
    log: list = dataclasses.field(default_factory=list)

    def scale(self, x):
        self.log.append(x)
        return x * self.factor


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    factor: int

    def __call__(self, x):
        return x * self.factor


class Colour(enum.Enum):
    RED, BLUE = range(2)


class Model:
    def __init__(self, device):
        self.device, self.calls, self.codes = device, 0, {}

    def __call__(self, x):
        self.calls += 1
        return x if self.device else x + 0

    def encode(self, x):
        return self.codes.setdefault(x, len(self.codes))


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


def _logging(n):
    log, seen, counts, total, by_key = [n], {n}, collections.Counter([n]), n, {"a": [n]}
    lock, outbox, cell = threading.Lock(), queue.Queue(), [n]

    def note(target, x):
        target.append(x)

    def udf(x):
        nonlocal total
        log.append(x)
        note(log, x)
        log.extend(each for each in [x])
        seen.add(x)
        counts[x] += 1
        counts[0] = counts.get(0, 0) + 1
        by_key["a"].append(x)
        by_key.setdefault(x, []).append(x)
        outbox.put(x)
        with lock:
            total += 1
            cell[0] += x
        try:
            return log.append(x) or x
        except ValueError:
            log.append(None)

    return udf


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
    "logs": _logging,
    "global counter": lambda n: in_module("def f(x):\n global N\n N += 1\n return x", N=n),
    "log in a dataclass": lambda n: Options(2, [n]).scale,
    "the log's own method": lambda n: [n].append,
    "model": Model,
    "attribute of a model": lambda n: lambda x, model=Model(n): model.device,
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


def _code_in(table, x):
    return table.setdefault(x, len(table))


class Inheriting(Model):
    def encode(self, x):
        return super().encode(x)

    def __getitem__(self, x):
        return self.encode(x)


class Numbering(dict):
    def __missing__(self, key):
        self[key] = len(self)
        return self[key]


class Interned:
    codes = {}  # noqa: RUF012

    def __init__(self, x):
        self.code = self.codes.setdefault(x, len(self.codes))


class Encoder:
    def __init__(self, codes):
        self.codes = codes

    def encode(self, x):
        return _code_in(self.codes, x)


STATEFUL = {
    "child.codes": ["return child.encode(x)", "return child[x]"],
    "numbering": ["return numbering[x]"],
    "Interned.codes": ["return Interned(x).code"],
    "cached().codes": ["return cached().encode(x)"],
    "pair": ["table, _ = pair\n return helper(table, x)"],
    "digest": ["digest.update(x)\n return digest.hexdigest()"],
    "text": ["text.write(x)\n return text.tell()"],
    "codes": [
        "return codes.setdefault(x, len(codes))",
        "if x not in codes: codes[x] = len(codes)\n return codes[x]",
        "table = codes\n table[x] = 1\n return len(codes)",
        "return helper(codes, x)",
        "return Encoder(codes).encode(x)",
        "return helper(x=x, table=codes)",
        "codes[x] = codes.get(x, 0) + 1\n return codes[x]",
        "return [codes.setdefault(y, len(codes)) for y in x]",
        "def add(table): table[x] = 1\n add(codes)\n return len(codes)",
        "codes.setdefault(x, []).append(1)\n return len(codes[x])",
    ],
    "seen": ["if x in seen: return 0\n seen.add(x)\n return 1"],
    "log": [
        "log.append(x)\n return len(log)",
        "return log.pop()",
        "heapq.heappush(log, x)\n return log[0]",
        "kept = log\n kept += [x]\n return sum(log)",
        "log.append(x)\n out = []\n out.append(log[0])\n return out",
    ],
    "total": [
        "global total\n total += x\n return total",
        "global total\n before, total = total, x\n return before",
    ],
    "numbers": ["return next(numbers)"],
    "numbered": ["return numbered[x]"],
    "rng": ["return rng.normal()"],
    "random.random": ["return random.random()"],
    "model.codes": ["return model.encode(x)"],
    "model.calls": ["model(x)\n return model.calls"],
}


@pytest.mark.parametrize(("name", "body"), [(k, v) for k, all_ in STATEFUL.items() for v in all_])
def test_state_that_is_changed_and_read_is_found(name, body):
    variables = {"codes": {}, "seen": set(), "log": [], "total": 0, "numbers": itertools.count()}
    variables |= {"numbered": collections.defaultdict(itertools.count().__next__)}
    variables |= {"rng": np.random.default_rng(0), "model": Model(0), "helper": _code_in}
    variables |= {"child": Inheriting(0), "numbering": Numbering(), "pair": ({}, [])}
    variables |= {"cached": functools.cache(lambda: Model(0)), "digest": hashlib.sha256()}
    variables |= {"text": io.StringIO(), "Interned": Interned, "Encoder": Encoder}
    # Python compiles a call differently if it can see that the name is a module's.
    function = in_module(f"import heapq, random\ndef f(x):\n {body}", **variables)
    assert summary(function).state == name
    assert summary(spmd.rank_local(function)).state is None


@pytest.mark.parametrize(
    ("body", "use"),
    [
        ("return hash(x) % 100", "calls hash()"),
        ("return bucket(x)", "calls hash()"),
        ("return sum(map(hash, x))", "calls hash()"),
        ("return x.__hash__()", "calls hash()"),
        ("return ' '.join(set(x.split()))", "uses the order of a set"),
        ("return [word for word in {*x.split()} - {'a'}]", "uses the order of a set"),
        ("return list({word.lower() for word in x})", "uses the order of a set"),
        ("return max(set(x), key=x.count)", "uses the order of a set"),
        ("return f'{set(x)}'", "uses the order of a set"),
        ("return list(dict(x).keys() & x)", "uses the order of a set"),
        ("return json.dumps(set(x), default=list)", "uses the order of a set"),
        (
            "for w in set(x):\n  if w < 'b': return 1\n  if w < 'c': return 2",
            "uses the order of a set",
        ),
        ("for w in set(x):\n  if w < 'b': return 1\n return 2", None),
        ("n = 0\n for w in set(x): n += x.count(w)\n return n", None),
        ("words = list(set(x))\n words.sort()\n return words", None),
        ("return {w: x.count(w) for w in set(x)}.get('a')", None),
        ("return math.fsum(x.count(w) for w in set(x))", None),
        ("return Frozen(x).factor", None),
        ("return [w for w in {'a', 'b', 'c'} if w in x]", "uses the order of a set"),
        ("return ' '.join(WORDS[x])", "uses the order of a set"),
        ("return x.startswith(tuple(WORDS[x]))", None),
        ("words = set(x)\n words = sorted(words)\n return ' '.join(words)", None),
        ("return x.hash(0)", None),
        ("hash = 1\n return x + hash", None),
        ("return ' '.join(sorted(list(set(x.split()))))", None),
        ("return len(set(x) & set('abc'))", None),
        ("return x in {'a', 'b', x.upper()}", None),
    ],
)
def test_a_use_of_the_hash_seed_is_found(body, use):
    source = f"import json, math\ndef bucket(x): return hash(x)\ndef f(x):\n {body}"
    assert summary(in_module(source, Frozen=Frozen, WORDS={0: {"a"}})).hash_seed_use == use


def test_a_module_that_the_function_imports_is_looked_into(tmp_path, monkeypatch):
    (tmp_path / "not_loaded_yet.py").write_text("def bucket(x): return hash(x)")
    monkeypatch.syspath_prepend(tmp_path)
    for source in (
        "def f(x):\n from not_loaded_yet import bucket\n return bucket(x)",
        "def f(x):\n import not_loaded_yet\n return not_loaded_yet.bucket(x)",
        "import not_loaded_yet\ndef f(x): return not_loaded_yet.bucket(x)",
    ):
        assert summary(in_module(source)).hash_seed_use == "calls hash()"


def test_an_environment_variable_that_it_names_is_compared(monkeypatch):
    def make(n):
        monkeypatch.setenv("MODEL_VERSION", str(n))
        return lambda x: os.environ["MODEL_VERSION"]

    assert differences(make) == ["the environment variable MODEL_VERSION"]


def test_a_function_that_cannot_be_followed_to_its_end_runs_on_one_rank(monkeypatch):
    monkeypatch.setattr(dataflow, "MAX_ORIGINS", 5)
    query = TABLE.select(pl.col("a").map_elements(_logging(0), pl.Int64))
    assert "too much code" in reason_for_one_rank(StepReader().read(query))


CODE = "def code(x, table): return table.setdefault(x, len(table))\n"
LOGGED = "def logged(g): return lambda *args, **kwargs: g(*args, **kwargs)\n"


@pytest.mark.parametrize(
    ("source", "state"),
    [
        (f"{CODE}S = [{{}}]\ndef f(x): return [code(y, t) for t, y in zip(S, x)]", "S"),
        (
            f"{CODE}S = {{0: {{}}}}\ndef f(x): return [code(x, t) for _, t in sorted(S.items())]",
            "S",
        ),
        (f"{CODE}S = [{{}}]\ndef f(x): return code(x, min(S, key=len))", "S"),
        (f"{CODE}S, G = {{}}, [code, lambda *_: 0]\ndef f(x): return [g(x, S) for g in G]", "S"),
        (f"{CODE}{LOGGED}S, g = {{}}, logged(code)\ndef f(x): return g(x, S)", "S"),
        (f"{CODE}S = {{}}\ndef f(x): return map(functools.partial(code, table=S), x)", "S"),
        (f"{CODE}S = {{}}\ndef f(x): return (lambda t=S: code(x, t))()", "S"),
        ("m = Model(0)\ndef f(x): return getattr(m, x)(x)", "m.codes"),
        ("class C:\n n = 0\n def __init__(s): type(s).n += 1\ndef f(x): return C().n", "C.n"),
        ("class C:\n n = 0\n def __init__(s): s.__class__.n += 1\ndef f(x): return C().n", "C.n"),
        (
            "class C:\n def __enter__(s):\n  s.n += 1\n  return s.n\n"
            "c = C()\ndef f(x):\n with c as n: return n",
            "c.n",
        ),
        ("def f(x):\n import numpy as np\n return np.random.rand()", "numpy.random.rand"),
        ("def f(x, out=None):\n if out is None: out = {}\n out[x] = 1\n return out", None),
        ("S = {}\ndef g(): return {}, S\ndef f(x):\n a, b = g()\n a[x] = b[x]\n return a", None),
        (f"{LOGGED}S = {{}}\n@logged\ndef g(a, b): a[0] = b[0]\ndef f(x): return g({{}}, S)", None),
        ("S = {0: {}}\ndef f(x):\n a = S[x]\n a = a.copy()\n a[x] = 1\n return a", None),
        ("class C: __slots__ = 'a'\ndef f(x):\n c = C()\n c.a[x] = 1\n return c.a", None),
        ("S = collections.defaultdict(lambda: math.nan)\ndef f(x): return S[x]", None),
    ],
)
def test_objects_are_told_apart_on_their_way_through_a_script(source, state):
    function = in_module(f"import collections, functools, math\n{source}", Model=Model)
    assert summary(function).state == state


@pytest.mark.parametrize(("header", "state"), [("import polars as pl", "codes"), ("", None)])
def test_an_installed_package_is_looked_into_if_it_imports_polars(monkeypatch, header, state):
    module = types.ModuleType(name := f"installed_{state}")
    monkeypatch.setitem(sys.modules, name, module)
    source = f"{header}\ncodes = {{}}\ndef f(x): return codes.setdefault(x, len(codes))"
    exec(compile(source, f"{sysconfig.get_path('purelib')}/{name}.py", "exec"), vars(module))
    assert summary(lambda x: module.f(x)).state == state


def test_hash_itself_is_a_use_of_the_hash_seed():
    assert summary(hash).hash_seed_use == "calls hash()"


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
