"""Ranks that see different files under the same paths, as processes in different directories do."""

import json
import pickle

import polars as pl
import pytest

from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.operators.results import Collect
from polars_spmd.streaming.planner import plan_query
from polars_spmd.streaming.settings import Settings
from tests.mpi_launch import run_script
from tests.scans.support import table

JOB = """
    import json, os, pathlib, traceback
    import polars as pl
    import polars_spmd as spmd

    with spmd.SPMDEngine(fallback="raise") as engine:
        os.chdir(pathlib.Path(os.environ["FOLDER"], str(engine.rank)))
        outcomes = {}
        for case, source in json.loads(os.environ["CASES"]).items():
            try:
                outcomes[case] = ["rows", pl.scan_csv(source).collect(engine=engine).height]
            except Exception as error:
                outcomes[case] = [type(error).__name__, "".join(traceback.format_exception(error))]
        pathlib.Path("outcomes.json").write_text(json.dumps(outcomes))
"""
USUAL = "a\n1\n2\n"
# For each case: what is scanned, and what rank 1 has in place of the usual file.
CASES = {
    "only file": ("only file/b.csv", None),
    "listed": ([*["listed/a.csv"] * 12, "listed/b.csv"], None),
    "glob": ("glob/*.csv", None),
    "size": ("size/*.csv", "a\n1\n2\n3\n"),
    "contents": ("contents/*.csv", "a\n1\n3\n"),
    "types": ("types/b.csv", "a\nx\ny\n"),
    "copies": ("copies/*.csv", USUAL),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    for rank in range(2):
        for case, (_, odd) in CASES.items():
            (folder / str(rank) / case).mkdir(parents=True)
            for name, text in {"a.csv": USUAL, "b.csv": odd if rank else USUAL}.items():
                if text is not None:
                    (folder / str(rank) / case / name).write_text(text)
    sources = json.dumps({case: source for case, (source, _) in CASES.items()})
    run_script(JOB, 2, env={"FOLDER": str(folder), "CASES": sources})
    return [json.loads((folder / str(rank) / "outcomes.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("case", [case for case in CASES if case != "copies"])
def test_all_ranks_raise_an_error_that_names_the_rank_and_the_file(outcomes, case):
    (kind, text), (other_kind, other_text) = (by_case[case] for by_case in outcomes)
    assert kind == other_kind
    assert kind in ("CollectiveMismatchError", "FileNotFoundError")
    for shown in (text, other_text):
        assert "rank 1" in shown
        assert f"{case}/b.csv" in shown


def test_equal_copies_are_one_table_even_after_such_errors(outcomes):
    assert [by_case["copies"] for by_case in outcomes] == [["rows", 4]] * 2


def test_ranks_agree_on_many_files_without_sending_the_list(tmp_path):
    for number in range(300):
        table(1).write_csv(tmp_path / f"{number}.csv")
    plan = plan_query([StepReader().read(pl.scan_csv(tmp_path))], Collect, Settings())
    assert len(pickle.dumps(plan.observe())) < 400
