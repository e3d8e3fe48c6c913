"""A sample of each version of the stored format must be recovered by every later release."""

import json
from pathlib import Path

import pytest

from polars_spmd.common.errors import SPMDError
from polars_spmd.streaming.storage import journal
from tests.streaming.sinks.support import contents
from tests.streaming.storage.support import recover, version, version_in

SAMPLES = Path(__file__).parent / "samples"


def sample(number, name):
    return json.loads((SAMPLES / f"version-{number}.json").read_text())[name]


def unpack(files, root):
    """Text stands for a file's bytes, and a list for a kind of link and where it leads."""
    for name, content in sorted(files.items(), key=lambda each: isinstance(each[1], list)):
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.mkdir(exist_ok=True)
        elif isinstance(content, str):
            path.write_bytes(content.encode("latin-1"))
        elif content[0] == "hard":
            path.hardlink_to(root / content[1])
        else:
            path.symlink_to(content[1])


@pytest.mark.parametrize("number", range(1, journal.VERSION + 1))
@pytest.mark.parametrize(("decision", "expected"), [("commit", "new"), ("abort", "old")])
def test_a_sample_is_recovered(tmp_path, bucket, number, decision, expected):
    unpack(sample(number, f"files, {decision}"), tmp_path)
    recover(tmp_path / "table")
    assert version_in(tmp_path) == expected

    objects = sample(number, f"objects, {decision}")
    bucket.restore({name: content.encode("latin-1") for name, content in objects.items()})
    recover("/table", store=bucket.store())
    assert bucket.contents() == version(expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 99', "format version 99"),
        ('"k=1/1.csv"', '"../link"', "outside the folder"),
        ("}", "", "damaged"),
    ],
)
def test_a_journal_that_cannot_be_trusted_changes_nothing(tmp_path, old, new, message):
    unpack(sample(1, "files, commit"), tmp_path)
    (path,) = tmp_path.glob("table/.spmd-commit*/*/journal")
    path.write_text(path.read_text().replace(old, new))
    before = sorted(filter(None, contents(tmp_path).values()))
    with pytest.raises(SPMDError, match=message):
        recover(tmp_path / "table")
    assert sorted(filter(None, contents(tmp_path).values())) == before
