import re
import threading
import tomllib

import polars as pl
import pytest
from packaging.requirements import Requirement

import polars_spmd as spmd
from polars_spmd.collectives.api.communicator import endpoint_of
from polars_spmd.collectives.bootstrap import launch
from polars_spmd.common import polars_compat
from polars_spmd.engine.host import polars_check
from polars_spmd.streaming.dsl import node_specs
from tests.support.mpi_launch import PROJECT


@pytest.fixture
def install(monkeypatch):
    polars_check._problem_with.cache_clear()
    yield lambda version: monkeypatch.setattr(pl, "__version__", version)
    polars_check._problem_with.cache_clear()


def start_three():
    def start(comm):
        try:
            spmd.SPMDEngine(comm).close()
        except spmd.SPMDError as error:
            return str(error)

    return spmd.run_threads(start, 3)


def test_the_requirement_begins_each_line_at_the_version_that_is_tested():
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    (allowed,) = (
        r.specifier for r in map(Requirement, project["dependencies"]) if r.name == "polars"
    )
    locks = (PROJECT / "requirements" / f"polars{line}.lock" for line in (1, 2))
    locked = [re.search(r"^polars==(.*)", lock.read_text(), re.MULTILINE)[1] for lock in locks]
    assert locked == [".".join(map(str, version)) for version in polars_check.TESTED]
    assert [*allowed.filter(["1.43.2", "1.44.1", "2.0.0", "2.1.0", "2.1.9", *locked])] == locked


@pytest.mark.parametrize("version", ["1.44.1", "2.0.0", "2.1.0"])
def test_an_excluded_version_is_refused(install, version):
    install(version)
    for message in start_three():
        assert f"does not work with Polars {version}. Install" in message


def test_a_newer_version_with_the_same_plans_is_accepted(install):
    install("2.3.0")
    assert start_three() == [None] * 3


def test_a_newer_version_with_other_plans_gets_one_message(install, monkeypatch):
    install("2.3.0b1")
    monkeypatch.delitem(node_specs._SPECS, "Sort")
    (message,) = set(start_three())
    assert "has changed the format of its plans for: sort. Install" in message


def test_ranks_with_different_runtimes_are_refused(monkeypatch):
    runtime = threading.local()
    monkeypatch.setattr(polars_compat, "get_runtime_repr", lambda: runtime.name)
    monkeypatch.setattr(launch, "_versions", launch._versions.__wrapped__)

    def join(comm):
        runtime.name = "rt64" if comm.rank == 2 else "rt32"
        with pytest.raises(spmd.CollectiveMismatchError, match=r"on rt32 and rank 2 .* on rt64"):
            launch.compare_versions(endpoint_of(comm), 60)

    spmd.run_threads(join, 3)
