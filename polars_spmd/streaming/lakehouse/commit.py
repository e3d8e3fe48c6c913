"""Makes a write's one commit: at most once, and only on a version that agrees with what it read."""

import random
import secrets
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from polars_spmd.common.errors import CommitConflictError
from polars_spmd.common.schemas import Schema
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.lakehouse.provider import SnapshotProvider
from polars_spmd.streaming.lakehouse.request import TableWrite
from polars_spmd.streaming.lakehouse.snapshot import TableSnapshot, TableVersion
from polars_spmd.streaming.lakehouse.target import CommitInDoubt, CommitRejected, TableChange

# Each rejection means that another writer has got through.
_MOST_REJECTIONS = 100
_MOST_FAILURES = 3
_LONGEST_WAIT = 1.0


@dataclass(frozen=True, repr=False)
class WriteBase:
    """The version that a write starts from, as rank 0 has found it."""

    token: str
    definition: Any
    # `None` if there is no table yet.
    version: TableVersion | None
    # For a write that replaces some of the rows.
    snapshot: TableSnapshot | None = None
    # Whether the query scans the table too, so that any change to its rows is a conflict.
    is_read: bool = False
    # The attempt that has already committed this write, before a rank was lost.
    done_by: int | None = None
    attempt: int = field(default_factory=lambda: secrets.randbits(48))
    # The library's object, which stays on rank 0.
    table: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"table": None}

    @staticmethod
    def of(write: TableWrite, scanned: Collection[TableVersion]) -> "WriteBase":
        """`scanned` has the versions of the tables that the query reads as their latest."""
        target = write.target
        table = target.load()
        base = WriteBase(write.token, target.definition_of(table), None, table=table)
        if table is None:
            return base
        version = target.version_of(table)
        base = replace(base, version=version, done_by=target.committed_attempt(table, write.token))
        if base.done_by is not None or write.mode not in ("overwrite", "upsert"):
            return base
        read = {each for each in scanned if each.table_id == version.table_id}
        if read - {version}:
            raise _conflict(
                write,
                "has changed since the query's scan of it was made, and this would undo that",
                "Scan the table again as it is now, or name the version to read",
            )
        return replace(base, is_read=bool(read))


class Committer:
    """On rank 0. `is_in_doubt` says whether the files may be, or may yet become, the table's."""

    def __init__(self, base: WriteBase, change: TableChange, rows: Schema) -> None:
        self._base, self._change, self._rows = base, change, rows
        self._write, self._target = change.write, change.write.target
        self.is_in_doubt = False

    def commit(self, read: Sequence[Expression], check: Callable[[], None]) -> tuple[int, Any]:
        """Returns the attempt that has committed, and the outcome.

        `read` holds for all rows that the write would have replaced.
        """
        target, table, version, failures = self._target, self._base.table, self._base.version, 0
        for rejections in range(_MOST_REJECTIONS):
            cause, was_in_doubt, self.is_in_doubt = None, self.is_in_doubt, True
            try:
                return self._change.attempt, target.commit(table, self._change)
            except CommitInDoubt as error:
                cause = error.__cause__
            except CommitRejected:
                self.is_in_doubt = was_in_doubt
            except Exception:
                self.is_in_doubt = was_in_doubt
                raise
            latest = target.load()  # If this fails too, the doubt remains.
            if latest and (by := target.committed_attempt(latest, self._base.token)) is not None:
                return by, target.outcome_of(latest)
            before, version = version, latest and target.version_of(latest)
            # A commit is bound to its version, so one that is still under way can no longer land.
            if version != before or target.is_settled_by_loading():
                self.is_in_doubt = False
            failures += cause is not None and version == before
            if failures == _MOST_FAILURES:
                raise OSError(f"the commit to {target.shown} has failed: {cause}") from cause
            if latest is not None:
                self._check_conflicts(table := latest, read)
            elif before is not None:
                raise _conflict(self._write, "has been removed meanwhile")
            time.sleep(random.SystemRandom().uniform(0, min(_LONGEST_WAIT, 0.01 * 2**rejections)))
            check()
        raise _conflict(self._write, f"has changed under {_MOST_REJECTIONS} commits in a row")

    def _check_conflicts(self, table: Any, read: Sequence[Expression]) -> None:
        base, write, target = self._base, self._write, self._target
        version = target.version_of(table)
        if base.version is None and write.mode != "append":
            raise _conflict(write, "has been created by another writer meanwhile")
        if base.version is not None and base.version.table_id != version.table_id:
            raise _conflict(write, "has been replaced by another meanwhile")
        definition = target.definition_of(table)
        try:
            layout = target.layout(definition, write, self._rows)
        except Exception as error:
            raise _conflict(write, f"has changed meanwhile, so that now {error}") from error
        has_moved = target.folder_of(definition) != target.folder_of(base.definition)
        if has_moved or layout.fingerprint != self._change.layout.fingerprint:
            raise _conflict(write, "has got another schema or other partitions meanwhile")
        self._change = self._change._replace(layout=layout)
        if write.mode in ("overwrite", "upsert") and version != base.version:
            conditions = () if base.is_read else read
            if self._files(base.table, conditions) != self._files(table, conditions):
                raise _conflict(write, "has been changed by another writer, in rows that it reads")

    def _files(self, table: Any, conditions: Sequence[Expression]) -> set[tuple[str, str | None]]:
        """Those that may hold a row that meets the conditions, each with its deletes."""
        names = {name for each in conditions for name in each.columns}
        snapshot = self._target.snapshot_of(table, names)
        access = self._target.access(self._base.definition)
        kept = SnapshotProvider(snapshot, "", access).may_match(conditions)
        return {
            (path, snapshot.with_deletes.get(at))
            for at, path in enumerate(snapshot.paths)
            if kept is None or path in kept or path in self._change.removed
        }


def _conflict(write: TableWrite, what: str, remedy: str = "Run it again") -> CommitConflictError:
    table = f"the {write.target.format} table {write.target.shown}"
    return CommitConflictError(
        f"this {write.call} has met a conflict, and has committed no rows: {table} {what}. {remedy}"
    )
