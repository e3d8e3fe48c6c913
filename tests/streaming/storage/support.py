"""Stops a job at any of its file-system calls, and a transaction that has every kind of change."""

import builtins
import contextlib
import errno
import os
import re
import threading
from pathlib import Path

import pytest

from polars_spmd.streaming.storage.journal import UNREADABLE, Decision
from polars_spmd.streaming.storage.local import LOCAL
from polars_spmd.streaming.storage.paths import FOLDER, slot_of
from polars_spmd.streaming.storage.recovery import Recovery
from polars_spmd.streaming.storage.sources import ListedSource, list_sources
from polars_spmd.streaming.storage.store import Target
from polars_spmd.streaming.storage.writer import Writer
from tests.streaming.sinks.support import contents

CHANGING = (
    "chmod chown fsync link mkdir open removexattr rename rmdir sendfile setxattr symlink truncate "
    "unlink utime"
)


class Killed(BaseException):
    pass


@contextlib.contextmanager
def before_each_call(hook):
    """Calls `hook(name, arguments)` before each call that changes a file system or syncs it."""

    def hooked(name, function):
        def call(*arguments, **options):
            if name == "open":
                flags = arguments[1] if arguments[1:] else options.get("mode", "r")
                is_writing = flags & os.O_CREAT if isinstance(flags, int) else "r" not in flags
                if not is_writing:
                    return function(*arguments, **options)
            hook(name, arguments)
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in CHANGING.split():
            patch.setattr(os, name, hooked(name, getattr(os, name)))
        patch.setattr(builtins, "open", hooked("open", builtins.open))
        yield


def killed_at(number, work, on_kill=lambda: None):
    """Whether `work` got as far as that call. As after SIGKILL, none from there on takes effect."""
    calls = []

    def kill(name, _arguments):
        calls.append(name)
        if len(calls) > number:
            on_kill()
            raise Killed

    with before_each_call(kill):
        try:
            work()
        except BaseException:
            if len(calls) <= number:
                raise
    return len(calls) > number


@contextlib.contextmanager
def failing_at(number):
    """That one call fails. Gives the list of calls."""
    calls = []

    def fail(name, _arguments):
        calls.append(name)
        if len(calls) == number + 1:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    with before_each_call(fail):
        yield calls


def version(name):
    """The files of a table and of a total beside it. Their sizes and number differ."""
    files = {
        "old": ["k=1/0", "k=1/1", "k=2/0", "k=private/0"],
        "new": ["k=1/0", "k=2/0", "k=3/0", "k=private/0"],
        "third": ["k=1/0", "k=1/1", "k=1/2", "k=2/0", "k=3/0", "k=private/0"],
    }[name]
    paths = [*(f"table/{each}.csv" for each in files), "total.csv"]
    return {
        path: f"{name} {path}\n".encode() * (2 + len(files) + ord(name[0]) % 3) for path in paths
    }


def put_old_version(root):
    """One part has a second link, and one partition is more private than the table."""
    for path, content in version("old").items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content)
    (root / "table/k=private").chmod(0o700)
    (root / "link").hardlink_to(root / "table/k=2/0.csv")
    return root


def write(root, name, *, store=LOCAL, total_in=None, has_callback=False, is_aborted=False):
    """Commits a version as the sinks do. `total_in` is another store and folder for the total."""
    files = version(name)
    total_store, total_folder = total_in or (store, str(root) or "/")
    writer, decision = Writer(lambda: None, threading.get_ident()), None
    try:
        table = Target(store, f"{root}/table", FOLDER)
        parts = {path.removeprefix("table/"): files[path] for path in files if "/" in path}
        _stage(writer, table, table.folder, parts)
        total = Target(total_store, total_folder, slot_of("total.csv"))
        _stage(
            writer,
            total,
            os.path.join(total_folder, "total.csv"),
            {"total.csv": files["total.csv"]},
        )
        writer.prepare(lambda: None)
        writer.commit()
        if has_callback:
            writer.let_callbacks_read()
        if is_aborted:
            raise KeyError("aborted")
        decision = Decision.COMMIT
    except Exception:
        writer.abort()
        decision = Decision.ABORT
        if not is_aborted:
            raise
    finally:
        writer.end(decision)


def _stage(writer, target, path, files):
    staging = writer.stage(target, ListedSource(target.store, path))
    staged = {name: f".spmd-{number}" for number, name in enumerate(files)}
    for name, content in files.items():
        if target.store == LOCAL:
            Path(staging.path, staged[name]).write_bytes(content)
        else:
            target.store.write(f"{staging.path}/{staged[name]}", content)
    writer.add(target, lambda found, _new_since: dict.fromkeys(found) | staged)


def recover(*paths, store=LOCAL):
    outcomes = []
    for path in paths:
        listing, _ = list_sources(store, [ListedSource(store, str(path))])
        recovery = Recovery(report=lambda outcome, _: outcomes.append(outcome))
        recovery.settle(listing.targets)
        recovery.sweep(listing)
    return outcomes


def shape_of(files):
    """Equal for states that differ only in the random parts of names."""
    names = (re.sub(r"[0-9a-f]{8}[0-9a-f.+]*", "", path) for path in files)
    return tuple(sorted(zip(names, (repr(each)[:12] for each in files.values()), strict=True)))


def version_in(root):
    """Its name, if the folder holds just that version, without even an empty folder beside it."""
    found = contents(root)
    link = found.pop("link")
    for name in ("old", "new", "third"):
        files = version(name)
        folders = dict.fromkeys(str(each) for path in files for each in Path(path).parents[:-1])
        if found == files | folders and link == files["table/k=2/0.csv"]:
            return name
    raise AssertionError(f"no whole version: {found}")


def check_what_others_see(files):
    """Each partition, and the whole table, is of one version or has a file that none can parse."""
    visible = {p: c for p, c in files.items() if p.startswith("table/") and "/.spmd" not in p}
    visible = {path: content for path, content in visible.items() if content is not None}
    for prefix in ("table/", "table/k=1/", "table/k=2/"):
        seen = {path: content for path, content in visible.items() if path.startswith(prefix)}
        wholes = [
            {p: c for p, c in version(n).items() if p.startswith(prefix)} for n in ("old", "new")
        ]
        assert seen in wholes or any(each.startswith(UNREADABLE) for each in seen.values())
    is_guarded = any(content and content.startswith(UNREADABLE) for content in files.values())
    staged = (content for path, content in files.items() if content and ".spmd" in path)
    assert is_guarded or not any(content.startswith((b"old", b"new")) for content in staged)
    if (link := files.get("link")) is not None:
        wholes = [version(name)["table/k=2/0.csv"] for name in ("old", "new")]
        assert link in wholes or link.startswith(UNREADABLE)


NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="acts as other users")


@contextlib.contextmanager
def acting_as(user, group=NOBODY):
    groups = os.getgroups()
    os.setgroups([])
    os.setegid(group)
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(groups)


def stride(is_aborted):
    """The suite crashes the recovery after every call of a commit, and every fifth of an abort."""
    return 5 if is_aborted and not os.environ.get("SPMD_TEST_EVERY_CALL") else 1
