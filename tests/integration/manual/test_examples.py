"""Every program in the manual works."""

import importlib.util
import re
import runpy
import sys

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from polars_spmd.common.polars_compat import IS_POLARS_1
from tests.integration.manual.pages import PAGES, examples_of
from tests.support.local_ray import started_ray
from tests.support.mpi_launch import PROJECT, run_command, run_python

# A program that holds none of these texts runs on MPI ranks.
KINDS = {
    "ProcessEngine(": "driver",
    "RayEngine(": "ray_engine",
    "create_collective_group(": "ray_group",
    "pytest.mark.spmd": "pytest",
    'local_engine="gpu"': "gpu",
    "cudf_engine(": "cudf",
}
EXAMPLES = [example for page in PAGES for example in examples_of(page)]
NO_DEVICE = r"CUDA says \".*\" with CUDA_VISIBLE_DEVICES=''"


def kind_of(example):
    return next((kind for text, kind in KINDS.items() if text in example.source), "mpi")


def for_each(kind):
    examples = [example for example in EXAMPLES if kind_of(example) == kind]
    assert examples, f"the manual has no example of the kind {kind}"
    return pytest.mark.parametrize("script", examples, ids=lambda each: each.name, indirect=True)


@pytest.fixture
def script(request, tmp_path, monkeypatch):
    """An example, saved in a working folder that has the manual's sample table."""
    monkeypatch.chdir(tmp_path)
    runpy.run_path(PROJECT / "examples" / "sales.py")
    path = tmp_path / "test_example.py"
    path.write_text(request.param.source)
    return path


@for_each("mpi")
def test_example_runs_on_two_ranks(script):
    job = run_python([script], 2)
    assert "Warning" not in job.stderr


@for_each("driver")
def test_driver_example_runs(script):
    job = run_command([sys.executable, script])
    assert job.stdout
    assert "Warning" not in job.stderr


@for_each("ray_engine")
def test_ray_engine_example_runs(script, capsys):
    started_ray()
    runpy.run_path(script, run_name="__main__")
    assert "shape: (2, 2)" in capsys.readouterr().out


@for_each("ray_group")
def test_ray_group_example_runs(script, capsys):
    started_ray()
    runpy.run_path(script, run_name="__main__")
    assert "[42, 42]" in capsys.readouterr().out


@for_each("pytest")
def test_testing_example_passes(script, pytester):
    pytester.runpytest_subprocess(script).assert_outcomes(passed=3)


def assert_refused_without_a_gpu(script, message):
    job = run_python([script], 2, env={"CUDA_VISIBLE_DEVICES": ""}, check=False)
    assert job.returncode != 0
    assert re.search(rf"SPMDError: {message}$", job.stderr, re.M), job.stderr


@for_each("gpu")
def test_gpu_example_runs_up_to_its_missing_gpu(script):
    if not IS_POLARS_1:
        cause = r"it has Polars 2\.\S+, and cudf-polars works only with Polars 1"
    elif not importlib.util.find_spec("cudf_polars"):
        cause = r"cudf-polars cannot be imported \(No module named 'cudf_polars'\)"
    else:
        cause = NO_DEVICE
    remedy = r'Nor can 1 other rank\(s\)\. To run on the CPU, use local_engine="streaming"'
    assert_refused_without_a_gpu(script, rf"rank 0 on \S+ cannot use a GPU: {cause}\. .*{remedy}")


@for_each("cudf")
def test_cudf_example_runs_up_to_its_missing_gpu(script):
    if importlib.util.find_spec("cudf_polars"):
        message = rf"cudf_engine found no usable GPU for a rank: {NO_DEVICE}\. It needs an .*"
    else:
        message = r"cudf_engine cannot load cuda\.bindings \(No module named 'cuda.*'\): .*"
    assert_refused_without_a_gpu(script, message)


def test_visits_example_writes_plain_polars_answer(tmp_path):
    example = PROJECT / "examples" / "visits.py"
    job = run_python([example, tmp_path], 3)
    assert job.stdout.count("search ad") == 1

    expected = runpy.run_path(example)["visits"](tmp_path).collect()
    assert_frame_equal(pl.read_parquet(tmp_path / "visits"), expected)
