"""Finds the UDFs whose result depends on Python's hash seed."""

import pytest

from tests.streaming.udfs.support import Frozen, in_module, summary

pytestmark = pytest.mark.filterwarnings("ignore::polars.exceptions.PolarsInefficientMapWarning")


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


def test_hash_itself_is_a_use_of_the_hash_seed():
    assert summary(hash).hash_seed_use == "calls hash()"
