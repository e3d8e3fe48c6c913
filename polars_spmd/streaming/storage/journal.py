"""The commit journal: what one transaction changes at one target.

It is a stored format. A change to it, or to the names around it, needs a new `VERSION`, a reader
for the old one, and a sample in tests/streaming/storage/samples.
"""

import enum
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable

import msgspec

from polars_spmd.common.errors import SPMDError
from polars_spmd.streaming.storage.paths import FOLDER, RESERVED, slot_of
from polars_spmd.streaming.storage.store import Target

VERSION = 1

# zstd's magic number before text that is neither UTF-8, CSV nor JSON: every reader gives up.
UNREADABLE = b'\x28\xb5\x2f\xfd\xff\n,",\n,,"x'
MARKER = UNREADABLE + b"\nThis table is half written. Run: polars-spmd recover FOLDER\n"
_SUFFIX = re.compile(r"(\.[^.]*)?(\.(gz|zst))?$")


class Decision(enum.StrEnum):
    """The name of the empty file that records it. An abort overrules a commit."""

    COMMIT = "commit"
    ABORT = "abort"

    @classmethod
    def among(cls, records: Iterable[str]) -> "Decision | None":
        found = set(records)
        return next((each for each in (cls.ABORT, cls.COMMIT) if each in found), None)

    @property
    def sent(self) -> str:
        """The record, at the first target, that all the others have this decision."""
        return f"{self}.sent"

    @property
    def done(self) -> str:
        """The record that a target's files are as this decision wants them."""
        return f"{self}.done"


class Change(msgspec.Struct, frozen=True, omit_defaults=True):
    """One file that a commit adds, replaces or removes."""

    # Under the target's folder.
    path: str
    # The size and version of the file that is there, if any.
    old: tuple[int, str] | None = None
    # The size of the new file and its path in the staging folder, unless the old one only goes.
    new: tuple[int, str] | None = None


class Peer(msgspec.Struct, frozen=True):
    """A target of the same transaction."""

    # Relative to this target's folder if both are in one store, or else a full path or URL.
    folder: str
    slot: str
    endpoint: str
    # Whether its folder was there before the transaction.
    existed: bool


class Journal(msgspec.Struct, kw_only=True):
    """All that a recovery needs to finish or undo a commit at one target. Stored as JSON."""

    version: int = VERSION
    # All targets, this one among them. The record at the first one decides.
    peers: list[Peer]
    position: int
    changes: list[Change]
    markers: list[str]
    # The folders that the commit makes, and those that have a work folder of their own.
    new_folders: list[str] = []
    separate_folders: list[str] = []
    # The inode of the target's folder. A copy has another, and may have other file times.
    inode: int = 0

    def encode(self) -> bytes:
        return json.dumps(msgspec.to_builtins(self)).encode()

    @classmethod
    def decode(cls, encoded: bytes, target: Target) -> "Journal":
        try:
            fields = json.loads(encoded)
            if fields["version"] != VERSION:
                raise SPMDError(
                    f"the commit journal in {target} has format version {fields['version']!r}, and "
                    f"this release reads version {VERSION}. Run `polars-spmd recover` with the "
                    "release that wrote it"
                )
            journal = msgspec.convert(fields, cls)
            journal._check(target)
        except (ValueError, TypeError, KeyError) as error:
            raise SPMDError(
                f"the commit journal in {target} is damaged ({error}), so nothing was changed. "
                f"The old and new files that it moved are in the {RESERVED}* folders there"
            ) from None
        return journal

    def _check(self, target: Target) -> None:
        files = [*(change.path for change in self.changes), *self.markers]
        staged = [change.new[1] for change in self.changes if change.new]
        for path in (*files, *staged, *self.new_folders, *self.separate_folders):
            if os.path.isabs(path) or ".." in path.split("/"):
                raise ValueError(f"{path!r} lies outside the folder")
        if target.slot != FOLDER and any(slot_of(path) != target.slot for path in files):
            raise ValueError("it names another file")
        if not 0 <= self.position < len(self.peers):
            raise ValueError("it is not among its own targets")


def markers_for(paths: Iterable[str], token: str) -> list[str]:
    """One in each folder for each extension. It sorts first, and matches globs such as `part-*`."""
    stems = defaultdict(list)
    for folder, name in map(os.path.split, paths):
        suffix = _SUFFIX.search(name)
        assert suffix is not None
        stems[folder, suffix[0]].append(name[: suffix.start()][:32])
    prefixes = {key: os.path.commonprefix(each) for key, each in stems.items()}  # noqa: RUF071
    return [
        os.path.join(folder, f"{prefix}!INCOMPLETE-{token[:8]}-run-polars-spmd-recover{suffix}")
        for (folder, suffix), prefix in prefixes.items()
    ]
