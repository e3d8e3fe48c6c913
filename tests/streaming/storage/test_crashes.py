"""A commit in a file system, stopped at each of its calls."""

import itertools
import os
import shutil
import subprocess
import threading
from functools import partial

import pytest

from polars_spmd.common.errors import SPMDError
from polars_spmd.streaming.storage.leases import Expiry, _running
from polars_spmd.streaming.storage.recovery import RecoveryOutcome
from tests.streaming.sinks.support import contents
from tests.streaming.storage.support import (
    before_each_call,
    check_what_others_see,
    killed_at,
    put_old_version,
    recover,
    shape_of,
    stride,
    version,
    version_in,
    write,
)

WAYS = {
    "commit": {},
    "abort": {"is_aborted": True},
    "abort after a callback": {"is_aborted": True, "has_callback": True},
}
pytestmark = pytest.mark.usefixtures("quick_sync")


def crash_at(tmp_path, number, **options):
    """A folder in which the commit was killed at that call, or `None` if it has fewer."""
    shutil.rmtree(root := tmp_path / "root", ignore_errors=True)
    put_old_version(root)
    if options.get("has_callback"):  # Or the work files would stay where they are.
        (root / "table/k=private").chmod((root / "table").stat().st_mode)
    return root if killed_at(number, partial(write, root, "new", **options)) else None


def crashes(tmp_path, step=1, **options):
    for number in itertools.count(0, step):
        if (root := crash_at(tmp_path, number, **options)) is None:
            assert number > 50
            return
        yield root


def first_marked(tmp_path):
    """The number of the first call at which all markers are in place."""
    found = (len([*root.glob("table/*/*!INCOMPLETE*")]) for root in crashes(tmp_path))
    return next(number for number, markers in enumerate(found) if markers == 4)


def recover_all(root, order=1):
    return recover(*[root / "table", root / "total.csv"][::order])


@pytest.mark.parametrize("order", [1, -1], ids=["table first", "total first"])
@pytest.mark.parametrize("way", WAYS)
def test_a_kill_at_each_call(tmp_path, way, order):
    results = []
    for root in crashes(tmp_path, **WAYS[way]):
        check_what_others_see(contents(root))
        outcomes = recover_all(root, order)
        results.append(version_in(root))
        assert (
            RecoveryOutcome.UNDONE if results[-1] == "new" else RecoveryOutcome.FINISHED
        ) not in outcomes
    turns = [name for name, _ in itertools.groupby(results)]
    assert turns == (["old", "new"] if way == "commit" else ["old", "new", "old"])


@pytest.mark.timeout(600)
@pytest.mark.parametrize("way", ["commit", "abort"])
def test_and_again_at_each_call_of_the_recovery(tmp_path, way):
    seen = set()
    for root in crashes(tmp_path, stride(way == "abort"), **WAYS[way]):
        # Copies stand for kills, which saves repeating all that comes before each.
        copies = []
        with before_each_call(partial(_copy_if_new, root, copies, seen)):
            recover_all(root)
        expected = version_in(root)
        for copy in copies:
            check_what_others_see(contents(copy))
            recover_all(copy, -1)
            assert version_in(copy) == expected
            shutil.rmtree(copy)


def _copy_if_new(root, copies, seen, *_call):
    if (shape := shape_of(contents(root))) not in seen:
        seen.add(shape)
        copies.append(root.with_name(f"copy{len(copies)}"))
        subprocess.run(["cp", "-a", root, copies[-1]], check=True)


def test_the_next_writer_recovers_first(tmp_path):
    for root in crashes(tmp_path):
        write(root, "third")
        assert version_in(root) == "third"


