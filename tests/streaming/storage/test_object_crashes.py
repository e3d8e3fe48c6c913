"""A commit in object storage, stopped at each of its requests."""

import itertools
import shutil
import threading
from functools import partial

import pytest

from polars_spmd.common.errors import SPMDError
from polars_spmd.streaming.storage import objects
from polars_spmd.streaming.storage.leases import Expiry, _running
from polars_spmd.streaming.storage.local import LOCAL
from tests.streaming.sinks.support import contents
from tests.streaming.storage.support import (
    check_what_others_see,
    killed_at,
    recover,
    shape_of,
    stride,
    version,
    write,
)

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def store(bucket, monkeypatch):
    monkeypatch.setattr(objects, "_REQUESTS_AT_ONCE", 1)  # So that they have an order.
    bucket.restore(version("old"))
    return bucket.store()


def states_during(s3, look, work):
    """What a kill before each request would leave. Of equal states, one."""
    states = []
    s3.intercept = lambda *_: states.append(look())
    work()
    s3.intercept = None
    return [state for state, _ in itertools.groupby(states)]


def name_of(files):
    (name,) = (name for name in ("old", "new", "third") if version(name) == files)
    return name


@pytest.mark.parametrize(
    "way", [{}, {"is_aborted": True, "has_callback": True}], ids=["commit", "abort"]
)
def test_a_kill_at_each_request_and_again_during_the_recovery(s3, bucket, store, way):
    recover_all = partial(recover, "/table", "/total.csv", store=store)
    results, seen = [], set()
    for state in states_during(s3, bucket.contents, partial(write, "", "new", store=store, **way)):
        check_what_others_see(state)
        bucket.restore(state)
        later = states_during(s3, bucket.contents, recover_all)
        results.append(name_of(bucket.contents()))
        for again in later[1:] if len(results) % stride(bool(way)) == 0 else ():
            if shape_of(again) not in seen:
                seen.add(shape_of(again))
                check_what_others_see(again)
                bucket.restore(again)
                recover("/total.csv", "/table", store=store)
                assert name_of(bucket.contents()) == results[-1]
    turns = [name for name, _ in itertools.groupby(results)]
    assert turns == (["old", "new", "old"] if way else ["old", "new"])


def test_a_refusal_of_each_request(s3, bucket, store):
    for number in itertools.count():
        bucket.restore(version("old"))
        requests, outcome = itertools.count(), "new"
        s3.intercept = lambda *_, n=number, r=requests: 400 if next(r) == n else None
        try:
            write("", "new", store=store)
        except OSError:
            outcome = "old"
        s3.intercept = None
        if next(requests) <= number:
            break
        if bucket.contents() != version(outcome):  # Only a refusal in the clean-up leaves anything.
            visible = {p: c for p, c in bucket.contents().items() if ".spmd" not in p}
            assert visible == version("new")
            recover("/table", "/total.csv", store=store)
            assert bucket.contents() == version("new")


def test_a_writer_that_was_only_paused_changes_nothing_more(s3, bucket, store, monkeypatch):
    paused, has_passed = set(), Expiry.has_passed
    monkeypatch.setattr(Expiry, "has_passed", lambda *a: a[-1] in paused or has_passed(*a))
    for number in itertools.count():
        bucket.restore(version("old"))
        requests, was_locked = itertools.count(), []

        def pause(method, path, number=number, requests=requests, was_locked=was_locked):
            has_journal = any("journal" in name for name in bucket.contents())
            # A delete that is already on its way cannot be fenced.
            if has_journal and method == "PUT" and next(requests) == number:
                s3.intercept = None
                was_locked.append(True)
                paused.update(_running)
                write("", "third", store=store)

        s3.intercept = pause
        try:
            write("", "new", store=store)
        except (SPMDError, OSError):
            assert was_locked
        s3.intercept = None
        if not was_locked:
            assert number > 15
            break
        recover("/table", "/total.csv", store=store)
        assert name_of(bucket.contents()) == "third"


@pytest.mark.parametrize("order", [1, -1], ids=["file first", "prefix first"])
@pytest.mark.usefixtures("quick_sync")
def test_a_prefix_and_a_local_file_stay_together(s3, bucket, store, tmp_path, order):
    """A scan of the file has no credentials for the prefix."""
    results, is_dead = [], threading.Event()
    for number in itertools.count():
        shutil.rmtree(root := tmp_path / "root", ignore_errors=True)
        root.mkdir()
        (root / "total.csv").write_bytes(version("old")["total.csv"])
        bucket.restore({path: content for path, content in version("old").items() if "/" in path})
        is_dead.clear()
        s3.intercept = lambda *_: 403 if is_dead.is_set() else None
        work = partial(write, "", "new", store=store, total_in=(LOCAL, str(root)))
        if not killed_at(number, work, is_dead.set):
            break
        s3.intercept = None
        steps = [partial(recover, root / "total.csv"), partial(recover, "/table", store=store)]
        for step in steps[::order]:
            step()
        results.append(name_of(bucket.contents() | contents(root)))
    assert [name for name, _ in itertools.groupby(results)] == ["old", "new"]
