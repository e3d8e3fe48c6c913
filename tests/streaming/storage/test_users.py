"""A killed job's commit, as other users meet it."""

import itertools
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import pytest

from polars_spmd.common.errors import SPMDError
from polars_spmd.streaming.storage.paths import COMMIT
from tests.streaming.sinks.support import contents
from tests.streaming.storage.support import (
    NOBODY,
    acting_as,
    killed_at,
    needs_root,
    put_old_version,
    recover,
    version,
    version_in,
    write,
)

pytestmark = [needs_root, pytest.mark.usefixtures("quick_sync")]
TEAM = 4321


@pytest.fixture
def root():
    """Unlike pytest's own folders, one that other users can reach."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder, "root")


def crashes_of_a_team_member(root):
    """The team may write, and everybody read."""
    umask = os.umask(0o002)
    try:
        for number in itertools.count():
            shutil.rmtree(root, ignore_errors=True)
            root.mkdir()
            os.chown(root, 1001, TEAM)
            root.chmod(0o2775)
            with acting_as(1001, TEAM):
                put_old_version(root)
                (root / "table/k=private").chmod(0o2770)
                if not killed_at(number, partial(write, root, "new")):
                    return
            yield
    finally:
        os.umask(umask)


def test_a_member_of_the_team_recovers_it(root):
    for _ in crashes_of_a_team_member(root):
        with acting_as(1002, TEAM):
            write(root, "third")
        with acting_as(1001, TEAM):  # Staged files are their owner's to remove.
            recover(root / "table")
        assert version_in(root) == "third"


def test_a_reader_that_may_not_write_raises_and_names_the_command(root):
    refusals = 0
    for _ in crashes_of_a_team_member(root):
        before = contents(root)
        try:
            with acting_as(NOBODY):
                recover(root / "table")
        except SPMDError as error:
            refusals += f"polars-spmd recover {root / 'table'}" in str(error)
        else:
            parts = {path: content for path, content in before.items() if "k=1/" in path}
            assert any(parts.items() <= version(name).items() for name in ("old", "new"))
        assert contents(root) == before
    assert refusals > 30


def test_a_stranger_in_a_public_folder_has_no_say(root):
    root.mkdir()
    root.chmod(0o1777)
    put_old_version(root)
    with acting_as(NOBODY):
        (root / f"{COMMIT}-folder/a.b.1.1.99999999.c").mkdir(parents=True)
    write(root, "new")
    shutil.rmtree(root / f"{COMMIT}-folder")
    assert version_in(root) == "new"
