"""Tells what others have changed in a query's files from what the job's later commits have."""

from collections.abc import Iterable, Sequence

from polars_spmd.common.text import escaped
from polars_spmd.streaming.executor.checkpoints.identity import IdentifiedQuery
from polars_spmd.streaming.executor.checkpoints.outputs import FileOutput, JobOutput
from polars_spmd.streaming.executor.checkpoints.records import QueryRecord
from polars_spmd.streaming.executor.checkpoints.saved_jobs import SavedJob


class FileChanges:
    """For one query of a job that resumes `runs`."""

    def __init__(
        self, query: IdentifiedQuery, outputs: Sequence[JobOutput], runs: Sequence[SavedJob]
    ) -> None:
        self._query, self._outputs, self._runs = query, outputs, runs
        # The commits that those made after this point of the program.
        self._later = [
            each
            for run in runs
            for each in run.records
            if each.write and each.outputs is not None and each.write != query.record.write
            if each.write[1] >= query.writes.get(each.write[0], 0)
        ]

    def has_later_write(self) -> bool:
        """Whether a later commit rests on this one, and would not notice that it is made anew."""
        if self.repeats_table_overwrites():
            return False
        has_table = not all(isinstance(each, FileOutput) for each in self._outputs)
        return any(has_table or each.is_irreversible for each in self._later_to_same_targets())

    def is_table_overwritten_later(self) -> bool:
        return any(each.replaces_tables for each in self._later_to_same_targets())

    def repeats_table_overwrites(self) -> bool:
        """Whether the job overwrites these tables again, and all those writes can be made anew."""
        same = self._later_to_same_targets()
        tables = {url for each in same for url in each.targets}
        others = (each for each in self._later if each not in same)
        writes = [self._query.record, *same]
        return (
            bool(same)
            and all(each.replaces_tables for each in writes)
            and all(tables.isdisjoint(each.targets) for each in others)
            and self._can_repeat(writes)
        )

    def _later_to_same_targets(self) -> list[QueryRecord]:
        write = self._query.record.write
        return [each for each in self._later if each.write and write and each.write[0] == write[0]]

    def _can_repeat(self, writes: Iterable[QueryRecord]) -> bool:
        written = {url for each in self._later for url in each.outputs or ()}
        return all(not each.is_irreversible and written.isdisjoint(each.inputs) for each in writes)

    def changed_inputs(self, then: QueryRecord, *own: QueryRecord) -> tuple[list[str], list[str]]:
        """Those that others have changed, and those that the job's later commits have."""
        now = self._query.record.inputs
        changed = sorted(
            e for e in now.keys() | then.inputs.keys() if now.get(e) != then.inputs.get(e)
        )
        ours = self._written_by([*own, *self._later], changed, now.keys() & changed)
        return [e for e in changed if e not in ours], [e for e in changed if e in ours]

    @staticmethod
    def _written_by(
        commits: Sequence[QueryRecord], urls: Sequence[str], existing: set[str]
    ) -> set[str]:
        written = {url for each in commits for url in each.outputs or ()}
        # A record from before the commit, whose successor could not be written, lists no files.
        unlisted = tuple(e for each in commits if each.outputs is None for e in each.targets)
        folders = tuple(f"{e.rstrip('/')}/" for each in commits for e in each.targets)
        return {
            url
            for url in urls
            if url in written
            or url.startswith(unlisted)
            or (url not in existing and url.startswith(folders))
        }

    def lost_output(self, then: QueryRecord) -> str | None:
        files = [each for each in self._outputs if isinstance(each, FileOutput)]
        written = then.outputs
        if written is None:
            written = {each.identity: (None, "") for each in files if not each.is_folder}
        found = {url: v for each in files for url, v in each.versions_of(written).items()}
        lost = [
            url
            for url, (size, version) in written.items()
            if any(each.holds(url) for each in files)
            if url not in found
            or size not in (None, found[url][0])
            or version not in ("", found[url][1])
        ]
        if lost and not self._is_for_script(files):
            ours = self._written_by(self._later, lost, set(found))
            lost = [each for each in lost if each not in ours]
        return f"its output {escaped(lost[0])} has been changed or removed" if lost else None

    def _is_for_script(self, files: Sequence[FileOutput]) -> bool:
        """Whether only the script reads them, and the later writes to them can be made again."""

        def are_among(urls: Iterable[str]) -> bool:
            return any(each.holds(url) for url in urls for each in files)

        writes = [self._query.record, *(each for each in self._later if are_among(each.targets))]
        is_read = any(are_among(each.inputs) for run in self._runs for each in run.records)
        return not is_read and self._can_repeat(writes)

    def inputs_written_later(self) -> list[str]:
        """For a query with no record, whose inputs may not be those that it should have found."""
        now = self._query.record.inputs
        replaced = {
            url
            for each in self._later
            for url in (each.outputs or {}).keys() & now.keys()
            if each.has_replaced and each.inputs.get(url) != now[url]
        }
        # A new file does harm only in a scan that had lacked it: a script may skip what exists.
        added = {url for each in self._later for url in each.outputs or ()}
        read = {url for run in self._runs for each in run.records for url in each.inputs}
        scans = (each for each in self._query.scans if not read.isdisjoint(each))
        return sorted(replaced.union(*(added.intersection(each) - read for each in scans)))
