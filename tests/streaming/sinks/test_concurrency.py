"""Jobs that write and read the same files at once."""

import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.engine.cli import main
from polars_spmd.streaming.scans.operator import FileScan
from polars_spmd.streaming.storage import leases, recovery
from polars_spmd.streaming.storage.local_participant import LocalParticipant
from tests.streaming.sinks.support import TABLE, contents, during_the_query, fails_cleanly, sink
from tests.support.mpi_launch import run_command
from tests.support.ranks import on_ranks


def rows(version, keys=(1, 2)):
    return pl.concat(TABLE.select("n", v=pl.lit(version), k=pl.lit(k, pl.Int64)) for k in keys)


def write(base, version, keys=(1, 2)):
    sink("sink_parquet", pl.PartitionBy(base, key="k"), rows(version, keys))


def scan(path):
    return on_ranks(lambda engine: pl.scan_parquet(path).collect(engine=engine))[0]


@contextmanager
def half_committed(monkeypatch, first):
    """Holds `first` in the midst of its commit. Gives a way to start a job and see it wait."""
    is_half_done, may_go_on, waits = threading.Event(), threading.Event(), threading.Event()
    install, are_expired = LocalParticipant.install, recovery.Recovery.recover_if_expired

    def pause(participant, decision, positions):
        install(participant, decision, positions[:1])
        is_half_done.set()
        assert may_go_on.wait(60)
        install(participant, decision, positions[1:])

    def note_waiting(*arguments):
        waits.set()
        return are_expired(*arguments)

    def start_waiting(job):
        waits.clear()
        outcome = pool.submit(job)
        assert waits.wait(60)
        assert not outcome.done()
        return outcome

    monkeypatch.setattr(LocalParticipant, "install", pause)
    monkeypatch.setattr(recovery.Recovery, "recover_if_expired", note_waiting)
    with ThreadPoolExecutor(4) as pool:
        outcome = pool.submit(first)
        try:
            assert is_half_done.wait(60)
            yield start_waiting
        finally:
            may_go_on.set()
        outcome.result()


@pytest.mark.parametrize("part", ["", "k=2", "*/*.parquet"])
def test_a_scan_waits_for_a_live_commit(tmp_path, monkeypatch, part):
    write(tmp_path / "t", 0)
    with half_committed(monkeypatch, lambda: write(tmp_path / "t", 1)) as start_waiting:
        reader = start_waiting(lambda: scan(tmp_path / "t" / part))
    assert reader.result()["v"].to_list() == [1] * (20 if part == "k=2" else 40)


def test_writers_take_turns(tmp_path, monkeypatch):
    write(base := tmp_path / "t", 0)
    inner = pl.PartitionBy(base / "k=1", max_rows_per_file=3)
    with half_committed(monkeypatch, lambda: write(base, 1)) as start_waiting:
        others = [
            start_waiting(lambda: write(base, 2, keys=(2, 3))),
            start_waiting(lambda: sink("sink_parquet", inner, rows(3, keys=(1,)))),
        ]
    assert [each.result() for each in others] == [None, None]
    assert_frame_equal(pl.read_parquet(base), pl.concat([rows(3, (1,)), rows(2, (2, 3))]))
    assert not [path for path in contents(tmp_path) if ".spmd" in path]


def test_many_writers_of_a_new_table_at_once(tmp_path):
    base = tmp_path / "new" / "t"
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda job: write(base, job, keys=(0, 1, 10 + job)), range(6)))
    found = pl.read_parquet(base)
    assert found.height == 8 * 20
    assert found.filter(pl.col("k") < 10)["v"].n_unique() == 1
    assert not [path for path in contents(tmp_path) if ".spmd" in path]


