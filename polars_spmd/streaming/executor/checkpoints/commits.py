"""Gives a query's commit its job's token, and keeps the query's record up to date around it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from polars_spmd.streaming.executor.checkpoints.gate import WriteGate
from polars_spmd.streaming.executor.checkpoints.inputs import table_url
from polars_spmd.streaming.executor.checkpoints.job import CheckpointJob, Say
from polars_spmd.streaming.executor.checkpoints.outputs import FileOutput, JobOutput, TableOutput
from polars_spmd.streaming.executor.checkpoints.records import QueryRecord
from polars_spmd.streaming.executor.checkpoints.saved_jobs import server_of
from polars_spmd.streaming.lakehouse.sink import TableSink
from polars_spmd.streaming.sinks.base import Sink
from polars_spmd.streaming.sinks.staged import StagedSink
from polars_spmd.streaming.sinks.transaction import Transaction


@dataclass
class JobCommit:
    """On rank 0. The token says whether the commit was made; the record only what it was."""

    job: CheckpointJob
    gate: WriteGate
    name: str
    record: QueryRecord
    outputs: Sequence[JobOutput]
    say: Say

    @staticmethod
    def use_token(sinks: Sequence[Sink], outputs: Sequence[JobOutput], token: str) -> None:
        """On every rank, before the sinks begin."""
        for output in outputs:
            for sink in sinks:
                if isinstance(output, TableOutput) and isinstance(sink, TableSink):
                    sink.use_token(output.write, output.own_token(token))

    @property
    def _files(self) -> list[FileOutput]:
        return [each for each in self.outputs if isinstance(each, FileOutput)]

    def _staged(self, sinks: Sequence[Sink]) -> Iterator[tuple[FileOutput, StagedSink]]:
        for output in self._files:
            for sink in sinks:
                if isinstance(sink, StagedSink) and sink.origin_step is output.step:
                    yield output, sink

    def _note(self, *, durable: bool = False) -> None:
        note = partial(self.job.note, self.name, self.record, self.say, durable=durable)
        self.gate.let_through(note)

    def _note_token_files(self) -> None:
        self.record.token_files = []
        for each in self._files:
            url = each.store.url(each.token_path(self.record.token))
            self.job.token_stores[url] = each.store
            self.record.token_files.append((url, server_of(each.store)))

    def begin(self, sinks: Sequence[Sink]) -> None:
        record = self.record
        tables = [table_url(e.table_id) for e in sinks if isinstance(e, TableSink) and e.table_id]
        record.targets = [*(each.identity for each in self._files), *tables]
        record.has_replaced = bool(tables)
        if len(sinks) > len(self.outputs):  # A stream has to be written again.
            record.results = []
        self._note_token_files()
        self._note()

    def prepare(self, sinks: Sequence[Sink], transaction: Transaction) -> None:
        """Once the sinks have named their files."""
        record, staged = self.record, list(self._staged(sinks))
        record.outputs = {e: (None, "") for e in record.targets if e.startswith(table_url(""))}
        record.reports = [[(e.path, e.num_rows, e.num_bytes) for e in s.written] for _, s in staged]
        for output, sink in staged:
            written = {output.url_of(each.path): (None, "") for each in sink.written}
            record.has_replaced |= bool(output.versions_of(written))
            record.outputs |= written
            if sink.writes_file_objects:
                record.results = []
        for output in {each.token_path(record.token): each for each in self._files}.values():
            output.add_token(transaction, record.token)
        self._note(durable=True)

    def committed(self) -> None:
        if self._files and self.record.outputs:
            with suppress(OSError):  # The versions only refine the check of the outputs.
                for each in self._files:
                    self.record.outputs |= each.versions_of(self.record.outputs)
                self._note()

    def repeat(self) -> None:
        """For a query that an earlier run has finished: the program still hears of its files."""
        self._note_token_files()
        self._note()
        for output, written in zip(self._files, self.record.reports, strict=False):
            output.report(written)
