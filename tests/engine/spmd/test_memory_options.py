import os

import polars as pl
import pytest

import polars_spmd as spmd
from polars_spmd.common.sizes import bytes_of, parse_size
from polars_spmd.engine.host.capacity import memory_limits
from tests.streaming.memory.support import on_ranks


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ("4GiB", 4 << 30),
        ("1.5 GB", 1_500_000_000),
        (" 512mib ", 512 << 20),
        ("2G", 2 * 10**9),
        ("1000000", 10**6),
        (1 << 40, 1 << 40),
        (4e9, 4 * 10**9),
    ],
)
def test_sizes(given, size):
    assert parse_size(given) == size


def test_short_strings_count_for_their_views():
    assert bytes_of(pl.DataFrame({"flag": ["y"] * 1000})) >= 16_000


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        *(
            ("memory_limit", each, ValueError)
            for each in ("lots", "4 GiBs", "", -1, 0, 4, True, float("nan"), [1], "9" * 400)
        ),
        ("spill_dir", 7, TypeError),
        ("spill_dir", "", ValueError),
        ("spill_dir", "s3://bucket/spill", ValueError),
        ("spill_dir", __file__, ValueError),
    ],
)
def test_a_bad_value_on_one_rank_is_an_error_on_all(option, value, error):
    def work(comm):
        with pytest.raises(error, match=rf"{option} must be .*\(on rank 1\)"):
            spmd.SPMDEngine(comm, **({option: value} if comm.rank == 1 else {}))

    spmd.run_threads(work, 2)


def test_ranks_with_different_limits_agree_on_what_may_be_gathered():
    def work(comm):
        with spmd.SPMDEngine(comm, memory_limit=["1GiB", "8MiB", None][comm.rank]) as engine:
            return engine._runner.pool.limit, engine._runner.settings.gather_bytes

    limits, gathered = zip(*spmd.run_threads(work, 3), strict=True)
    assert limits[:2] == (1 << 30, 8 << 20)
    assert set(gathered) == {1 << 20}


def test_the_default_is_divided_among_the_ranks_of_a_host():
    (alone,), shared = (on_ranks(lambda engine: engine._runner.pool.limit, n) for n in (1, 3))
    assert alone < os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert shared == [pytest.approx(alone / 3)] * 3


def test_cgroup_limits_of_both_versions_and_of_parents(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpu:/other\n4:memory:/job\n0::/job/step\n",
        "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "3000\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "2000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(memory_limits(tmp_path)) == [2000, 3000]
    assert not list(memory_limits(tmp_path / "not Linux"))