def test_of_two_updates_of_one_version_only_one_succeeds(tmp_path, monkeypatch):
    write(tmp_path, 0)
    together, lock = threading.Barrier(2), LocalParticipant.lock
    has_waited = threading.local()

    def lock_together(participant):
        if not vars(has_waited):
            has_waited.done = together.wait(60)
        lock(participant)

    def update():
        query = pl.scan_parquet(tmp_path).with_columns(pl.col("v") + 1)
        on_ranks(lambda e: query.sink_parquet(pl.PartitionBy(tmp_path, key="k"), engine=e))

    monkeypatch.setattr(LocalParticipant, "lock", lock_together)
    with ThreadPoolExecutor(2) as pool:
        errors = [each.exception() for each in [pool.submit(update), pool.submit(update)]]
    assert [" was changed" in str(error) for error in errors if error] == [True]
    assert_frame_equal(pl.read_parquet(tmp_path).sort("k", "n"), rows(1))


def test_recover_leaves_a_live_job_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 5)
    write(tmp_path / "t", 0)
    with half_committed(monkeypatch, lambda: write(tmp_path / "t", 1)):
        before = contents(tmp_path)
        assert main(["recover", str(tmp_path / "t")]) == 0
        assert contents(tmp_path) == before
    assert f"left a running job alone at {tmp_path / 't'}" in capsys.readouterr().out
    assert_frame_equal(pl.read_parquet(tmp_path / "t"), rows(1))


def test_waiting_ends_with_an_error(tmp_path, monkeypatch):
    write(tmp_path, 0)
    with half_committed(monkeypatch, lambda: write(tmp_path, 1)), monkeypatch.context() as patch:
        patch.setattr(leases, "WAIT_SECONDS", 0.05)
        with pytest.raises(spmd.SPMDError, match="still alive"):
            scan(tmp_path)


def test_a_commit_while_the_files_are_listed(tmp_path, monkeypatch):
    write(tmp_path, 0)
    observe, commits = FileScan.observe, [lambda: write(tmp_path, 1, keys=(1, 2, 3))]

    def observe_late(operator):
        while commits:
            commits.pop()()
        return observe(operator)

    monkeypatch.setattr(FileScan, "observe", observe_late)
    (found,) = on_ranks(lambda engine: pl.scan_parquet(tmp_path).collect(engine=engine), 1)
    assert_frame_equal(found, rows(1, keys=(1, 2, 3)))


def test_a_scan_does_not_meet_the_files_that_are_staged_in_its_folder(tmp_path, monkeypatch):
    TABLE.write_ipc(tmp_path / "a.arrow")
    seen = []

    def look():
        assert len([*filter(None, contents(tmp_path).values())]) == 3
        seen.extend(on_ranks(lambda e: pl.scan_ipc(tmp_path).collect(engine=e).height, 1))

    during_the_query(monkeypatch, look, after_its_work=True)
    sink("sink_ipc", tmp_path / "b.arrow")
    assert seen == [20]


def test_a_scan_does_not_wait_for_a_callback_that_waits_for_it(tmp_path):
    write(base := tmp_path / "t", 0)
    job = f"""if True:
        import polars as pl, polars_spmd as spmd
        print(pl.scan_parquet({str(base)!r}).collect(engine=spmd.SPMDEngine())["v"].sum())
    """
    seen = []

    def look(_written):
        seen.append(run_command([sys.executable, "-c", job]).stdout)

    sink("sink_parquet", pl.PartitionBy(base, key="k"), rows(1), sinked_paths_callback=look)
    assert seen == ["40\n"]


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_partitioned_reads_the_files_that_are_there_at_its_call(tmp_path, kind):
    target = pl.PartitionBy(tmp_path, key="k")
    getattr(rows(0).lazy(), f"sink_{kind}")(target)
    table = getattr(pl, f"scan_{kind}")(tmp_path / f"*/*.{kind}")

    def work(engine):
        for _ in range(3):
            own = table.filter(pl.col("n").map_batches(lambda n: n % 3, pl.Int64) == engine.rank)
            changed = engine.partitioned(own).with_columns(pl.col("v") + 1)
            getattr(changed, f"sink_{kind}")(target, engine=engine)

    on_ranks(work)
    found = getattr(pl, f"read_{kind}")(tmp_path / f"*/*.{kind}")
    assert_frame_equal(found.sort("k", "n"), rows(3), check_dtypes=False)


