"""Gives pytest the `spmd` marker, and the fixtures `spmd_comm` and `spmd_engine`.

Ranks are threads, unless a launcher started pytest: then they are its processes.
"""

import functools
from collections.abc import Generator
from typing import Any, NoReturn

import pytest

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.collectives.bootstrap.launch import duplicate
from polars_spmd.collectives.bootstrap.rank_process import is_launched
from polars_spmd.collectives.bootstrap.thread_ranks import run_threads
from polars_spmd.common.errors import CollectiveMismatchError
from polars_spmd.testing.marker import marker_options
from polars_spmd.testing.outcomes import RankOutcome, outcome_of, raise_verdict
from polars_spmd.testing.supervision import RankTest, run_test

_RANKS = "_spmd_ranks"
# Seconds to wait for a process that is still in a fixture, or in a test that is not for ranks.
_LATE_PROCESS = 1800.0


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "spmd(ranks=[1, 2, 3], timeout=60, **options): run the test once for each number of "
        "ranks, on all of them at once, and report it as hanging after `timeout` seconds. The "
        "options go to the spmd_engine",
    )


class _PerRank:
    """Fixtures are set up once for all ranks, so this stands in until each rank calls the test."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<each rank's {self._name}>"

    def __getattr__(self, attribute: str) -> NoReturn:
        raise AttributeError(
            f"{self._name} exists only as an argument of the test itself, since fixtures are set "
            f"up once for all ranks; let the fixture return a function that takes {self._name}"
        )


@pytest.fixture
def spmd_comm() -> Any:
    """This rank's `Communicator`, new for each test."""
    return _PerRank("spmd_comm")


@pytest.fixture
def spmd_engine() -> Any:
    """This rank's `SPMDEngine`, new for each test. It spreads every input, however small."""
    return _PerRank("spmd_engine")


@pytest.fixture
def _spmd_ranks(request: pytest.FixtureRequest) -> int:
    ranks: int = request.param
    return ranks


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    has_fixture = not {"spmd_comm", "spmd_engine"}.isdisjoint(metafunc.fixturenames)
    if has_fixture or metafunc.definition.get_closest_marker("spmd"):
        counts = marker_options(metafunc.definition).ranks
        metafunc.fixturenames.append(_RANKS)
        metafunc.parametrize(_RANKS, counts, indirect=True, ids=lambda count: f"ranks{count}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    """A process whose fixture fails or skips never calls the test, so the others must not."""
    __tracebackhide__ = True
    ranks = _ranks_of(item)
    if ranks is None or not is_launched():
        return (yield)
    control = _launched_ranks()
    outcome, errors = RankOutcome(), {}
    try:
        yield
    except (Exception, pytest.skip.Exception, pytest.fail.Exception) as error:
        outcome, errors = outcome_of(error, control.rank), {control.rank: error}
    names, outcomes = zip(*control.allgather((item.nodeid, outcome)), strict=True)
    for rank, name in enumerate(names):
        if name != names[0]:
            raise CollectiveMismatchError(
                f"rank 0 is at {names[0]} but rank {rank} is at {name}; "
                "all ranks must run the same tests in the same order"
            )
    raise_verdict(outcomes, errors)
    if ranks > control.size:
        pytest.skip(f"needs {ranks} ranks, and the launcher started {control.size}")
    return None


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    __tracebackhide__ = True
    ranks = _ranks_of(pyfuncitem)
    if ranks is None:
        return (yield)
    function = pyfuncitem.obj
    options = marker_options(pyfuncitem)
    pyfuncitem.obj = lambda **arguments: _run(
        RankTest(function, arguments, ranks, options.timeout, options.engine)
    )
    try:
        return (yield)
    finally:
        pyfuncitem.obj = function


def _run(test: RankTest) -> None:
    __tracebackhide__ = True
    if is_launched():
        control = _launched_ranks()
        results = {control.rank: run_test(test, control)}
    else:
        on_each = functools.partial(run_test, test)
        results = dict(enumerate(run_threads(on_each, test.ranks, timeout=None)))
    outcomes, _ = next(iter(results.values()))
    raise_verdict(outcomes, {rank: error for rank, (_, error) in results.items() if error})


@functools.cache
def _launched_ranks() -> Communicator:
    return duplicate(None, timeout=_LATE_PROCESS)


def _ranks_of(item: pytest.Item) -> int | None:
    ranks: int | None = item.callspec.params.get(_RANKS) if hasattr(item, "callspec") else None
    return ranks
