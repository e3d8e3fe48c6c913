import pytest

import polars_spmd as spmd
from benchmarks.tpch.answers import assert_same_answer
from benchmarks.tpch.variants import QUERIES_AND_VARIANTS


@pytest.mark.timeout(60)
@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("name", QUERIES_AND_VARIANTS)
def test_every_rank_gets_the_plain_answer(name, ranks, dataset, plain_answer):
    def collect(comm):
        with spmd.SPMDEngine(comm, fallback="raise") as engine:
            return QUERIES_AND_VARIANTS[name](dataset.scan()).collect(engine=engine)

    answers = spmd.run_threads(collect, ranks, timeout=30)

    assert len(answers) == ranks
    for answer in answers:
        assert_same_answer(answer, plain_answer(name))