def test_a_part_that_is_added_during_a_rewrite_is_not_removed(tmp_path, monkeypatch):
    rows(0).lazy().sink_parquet(target := pl.PartitionBy(tmp_path, key="k"))
    added = tmp_path / "k=1/00000001.parquet"
    during_the_query(monkeypatch, lambda: rows(5, (1,)).write_parquet(added))
    with pytest.raises(spmd.SPMDError, match=f"{added} was added"):
        on_ranks(lambda engine: pl.scan_parquet(tmp_path).sink_parquet(target, engine=engine))
    assert pl.read_parquet(tmp_path).height == 60


@pytest.mark.parametrize("change", [lambda p: p.chmod(0o600), lambda p: os.link(p, f"{p}.link")])
def test_a_new_mode_or_link_is_no_change(tmp_path, monkeypatch, change):
    TABLE.write_parquet(path := tmp_path / "in")
    during_the_query(monkeypatch, lambda: change(path))
    assert_frame_equal(scan(path), TABLE)


def test_a_folder_that_is_removed_before_the_commit_is_an_error(tmp_path, monkeypatch):
    (root := tmp_path / "root").mkdir()
    during_the_query(monkeypatch, lambda: shutil.rmtree(root), after_its_work=True)
    with pytest.raises(FileNotFoundError, match=str(root)):
        on_ranks(lambda e: TABLE.lazy().sink_csv(root / "out", engine=e), 1)


def test_a_callback_may_read_the_table_and_write_into_it(tmp_path):
    write(base := tmp_path / "t", 0)
    seen = []

    def look(_written):
        seen.extend([pl.read_parquet(base), scan(base)])
        with spmd.SPMDEngine() as alone:
            TABLE.lazy().sink_csv(base / "manifest", engine=alone)

    sink("sink_parquet", pl.PartitionBy(base, key="k"), rows(1), sinked_paths_callback=look)
    assert [each.equals(rows(1)) for each in seen] == [True, True]
    assert (base / "manifest").exists()


def renamed_over(path, write_to):
    write_to(new := path.with_name("new"))
    new.replace(path)


def removed(path, _write_to):
    path.unlink()


def same_size_and_time(path, _write_to):
    before = path.stat()
    with path.open("r+b") as file:
        file.write(file.read(1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", [renamed_over, same_size_and_time, removed])
@pytest.mark.parametrize("kind", ["parquet", "csv"])
@pytest.mark.parametrize("route", ["scan", "partitioned"])
def test_an_input_that_changes_during_the_query(tmp_path, monkeypatch, kind, change, route):
    getattr(TABLE, f"write_{kind}")(path := tmp_path / "in")
    (tmp_path / "out").mkdir()
    during_the_query(monkeypatch, lambda: change(path, getattr(TABLE.reverse(), f"write_{kind}")))

    def work(engine):
        table = getattr(pl, f"scan_{kind}")(path)
        table = engine.partitioned(table) if route == "partitioned" else table
        table.sink_csv(tmp_path / "out/o", engine=engine)

    if change is removed:
        fails_cleanly(tmp_path / "out", work, FileNotFoundError, str(path))
    else:
        fails_cleanly(tmp_path / "out", work, spmd.SPMDError, f"{path} was changed")


def test_a_link_that_is_pointed_elsewhere_during_the_query(tmp_path, monkeypatch):
    for version in (0, 1):
        write(tmp_path / f"v{version}", version)
    (link := tmp_path / "current").symlink_to("v0")
    (tmp_path / "next").symlink_to("v1")
    during_the_query(monkeypatch, lambda: (tmp_path / "next").replace(link))
    with pytest.raises(spmd.SPMDError, match=r"current/k=1/00000000\.parquet was changed"):
        scan(link)


def test_a_new_partition_or_one_that_is_not_read_fails_no_query(tmp_path, monkeypatch):
    write(tmp_path, 0)
    during_the_query(monkeypatch, lambda: write(tmp_path, 1, keys=(2, 3)))
    query = pl.scan_parquet(tmp_path).filter(k=1)
    assert_frame_equal(on_ranks(lambda engine: query.collect(engine=engine))[0], rows(0, (1,)))
    assert pl.read_parquet(tmp_path).height == 60
