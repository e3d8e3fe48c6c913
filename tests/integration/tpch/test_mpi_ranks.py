import pytest

from benchmarks.harness.outcomes import load_outcomes
from benchmarks.harness.results import Result
from benchmarks.tpch.queries import QUERIES
from tests.support.mpi_launch import PROJECT, run_python

pytestmark = pytest.mark.timeout(120)


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_rank_gets_the_plain_answers(ranks, dataset, plain_answer, tmp_path):
    options = [
        "--side=spmd",
        f"--data={dataset.folder}",
        f"--scale={dataset.scale}",
        f"--output={tmp_path}",
        "--timeout=30",
    ]
    run_python(["-m", "benchmarks.tpch.worker", *options, *QUERIES], ranks, timeout=90)

    problems = []
    for name in QUERIES:
        outcomes = load_outcomes(tmp_path, name, ranks)
        assert outcomes is not None, f"not every rank ran {name}"
        result = Result(expected=plain_answer(name))
        result.record("spmd", outcomes)
        problems += [f"{name} {each.kind}: {each.detail}" for each in result.problems.values()]
    assert not problems, "\n".join(problems)


def test_demo_prints_its_result_once(dataset):
    job = run_python([PROJECT / "examples" / "demo.py", dataset.folder], 2)
    assert job.stdout.count("1-URGENT") == 1
