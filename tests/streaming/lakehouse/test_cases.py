"""Every case, on thread ranks and under MPI."""

import pytest

from polars_spmd.common.polars_compat import IS_POLARS_1
from tests.streaming.lakehouse.cases import CASES, Job
from tests.streaming.lakehouse.support import Iceberg
from tests.support.mpi_launch import run_script
from tests.support.ranks import on_ranks

NAMES = [f"{case.__name__}-{kind.__name__}" for case, kind in CASES]


@pytest.mark.parametrize(("case", "kind"), CASES, ids=NAMES)
def test_on_thread_ranks(case, kind, tmp_path):
    table = kind(tmp_path)
    on_ranks(lambda engine: case(Job(engine), table))


@pytest.mark.skipif(IS_POLARS_1, reason="it has no other planner")
@pytest.mark.parametrize("case", [case for case, kind in CASES if kind is Iceberg])
def test_without_the_planner_of_polars(case, tmp_path, monkeypatch):
    monkeypatch.setenv("POLARS_ICEBERG_PLANNER", "pyiceberg")
    table = Iceberg(tmp_path)
    on_ranks(lambda engine: case(Job(engine), table))


@pytest.mark.mpi
def test_under_mpi(tmp_path):
    script = f"""
        from pathlib import Path
        import polars_spmd as spmd
        from tests.streaming.lakehouse.cases import CASES, Job
        from tests.support.ranks import forced_engine

        with forced_engine(spmd.world()) as engine:
            job = Job(engine)
            for number, (case, kind) in enumerate(CASES):
                folder = Path({str(tmp_path)!r}, str(number))
                job.do(lambda: folder.mkdir() or kind(folder))
                case(job, kind(folder))
                job.do(lambda: print(f"{{case.__name__}}-{{kind.__name__}}"))
    """
    assert run_script(script, 3, timeout=110).stdout.split() == NAMES
