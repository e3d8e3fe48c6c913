"""cuDF's translator accepts every fragment of TPC-H, and the GPU path gives Polars' answers."""

import pytest

from benchmarks.tpch.answers import assert_same_answer
from benchmarks.tpch.queries import QUERIES
from tests.integration.tpch.conftest import dataset, plain_answer  # noqa: F401
from tests.support.ranks import on_ranks

# ruff: noqa: F811


def check(name, dataset, plain_answer, ranks):
    def collect(engine):
        return QUERIES[name](dataset.scan()).collect(engine=engine)

    # With fallback="raise", a fragment that cuDF refuses fails the query.
    for answer in on_ranks(collect, ranks, "unforced", local_engine="gpu"):
        assert_same_answer(answer, plain_answer(name))


@pytest.mark.parametrize("name", QUERIES)
@pytest.mark.parametrize("is_cramped", [False, True])
def test_with_pretended_gpus(name, is_cramped, gpus, cpu_work, dataset, plain_answer):
    if is_cramped:
        gpus.memory = 8 << 20
    check(name, dataset, plain_answer, 1 + (int(name[1:]) + is_cramped) % 3)
    assert "Scan" in gpus.nodes
    assert not gpus.overflows
    assert not cpu_work


@pytest.mark.parametrize("name", QUERIES)
def test_on_a_device(name, device, dataset, plain_answer):
    check(name, dataset, plain_answer, 2)
