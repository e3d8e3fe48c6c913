"""The plugin on simulated ranks."""

import pytest

IMPORTS = "import threading\nimport polars as pl\nimport pytest\n"


@pytest.fixture
def run(pytester):
    def run(source, *options):
        path = pytester.makepyfile(source)
        path.write_text(IMPORTS + path.read_text())
        return pytester.runpytest_inprocess("--strict-markers", *options)

    return run


def test_the_body_runs_on_every_rank_for_each_count(run):
    result = run(
        """
        seen = []

        @pytest.mark.spmd(ranks=[1, 3])
        @pytest.mark.parametrize("offset", [10])
        def test_ranks(spmd_comm, spmd_engine, offset):
            assert (spmd_engine.rank, spmd_engine.size) == (spmd_comm.rank, spmd_comm.size)
            rows = spmd_engine.partitioned(pl.DataFrame({"a": [offset + spmd_comm.rank]}))
            seen.append((spmd_comm.rank, rows.sum().collect(engine=spmd_engine).item()))

        def test_seen():
            assert sorted(seen) == [(0, 10), (0, 33), (1, 33), (2, 33)]
        """,
        "-v",
    )
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(["*test_ranks*ranks1*PASSED*", "*test_ranks*ranks3*PASSED*"])


def test_a_fixture_or_the_marker_alone_is_enough(run):
    run("""
        sizes, calls = set(), []

        def test_fixture(spmd_comm):
            sizes.add(spmd_comm.size)

        class TestMethod:
            @pytest.mark.spmd(2)
            def test_marker(self):
                calls.append(None)

        def test_seen():
            assert (sizes, len(calls)) == ({1, 2, 3}, 2)
    """).assert_outcomes(passed=5)


def test_a_coroutine_owns_its_engine(run):
    run("""
        @pytest.mark.spmd(2)
        async def test_async(spmd_engine):
            query = pl.LazyFrame({"a": [1]}).map_batches(lambda rows: rows)
            assert (await query.collect_async(engine=spmd_engine)).item() == 2
    """).stdout.fnmatch_lines(["E*assert 1 == 2", "*1 failed*"])


@pytest.mark.parametrize(
    "waiting", ["spmd_comm.barrier()", "spmd_engine.comm.barrier()", "part.barrier()"]
)
def test_a_failure_shows_its_rank_and_the_detail_while_others_wait(run, waiting):
    result = run(f"""
        @pytest.mark.spmd(ranks=3)
        def test_fails(spmd_comm, spmd_engine):
            part = spmd_comm.split(0)
            assert [1, 2] == [1, 3 if spmd_comm.rank == 1 else 2]
            {waiting}
    """)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        [">*assert [[]1, 2[]] ==*", "E*At index 1 diff: 2 != 3", "E*Raised on rank 1 of 3."]
    )
    result.stdout.no_fnmatch_line("*failed too*")
    result.stdout.no_fnmatch_line("*hangs*")


def test_other_ranks_that_fail_are_listed(run):
    result = run("""
        @pytest.mark.spmd(2)
        def test_fails(spmd_comm):
            raise ValueError(f"mine is {spmd_comm.rank}")
    """)
    result.stdout.fnmatch_lines(["E*Rank ? failed too: ValueError: mine is ?"])


def test_a_collective_too_many_fails_without_waiting_for_the_timeout(run):
    result = run("""
        @pytest.mark.spmd(2, timeout=None)
        def test_extra(spmd_comm, spmd_engine):
            if spmd_comm.rank == 1:
                spmd_comm.barrier()
    """)
    result.stdout.fnmatch_lines(["E*CollectiveMismatchError: rank 0 skipped*", "*1 failed*"])


def test_a_hang_shows_each_ranks_stack_and_pending_operations(run):
    result = run("""
        release = threading.Event()

        def stuck_here():
            release.wait()

        @pytest.mark.spmd(3, timeout=2)
        def test_hangs(spmd_comm):
            if spmd_comm.rank == 1:
                stuck_here()
            if spmd_comm.rank == 0:
                spmd_comm.recv(1)

        @pytest.mark.spmd(3)
        def test_next(spmd_comm):
            release.set()
            assert spmd_comm.allgather(spmd_comm.rank) == [0, 1, 2]
    """)
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(
        [
            "The test hangs.",
            "rank 0 has not finished after 2 s",
            "  waiting in recv*",
            "*in test_hangs",
            "*spmd_comm.recv(1)",
            "rank 1 has not finished after 2 s",
            "Pending operations: none",
            "*in stuck_here",
            "rank 2 has passed",
        ]
    )


def test_skips_and_expected_failures_on_one_rank_count_for_all(run):
    run("""
        pytestmark = pytest.mark.spmd(2)

        @pytest.mark.parametrize("stop", [pytest.skip, pytest.xfail])
        def test_stops(spmd_comm, stop):
            if spmd_comm.rank == 1:
                stop("not here")
            spmd_comm.barrier()

        @pytest.mark.xfail(raises=KeyError)
        def test_marked(spmd_comm):
            if spmd_comm.rank == 1:
                raise KeyError
            spmd_comm.barrier()

        def test_a_skip_hides_no_failure(spmd_comm):
            if spmd_comm.rank == 0:
                pytest.skip("not here")
            with pytest.raises(Exception):
                spmd_comm.barrier()
            assert False
    """).assert_outcomes(skipped=1, xfailed=2, failed=1)


def test_a_fixture_that_uses_the_engine_is_told_the_remedy(run):
    result = run("""
        @pytest.fixture
        def table(spmd_engine):
            return spmd_engine.partitioned(pl.DataFrame())

        @pytest.mark.spmd(2)
        def test_table(table):
            pass
    """)
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["E*let the fixture return a function that takes spmd_engine"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("ranks=0", "takes `ranks`*not 0"),
        ("ranks=[]", "takes `ranks`*"),
        ("ranks='2'", "takes `ranks`*not '2'"),
        ("2, 60", "takes `ranks` once*"),
        ("timeout=0", "takes `timeout`*not 0"),
        ("timeout='1'", "takes `timeout`*not '1'"),
        ("rank=2", "has no option `rank`; it takes ranks, timeout, *fallback*"),
        ("comm=None", "has no option `comm`*"),
        ("fallback='raise'", "gives `fallback` to the spmd_engine, which is not an argument*"),
    ],
)
def test_a_wrong_marker_is_an_error(run, options, message):
    result = run(f"""
        @pytest.mark.spmd({options})
        def test_marked(spmd_comm):
            pass
    """)
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines([f"*test_marked: the spmd marker {message}"])


@pytest.mark.parametrize(
    "name", ["local_engine", "fallback", "memory_limit", "spill_dir", "progress"]
)
def test_a_wrong_value_for_the_engine_is_named(run, name):
    result = run(f"""
        @pytest.mark.spmd(2, {name}=[1])
        def test_marked(spmd_engine):
            pass
    """)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([f"E*Error: *{name}*"])
