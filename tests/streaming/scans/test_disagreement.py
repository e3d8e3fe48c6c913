"""Ranks that see different files under the same paths, as processes in different directories do."""

import json
import pickle
from contextlib import nullcontext
from types import SimpleNamespace

import polars as pl
import pyarrow.parquet as pq
import pytest

import polars_spmd as spmd
from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.executor.pipeline import plan_query
from polars_spmd.streaming.operators.results import Collect
from polars_spmd.streaming.runtime.settings import Settings
from polars_spmd.streaming.scans import copies
from polars_spmd.streaming.scans.files import File
from tests.streaming.scans.support import assert_spread, table
from tests.support.mpi_launch import run_script

JOB = """
    import json, os, pathlib, traceback
    import polars as pl
    import polars_spmd as spmd

    with spmd.SPMDEngine(fallback="raise") as engine:
        os.chdir(pathlib.Path(os.environ["FOLDER"], str(engine.rank)))
        outcomes = {}
        for case, source in json.loads(os.environ["CASES"]).items():
            try:
                scan = {"parquet": pl.scan_parquet, "ipc": pl.scan_ipc}.get(case, pl.scan_csv)
                source = pathlib.Path(source).read_bytes() if case == "bytes" else source
                outcomes[case] = ["rows", scan(source).collect(engine=engine).height]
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
# Copies of equal size, ends and statistics, which differ in one value in the middle.
MIDDLE = {
    "csv": lambda rows, path: rows.write_csv(path),
    "bytes": lambda rows, path: rows.write_csv(path),
    "ipc": lambda rows, path: rows.write_ipc(path),
    "parquet": lambda rows, path: pq.write_table(
        rows.to_arrow(), path, compression="none", use_dictionary=False
    ),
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
        rows = pl.DataFrame({"a": pl.int_range(100_000, eager=True).scatter(50_000, 50_000 + rank)})
        for case, write in MIDDLE.items():
            write(rows, folder / str(rank) / f"middle.{case}")
    paths = {case: source for case, (source, _) in CASES.items()}
    sources = json.dumps({case: f"middle.{case}" for case in MIDDLE} | paths)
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


@pytest.mark.parametrize("case", MIDDLE)
def test_copies_that_differ_only_in_the_middle_are_refused(outcomes, case):
    for kind, text in (by_case[case] for by_case in outcomes):
        assert kind == "CollectiveMismatchError"
        assert case == "bytes" or f"middle.{case} has other contents on rank 1" in text


def test_shared_files_are_not_read_to_compare_them(tmp_path, monkeypatch):
    monkeypatch.delattr(copies, "_checksums")
    table(100).write_csv(tmp_path / "a.csv")
    assert_spread(pl.scan_csv(tmp_path / "a.csv"))


@pytest.mark.parametrize("odd", [None, 1, 3])
def test_ranks_that_share_a_copy_read_it_between_them(odd, tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "_BLOCK", 3)
    hosts = [b"a", b"b", b"a"]
    for host in (b"a", b"b"):
        data = bytearray(b"0123456789ab")
        if odd is not None and host == b"b":
            data[3 * odd] = 0
        (tmp_path / host.decode()).write_bytes(data)

    def work(comm):
        context = SimpleNamespace(
            rank=comm.rank, check=lambda: None, allgather=lambda _, value: comm.allgather(value)
        )
        files = [File.at(str(tmp_path / hosts[comm.rank].decode()))]
        refusal = pytest.raises(spmd.CollectiveMismatchError, match="on rank 1 than")
        with nullcontext() if odd is None else refusal:
            copies.compare(context, None, files, hosts)

    spmd.run_threads(work, 3)


def test_equal_copies_are_one_table_even_after_such_errors(outcomes):
    assert [by_case["copies"] for by_case in outcomes] == [["rows", 4]] * 2


def test_ranks_agree_on_many_files_without_sending_the_list(tmp_path):
    for number in range(300):
        table(1).write_csv(tmp_path / f"{number}.csv")
    plan = plan_query([StepReader().read(pl.scan_csv(tmp_path))], Collect, Settings())
    assert len(pickle.dumps(plan.logical.observe())) < 400
