import functools

import pytest

from polars_spmd.engine.cli import run
from polars_spmd.engine.launcher import mpiexec, placement

_find_launcher = functools.cache(mpiexec.find_launcher)


@pytest.fixture
def run_here(monkeypatch):
    """`polars-spmd run -n 3` in this process, which saves importing Polars."""
    monkeypatch.setattr(run, "find_launcher", _find_launcher)

    def run_job(script, *, label=False, as_on_several_hosts=False):
        with monkeypatch.context() as patch:
            patch.setattr(placement.Placement, "is_on_this_host", not as_on_several_hosts)
            options = {"is_module": False, "hosts": None, "threads": 1}
            return run.run_job([str(script)], ranks=3, label=label, **options)

    return run_job
