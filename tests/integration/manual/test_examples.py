"""The Python blocks of each page, one after another, are a program that works."""

import re
import runpy

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.integration.manual.pages import PAGES, page_named
from tests.support.local_ray import started_ray
from tests.support.mpi_launch import PROJECT, run_python

ON_A_GPU = ("gpu.md", "cudf-engine.md")
NOT_UNDER_MPI = ("ray.md", "testing.md", *ON_A_GPU)


def program_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Saves a page's program in a working folder that has the manual's sample table."""
    monkeypatch.chdir(tmp_path)
    runpy.run_path(PROJECT / "examples" / "sales.py")

    def save(page):
        path = tmp_path / "test_example.py"
        path.write_text(program_of(page))
        return path

    return save


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if program_of(page) and page.name not in NOT_UNDER_MPI],
    ids=lambda page: page.name,
)
def test_page_runs_on_two_ranks(page, script):
    job = run_python([script(page)], 2)
    assert "Warning" not in job.stderr


def test_ray_page_runs(script, capsys):
    started_ray()
    runpy.run_path(script(page_named("ray.md")), run_name="__main__")
    assert "[42, 42]" in capsys.readouterr().out


def test_testing_page_passes(script, pytester):
    pytester.runpytest_subprocess(script(page_named("testing.md"))).assert_outcomes(passed=3)


@pytest.mark.parametrize("name", ON_A_GPU)
def test_gpu_page_runs_up_to_its_missing_gpu(name, script):
    job = run_python([script(page_named(name))], 2, env={"CUDA_VISIBLE_DEVICES": ""}, check=False)
    assert re.search(r"SPMDError: .*(GPU|gpu)", job.stderr)


def test_visits_example_writes_plain_polars_answer(tmp_path):
    example = PROJECT / "examples" / "visits.py"
    job = run_python([example, tmp_path], 3)
    assert job.stdout.count("search ad") == 1

    expected = runpy.run_path(example)["visits"](tmp_path).collect()
    assert_frame_equal(pl.read_parquet(tmp_path / "visits"), expected)
