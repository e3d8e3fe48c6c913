"""A query's sinks as a resumed job sees them: by the token that their commit leaves."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from polars_spmd.common import polars_compat
from polars_spmd.common.caching import cached_property
from polars_spmd.common.graph import inputs_first
from polars_spmd.common.secrets import redacted
from polars_spmd.streaming.dsl.steps import Step
from polars_spmd.streaming.executor.checkpoints.inputs import table_url
from polars_spmd.streaming.executor.checkpoints.records import InputVersion
from polars_spmd.streaming.executor.checkpoints.saved_jobs import TOKEN
from polars_spmd.streaming.lakehouse.request import TableWrite
from polars_spmd.streaming.sinks.targets import Destination
from polars_spmd.streaming.sinks.transaction import Transaction
from polars_spmd.streaming.storage.leases import Check
from polars_spmd.streaming.storage.local import LOCAL
from polars_spmd.streaming.storage.paths import FOLDER, is_stream, slot_of
from polars_spmd.streaming.storage.recovery import Recovery
from polars_spmd.streaming.storage.sources import ListedSource, list_sources
from polars_spmd.streaming.storage.store import Target
from polars_spmd.streaming.translate.sink_steps import TableWriteStep
from polars_spmd.streaming.translate.sinks import destination_of


class FileOutput:
    """One file, whose token lies beside it; or a folder of parts, whose token lies in it."""

    def __init__(self, step: Step, destination: Destination, is_folder: bool) -> None:
        self.step, self.is_folder, self.shown = step, is_folder, destination.shown_path
        self._destination, self.store = destination, destination.store
        self.path = self.store.resolve(destination.store_path)
        self.identity = redacted(self.store.url(self.path))
        self._folder = self.path if is_folder else os.path.dirname(self.path)

    def token_path(self, token: str) -> str:
        return os.path.join(self._folder, TOKEN + token)

    def has_commit(self, token: str, check: Check) -> bool:
        """A commit that a kill has interrupted is finished or undone first."""
        sources = [ListedSource(self.store, each) for each in (self.path, self.token_path(token))]
        recovery, (listing, _) = Recovery(check), list_sources(self.store, sources)
        recovery.settle(listing.targets)
        recovery.sweep(listing)
        return bool(self.store.stamps([self.token_path(token)]))

    def holds(self, url: str) -> bool:
        return url.startswith(os.path.join(self.identity, "")) or url == self.identity

    def is_irreversible(self, inputs: Collection[str]) -> bool:
        return any(map(self.holds, inputs))

    def versions_of(self, urls: Collection[str]) -> dict[str, InputVersion]:
        """Of those that are its own, and exist."""
        paths = {
            self.path + url.removeprefix(self.identity): url for url in urls if self.holds(url)
        }
        return {paths[at]: (e.size, e.version) for at, e in self.store.stamps(paths).items()}

    def url_of(self, written: str) -> str:
        """For a path as the user's callback gets it."""
        if not self.is_folder:
            return self.identity
        return os.path.join(self.identity, written.removeprefix(self._destination.path).lstrip("/"))

    def add_token(self, transaction: Transaction, token: str) -> None:
        """As one more file of the commit."""
        name, store = TOKEN + token, self.store
        target = Target(store, self._folder, FOLDER if self.is_folder else slot_of(name))
        transaction.stage(target, ListedSource(store, self.token_path(token))).add_empty(name)
        transaction.add(target, lambda *_: {name: name})

    def report(self, written: Sequence[tuple[str, int, int]]) -> None:
        if (callback := self._destination.callback) is not None:
            paths = [
                polars_compat.SinkedPath(path=path, num_rows=rows, num_bytes=size)
                for path, rows, size in written
            ]
            callback(polars_compat.SinkedPathsCallbackArgs(paths=paths))


class TableOutput:
    """A Delta or Iceberg table, whose commit records its token."""

    def __init__(self, write: TableWrite, position: int) -> None:
        self.write, self._position = write, position
        self.target = write.target
        self.shown, self.identity = write.target.shown, write.target.identity

    @cached_property
    def _table(self) -> Any:
        return self.target.load()

    def own_token(self, token: str) -> str:
        """One query may write a table twice."""
        return f"{token}{self._position or ''}"

    def has_commit(self, token: str, check: Check) -> bool:
        if self._table is None:
            return False
        return self.target.committed_attempt(self._table, self.own_token(token)) is not None

    def is_irreversible(self, inputs: Collection[str]) -> bool:
        if self.write.mode in ("append", "upsert"):
            return True
        if not any(each.startswith(table_url("")) for each in inputs) or self._table is None:
            return False
        return table_url(self.target.version_of(self._table).table_id) in inputs

    def outcome(self) -> Any:
        return self.target.outcome_of(self._table)


JobOutput = FileOutput | TableOutput


def outputs_of(roots: Sequence[Step]) -> list[JobOutput]:
    """A sink to a stream or a callback has no commit, and is not among them."""
    found: list[JobOutput] = []
    for step in inputs_first(roots):
        if isinstance(step, TableWriteStep):
            found.append(TableOutput(step.write, sum(isinstance(e, TableOutput) for e in found)))
        elif step.original is not None and (destination := destination_of(step.original)):
            with suppress(OSError):  # The sink reports it.
                if destination[0].store != LOCAL or not is_stream(destination[0].store_path):
                    found.append(FileOutput(step, *destination))
    return found
