"""Decides whether a resumed job skips a query that it has finished, runs it again, or refuses."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from polars_spmd.common.errors import SPMDError
from polars_spmd.common.text import escaped
from polars_spmd.streaming.executor.checkpoints.identity import IdentifiedQuery, key_of
from polars_spmd.streaming.executor.checkpoints.job import Say
from polars_spmd.streaming.executor.checkpoints.outputs import FileOutput, JobOutput
from polars_spmd.streaming.executor.checkpoints.records import QueryRecord
from polars_spmd.streaming.executor.checkpoints.saved_jobs import SavedJob
from polars_spmd.streaming.storage.leases import Check

_REMEDY = (
    "Nothing was changed. Put back what differs, take the finished steps out of the script and "
    "run it without resume, or restore its data and start afresh"
)


def token_of(job: str, write: tuple[str, int]) -> str:
    """It leaves the plan out, so that it is found after any upgrade."""
    return key_of(job, *write)


@dataclass
class FinishedQuery:
    """A query to skip, provided that its saved results are sound."""

    record: QueryRecord
    # If they are not: why it cannot run again, unless it can.
    refusal: str | None = None


def refuse(cause: str) -> SPMDError:
    return SPMDError(f"this job cannot be resumed: {cause}. {_REMEDY}")


@dataclass
class Replay:
    """On rank 0. `runs` are those that the job resumes, the latest first."""

    query: IdentifiedQuery
    outputs: Sequence[JobOutput]
    runs: Sequence[SavedJob]
    check: Check
    say: Say
    # `QueryRecord.results` if all its roots are sinks, or else empty.
    only_sinks: list[str | None]
    # Of the commits that the earlier runs made after this point of the program.
    _later: list[QueryRecord] = field(default_factory=list)

    def decide(self) -> FinishedQuery | None:
        """`None` if the query has to run."""
        now, counts = self.query.record, self.query.writes
        records = [each for run in self.runs for each in run.records]
        self._later = [
            each
            for each in records
            if each.write and each.outputs is not None and each.write != now.write
            if each.write[1] >= counts.get(each.write[0], 0)
        ]
        named = (run.queries.get(self.query.name) for run in self.runs)
        then = next(filter(None, named), None)
        if now.write is None:
            return self._for_results(then) if then else None
        if then is None:
            return self._for_unknown_write(records, now.write)
        commits = [each.has_commit(then.token, self.check) for each in self.outputs]
        if not any(commits):
            return self._run_again(self._difference(then, self._changed_inputs(then)[0]))
        return self._for_commit(then, is_whole=all(commits))

    @property
    def _targets(self) -> str:
        return " and ".join(each.shown for each in self.outputs)

    def _run_again(self, difference: str | None) -> FinishedQuery | None:
        if difference:
            self.say(logging.WARNING, f"saved work of this query is not reused where {difference}")
        return None

    def _for_results(self, then: QueryRecord) -> FinishedQuery | None:
        changed, overwritten = self._changed_inputs(then)
        refusal = _overwritten(overwritten)
        if not (difference := self._difference(then, changed)) and then.results:
            return FinishedQuery(then, refusal)
        if refusal:
            raise refuse(refusal)
        return self._run_again(difference)

    def _for_unknown_write(
        self, records: Sequence[QueryRecord], write: tuple[str, int]
    ) -> FinishedQuery | None:
        """An earlier run may have had another query in its place, or have lost its record."""
        now, other = self.query.record, next((e for e in records if e.write == write), None)
        tokens = [other.token] if other else [token_of(run.id, write) for run in self.runs]
        for token in tokens:
            commits = [each.has_commit(token, self.check) for each in self.outputs]
            if not any(commits):
                continue
            if other is None and now.is_irreversible and all(commits) and self.only_sinks:
                return FinishedQuery(
                    msgspec.structs.replace(now, token=token, results=self.only_sinks)
                )
            if self._has_later_write() or (now.is_irreversible and (other or now).is_irreversible):
                raise refuse(
                    f"it has committed to {self._targets} at this point, but with another query, "
                    "and a second commit could repeat or lose rows"
                )
        return None

    def _for_commit(self, then: QueryRecord, *, is_whole: bool) -> FinishedQuery | None:
        now, (changed, overwritten) = self.query.record, self._changed_inputs(then, then)
        loss = None if is_whole else "only some of its sinks have their commit"
        loss = loss or self._lost_output(then)
        loss = loss or (None if then.results else "not all of its results can be saved")
        if now.release != then.release and any(then.results):
            loss = loss or "its results were saved by another release"
        difference, done = self._difference(then, changed), f"it has committed to {self._targets}"
        other_rows = "an in-memory frame has other rows" if now.rows != then.rows else None
        if then.is_irreversible:
            # The same files of the same sizes may have been fetched again. Others are new data.
            resized = [e for e in changed if _size(now, e) != _size(then, e)]
            if cause := loss or other_rows or (resized and _has_changed(resized)):
                raise refuse(f"{done}, which it must not do twice, but {cause}")
            if now.code != then.code or changed:
                self.say(logging.WARNING, f"{done}, and does not again, although {difference}")
            return FinishedQuery(then, f"{done}, which it must not do twice")
        refusal = _overwritten(overwritten)
        if self._has_later_write():
            refusal = f"to write {self._targets} again would undo what it has written there since"
        elif other_rows and then.has_replaced:
            refusal = f"{done} already, and {other_rows} now, perhaps since it was read from there"
        is_edited = now.code != then.code and now.release == then.release
        if not loss and not (is_edited or changed or other_rows if refusal else difference):
            return FinishedQuery(then, refusal)
        if refusal:
            raise refuse(f"{refusal}; and the query has to run again, since {loss or difference}")
        return self._run_again(loss or difference)

    def _has_later_write(self) -> bool:
        """Whether a later commit rests on this one, and would not notice that it is made anew."""
        write = self.query.record.write
        has_table = not all(isinstance(each, FileOutput) for each in self.outputs)
        same = (each for each in self._later if each.write and write and each.write[0] == write[0])
        return any(has_table or each.is_irreversible for each in same)

    def _changed_inputs(self, then: QueryRecord, *own: QueryRecord) -> tuple[list[str], list[str]]:
        """Those that others have changed, and those that the job's later commits have."""
        now = self.query.record.inputs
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

    def _lost_output(self, then: QueryRecord) -> str | None:
        files = [each for each in self.outputs if isinstance(each, FileOutput)]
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
        ours = self._written_by(self._later, lost, set(found))
        lost = [each for each in lost if each not in ours]
        return f"its output {escaped(lost[0])} has been changed or removed" if lost else None

    def _difference(self, then: QueryRecord, changed: Sequence[str]) -> str | None:
        now = self.query.record
        if now.release != then.release:
            return "another release of polars-spmd, Polars or Python has saved it"
        if changed:
            return _has_changed(changed)
        if not now.code:
            return next(iter(self.query.doubts.values()))
        if now.code != then.code:
            return "a UDF, what it uses, an installed package, a key or a setting has changed"
        return "an in-memory frame differs" if now.ordered_rows != then.ordered_rows else None


def _size(record: QueryRecord, url: str) -> int | None:
    return record.inputs.get(url, (-1, ""))[0]


def _has_changed(urls: Sequence[str]) -> str:
    return f"the input {escaped(urls[0])} has changed"


def _overwritten(urls: Sequence[str]) -> str | None:
    if not urls:
        return None
    return f"this query reads {escaped(urls[0])}, which the job went on to overwrite"
