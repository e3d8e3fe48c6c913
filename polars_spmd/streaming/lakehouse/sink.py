"""The sink to a Delta or Iceberg table: every rank writes data files, and rank 0 commits them."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from polars_spmd.common.errors import QueryAborted, QueryCancelledError, RankLostError
from polars_spmd.common.schemas import Schema
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.lakehouse import placement
from polars_spmd.streaming.lakehouse.commit import Committer, WriteBase
from polars_spmd.streaming.lakehouse.data_files import DataFileWriter
from polars_spmd.streaming.lakehouse.replacement import Replacement
from polars_spmd.streaming.lakehouse.request import TableWrite
from polars_spmd.streaming.lakehouse.row_checks import RowChecks
from polars_spmd.streaming.lakehouse.target import Layout, TableChange, TableTarget
from polars_spmd.streaming.lakehouse.write_folder import WriteFolder
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.runtime.context import ROOT, ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.sinks.base import Sink, rows_of

# Seconds for Polars to stop writing, before an error is raised that may end the process.
_GRACE = 1.0


class SkippedTableSink(Sink):
    """A write that has nothing to do: it is to ignore a table that exists, or is committed."""

    def __init__(self, source: Operator, write: TableWrite, base: WriteBase) -> None:
        super().__init__(source, write.target.shown, in_order=False)
        self._target, self._base = write.target, base

    def describe(self) -> str:
        return f"sink nothing to the {self._target.format} table {self.shown_target}"

    def write(self, context: ExecutionContext, partition: Partition) -> None:
        base = self._base
        if context.is_root and base.done_by is not None:
            _folder_for(self._target, base).clear_up(base.done_by)


def _folder_for(target: TableTarget, base: WriteBase) -> WriteFolder:
    parent, access = target.folder_of(base.definition), target.access(base.definition)
    return WriteFolder(parent, base.token, base.attempt, access)


class TableSink(Sink):
    """Its input has the table's columns. A rank removes files only while no commit can happen."""

    def __init__(
        self,
        source: Operator,
        write: TableWrite,
        base: WriteBase,
        layout: Layout,
        given: Schema,
        checks: RowChecks,
        replacement: Replacement | None,
    ) -> None:
        """`given` is the schema of the user's rows."""
        super().__init__(
            source, write.target.shown, in_order=write.in_order or bool(layout.sort_by)
        )
        self._write, self._target, self._base = write, write.target, base
        self._layout, self._given, self._checks = layout, given, checks
        self._replacement = replacement
        self._is_shared, self._is_root = True, False
        self._folder: WriteFolder | None = None
        self._committer: Committer | None = None
        # Held while the state below changes, and by the commit.
        self._lock = threading.RLock()
        self._has_voted = self._is_abandoned = self._is_committed = False
        self._writing = threading.Lock()
        self._files: list[tuple[str, int, Any]] = []

    def describe(self) -> str:
        table = f"the {self._target.format} table {self.shown_target}"
        return f"{self._write.mode} to {table}: files on every rank, and one commit"

    def use_token(self, write: TableWrite, token: str) -> None:
        """Before `begin`: one that a later run of the job will look for, if this is that write."""
        if write is self._write:
            self._base = replace(self._base, token=token)

    @property
    def table_id(self) -> str | None:
        """Unless this write creates the table."""
        return self._base.version and self._base.version.table_id

    def declare(self, exchanges: Exchanges) -> None:
        self._start = exchanges.add_minor("that the write's folder is made")
        self._sight = exchanges.add_minor("who sees it")
        self._gather = exchanges.add_minor("all rows, unless all ranks do", Kind.GATHER)
        if self._layout.keys:
            self._shuffle = exchanges.add(Kind.SHUFFLE, "rows by partition")
        self._votes = exchanges.add(Kind.ALL_GATHER, "the files that every rank has written")
        self._outcome = exchanges.add(Kind.ALL_GATHER, "the result of the commit")

    def begin(self, context: ExecutionContext) -> None:
        self._is_root = context.is_root
        self.transaction.on_failure(self._on_failure)
        if context.is_root:
            if self._base.version is None and (staged := self._target.stage(self._layout.schema)):
                definition = self._target.definition_of(staged)
                self._base = replace(self._base, definition=definition, table=staged)
            self._open_folder(self._base.definition)
        own = self._base.definition, self._folder and self._folder.made
        definition, made = context.allgather(self._start, own)[ROOT]
        if not context.is_root:
            self._open_folder(definition)
        assert self._folder is not None
        self._folder.made = made
        sees = context.allgather(self._sight, self._folder.is_seen)
        if not all(sees):
            self._is_shared = False
            if self._replacement is not None:
                self._replacement.is_shared = False
            reason = f"rank {sees.index(False)} does not see the folder of {self.shown_target}"
            context.report_fallback(self._write.call, reason)

    def _open_folder(self, definition: Any) -> None:
        self._base = replace(self._base, definition=definition)
        if self._layout.file_schema is None:
            self._layout = self._target.layout(definition, self._write, self._given)
        folder = _folder_for(self._target, self._base)
        with self._lock:
            self._check()
            self._folder = folder
            if self._is_root:
                self._folder.create()

    def _check(self) -> None:
        if self._is_abandoned:
            raise QueryAborted

    def write(self, context: ExecutionContext, partition: Partition) -> None:
        assert self._folder is not None
        try:
            with self._writing, context.on_cpu():
                self._check()
                self._write_files(context, partition, self._folder)
        finally:
            if self._is_abandoned:  # The query's end has not waited for Polars.
                self._abandon(None)

    def _write_files(
        self, context: ExecutionContext, partition: Partition, folder: WriteFolder
    ) -> None:
        layout, checks = self._layout, self._checks
        keys = {helper_name(f"partition {at}"): key for at, key in enumerate(layout.keys)}

        def folder_for(values: pl.DataFrame) -> str:
            with checks.keeping_errors():
                context.check()
                return self._target.partition_folder(layout, values)

        options = {**self._write.parquet_options, "maintain_order": self.in_order}
        writer = DataFileWriter(context, folder, layout, options)
        with checks.raising_errors():
            for inputs in self._placed(context, partition, keys):
                checked = [each._replace(rows=checks.checked(each.rows)) for each in inputs]
                writer.write(checked, [*keys], folder_for)
        entry = self._target.entries(self._base.definition, layout)
        self._files = [(f.name, f.size, entry(f)) for f in writer.finish(checks.with_nan)]

    def _placed(
        self, context: ExecutionContext, partition: Partition, keys: dict[str, pl.Expr]
    ) -> Iterable[Sequence[placement.SinkInput]]:
        """Collective: the rows that this rank writes, with their partition keys."""
        if keys:
            partition = partition.then(partition.frame.with_columns(**keys))
        schema = partition.frame.collect_schema()
        typed = [(name, schema[name]) for name in keys]
        if not self._is_shared:
            context.recorder.note("fallback")
            partition = movement.gather(context, self._gather, partition)
        elif keys:
            partition = placement.by_partition(context, self._shuffle, partition, typed)
        if partition.on_root and not context.is_root:
            return []
        if not keys:
            return [[placement.SinkInput(rows_of(context, partition))]]
        return placement.sink_inputs(context, partition, typed)

    def vote(self, context: ExecutionContext) -> None:
        with self._lock:
            self._check()
            self._has_voted = True
        self._files = [each for own in context.allgather(self._votes, self._files) for each in own]

    def publish(self, context: ExecutionContext) -> None:
        outcome = self._commit(context) if context.is_root else None
        self._target.finish(context.allgather(self._outcome, outcome)[ROOT])

    def _commit(self, context: ExecutionContext) -> Any:
        base, folder, replacement = self._base, self._folder, self._replacement
        assert folder is not None
        removed = replacement.removed if replacement else set()
        added: Sequence[Any] = [entry for _, _, entry in self._files]
        change = TableChange(self._write, self._layout, added, removed, base.token, base.attempt)
        with self._lock:
            self._check()
            try:
                others = folder.verify({name: size for name, size, _ in self._files})
                if replacement and not (added or removed or self._write.schema_mode):
                    folder.remove_attempt()
                    return self._target.outcome_of(base.table)
                self._committer = Committer(base, change, self._given)
                read = replacement.conditions if replacement else ()
                attempt, outcome = self._committer.commit(read, context.check)
            except BaseException as error:
                self._abandon(error)  # Before the other ranks hear of it, and may end the job.
                raise
            self._is_committed = True
        folder.clear_up(attempt, others if attempt == base.attempt else None)
        return outcome

    def _on_failure(self, failure: BaseException | None) -> None:
        self._is_abandoned = True
        if self._writing.acquire(timeout=_GRACE):
            self._writing.release()
        self._abandon(failure)

    def _abandon(self, failure: BaseException | None) -> None:
        """Remove the attempt's files, or say in `failure` why they stay."""
        with self._lock:
            self._is_abandoned = True
            note = self._remove_files(failure)
        if failure is not None and note and note not in getattr(failure, "__notes__", ()):
            failure.add_note(note)

    def _remove_files(self, failure: BaseException | None) -> str | None:
        table, token = self.shown_target, self._base.token
        if self._is_committed:
            return f"The commit to {table} was made before this."
        # A rank that has not voted knows that rank 0 cannot have begun the commit.
        is_in_doubt = self._has_voted
        if self._is_root:
            is_in_doubt = self._committer is not None and self._committer.is_in_doubt
        if not is_in_doubt:
            try:
                if self._folder is not None:
                    self._folder.remove_attempt()
                return None
            except OSError as error:
                return f"Files that are no part of {table} are left in {token} there: {error}"
        # Rank 0's own errors say what has become of the commit.
        if self._is_root or isinstance(failure, QueryCancelledError | RankLostError):
            return (
                f"The commit to {table} may have been made, so no file was removed. It has been "
                f"if the table lists files in the folder {token}."
            )
        return None