def test_several_jobs_recover_at_once(tmp_path):
    for root in crashes(tmp_path, step=5):
        together, errors = threading.Barrier(4), []

        def job(order, root=root, together=together, errors=errors):
            together.wait()
            try:
                recover_all(root, order)
            except Exception as error:
                errors.append(error)

        threads = [threading.Thread(target=job, args=(order,)) for order in (1, -1, 1, -1)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert errors == []
        assert version_in(root) in ("old", "new")


@pytest.mark.parametrize("job", ["writer", "aborting writer", "recovery"])
def test_a_job_that_was_only_paused_changes_nothing_more(tmp_path, job, monkeypatch):
    """Another job takes it for dead, recovers its commit, and writes a third version."""
    paused, has_passed = set(), Expiry.has_passed
    monkeypatch.setattr(Expiry, "has_passed", lambda *a: a[-1] in paused or has_passed(*a))
    half_done = first_marked(tmp_path)
    for number in itertools.count():
        shutil.rmtree(root := tmp_path / "root")
        work = partial(write, root, "new", is_aborted=job == "aborting writer")
        if job == "recovery":
            work = partial(recover_all, crash_at(tmp_path, half_done))
        else:
            put_old_version(root)
        calls, was_locked = itertools.count(), []

        def pause(*_, root=root, number=number, calls=calls, was_locked=was_locked):
            if next(calls) == number:
                was_locked.append(any(root.glob("**/.spmd-commit*/*/journal*")))
                paused.update(_running)
                write(root, "third")

        with before_each_call(pause):
            try:
                work()
            except (SPMDError, OSError):
                was_locked.append(True)
        if not was_locked:
            assert number > 30
            break
        recover_all(root)
        # A writer that had not begun its commit simply comes second, and one that had ended first.
        assert version_in(root) in ({"third"} if any(was_locked) else {"third", "new"}), number


def test_a_table_that_was_moved_or_copied_alone(tmp_path):
    wholes = [{p: c for p, c in version(n).items() if "/" in p} for n in ("old", "new")]
    for root in crashes(tmp_path):
        shutil.rmtree(other := tmp_path / "elsewhere", ignore_errors=True)
        shutil.copytree(root / "table", other / "table", symlinks=True, copy_function=shutil.copy)
        recover(other / "table")
        files = {p: c for p, c in contents(other).items() if c and "/" in p}
        assert files in wholes


def test_what_another_program_wrote_since_is_never_overwritten(tmp_path):
    root = crash_at(tmp_path, first_marked(tmp_path))
    (root / "total.csv").write_text("newer")
    (root / "table/k=1/1.csv").write_text("mine")
    with pytest.raises(SPMDError, match=r"another program has changed .*k=1/1.csv"):
        recover_all(root)
    (root / "table/k=1/1.csv").rename(tmp_path / "mine")
    recover_all(root)
    assert (root / "total.csv").read_text() == "newer"
    (root / "total.csv").write_bytes(version("new")["total.csv"])
    assert version_in(root) == "new"


def test_partitions_that_the_user_deleted_since_stay_deleted(tmp_path):
    root = crash_at(tmp_path, first_marked(tmp_path))
    for partition in root.glob("table/k=*"):
        shutil.rmtree(partition)
    recover_all(root)
    assert sorted(contents(root)) == ["link", "table", "total.csv"]


def test_each_step_is_durable_before_the_next(tmp_path):
    root, log = put_old_version(tmp_path / "root"), []

    def note(name, arguments):
        path = os.readlink(f"/proc/self/fd/{arguments[0]}") if name == "fsync" else arguments[0]
        log.append((name, str(arguments[1] if name in ("rename", "link") else path)))

    with before_each_call(note):
        write(root, "new")

    def places(name, *texts):
        return [
            at for at, (n, path) in enumerate(log) if n == name and all(t in path for t in texts)
        ]

    def is_synced(path, after, before):
        return ("fsync", str(path)) in log[after:before]

    (journal,) = places("rename", "table/.spmd-commit", "journal")
    decided = places("open", "/commit")[0]
    marks, unmarks = places("link", "!INCOMPLETE"), places("unlink", "!INCOMPLETE")
    moves = [at for at in places("rename", "/k=", ".csv") if ".spmd" not in log[at][1]]
    entry = os.path.dirname(log[journal][1])
    assert is_synced(f"{entry}/journal.partial", 0, journal)
    for folder in (entry, os.path.dirname(entry), root / "table"):
        assert is_synced(folder, journal, decided)
    assert is_synced(entry, decided, marks[0])
    for partition in root.glob("table/k=*"):
        assert is_synced(partition, marks[-1], moves[0])
        assert is_synced(partition, moves[-1], unmarks[0])
        assert is_synced(partition, unmarks[-1], places("open", "commit.done")[0])
