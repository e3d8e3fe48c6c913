"""Finds the UDFs that change captured state and read it again, and so run on one rank."""

import collections
import functools
import hashlib
import io
import itertools
import sys
import sysconfig
import types

import numpy as np
import polars as pl
import pytest

import polars_spmd as spmd
from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.udfs import dataflow
from polars_spmd.streaming.udfs.summary import reason_for_one_rank
from tests.streaming.udfs.support import TABLE, Model, in_module, logging_udf, summary

pytestmark = pytest.mark.filterwarnings("ignore::polars.exceptions.PolarsInefficientMapWarning")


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


def test_a_function_that_cannot_be_followed_to_its_end_runs_on_one_rank(monkeypatch):
    monkeypatch.setattr(dataflow, "MAX_ORIGINS", 5)
    query = TABLE.select(pl.col("a").map_elements(logging_udf(0), pl.Int64))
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
