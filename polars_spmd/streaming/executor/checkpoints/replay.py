"""Decides whether a resumed job skips a query that it has finished, runs it again, or refuses."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from polars_spmd.common.errors import SPMDError
from polars_spmd.common.text import escaped
from polars_spmd.streaming.executor.checkpoints.changes import FileChanges
from polars_spmd.streaming.executor.checkpoints.identity import IdentifiedQuery, key_of
from polars_spmd.streaming.executor.checkpoints.inputs import table_url
from polars_spmd.streaming.executor.checkpoints.job import Say
from polars_spmd.streaming.executor.checkpoints.outputs import JobOutput
from polars_spmd.streaming.executor.checkpoints.records import QueryRecord
from polars_spmd.streaming.executor.checkpoints.saved_jobs import SavedJob
from polars_spmd.streaming.storage.leases import Check

_REMEDY = (
    "Nothing was changed. Put back what differs; or take the finished steps out of the script, or "
    "restore its data, and run it without resume"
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
    # This run itself.
    own: SavedJob
    # As in `JobRecord`.
    command: str
    check: Check
    say: Say
    # `QueryRecord.results` if all its roots are sinks, or else empty.
    only_sinks: list[str | None]

    def __post_init__(self) -> None:
        self.changes = FileChanges(self.query, self.outputs, self.runs)

    def decide(self) -> FinishedQuery | None:
        """`None` if the query has to run."""
        now = self.query.record
        run = next((each for each in self.runs if each.queries.get(self.query.name)), None)
        if run is None or (then := run.queries[self.query.name]) is None:
            finished = self._for_unknown_write(now.write) if now.write else None
            if finished is None and (refusal := _overwritten(self.changes.inputs_written_later())):
                raise refuse(f"{refusal}; and the earlier run had no such query")
            return finished
        if now.write is None:
            return self._for_results(then, is_own=self._is_own(run))
        if not any(commits := self._commits(then.token)):
            changed, overwritten = self.changes.changed_inputs(then)
            if refusal := _overwritten(overwritten):
                raise refuse(refusal)
            return self._run_again(self._difference(then, changed))
        if not self._is_own(run):
            apart = self._writes_apart_from(run, now.write[0])
            if not all(each.is_irreversible for each in apart):
                return None  # This job has overwritten that one's rows.
            if apart or not (now.functions and now.functions == then.functions):
                return self._for_other_jobs_commit(then)
        finished = self._for_commit(then, is_whole=all(commits), loss=self._lost_table(run))
        if finished and self.changes.is_table_overwritten_later():
            self.say(
                logging.WARNING,
                f"this write to {self._targets} is skipped, and the job had gone on to overwrite "
                "that. A script that now reads the table without the engine gets the later rows",
            )
        return finished

    def _lost_table(self, run: SavedJob) -> str | None:
        """The script may read a table between two overwrites, so it gets each version again."""
        assert self.query.record.write is not None
        apart = self._writes_apart_from(run, self.query.record.write[0])
        if self.changes.repeats_table_overwrites() or any(each.replaces_tables for each in apart):
            return f"its output {self._targets} has been overwritten since"
        return None

    def _is_own(self, run: SavedJob) -> bool:
        """One with another command line may be another job, such as another day's."""
        return run.record.command in (self.command, "")

    def _writes_apart_from(self, run: SavedJob, targets: str) -> list[QueryRecord]:
        """This job's writes to `targets` so far, without those that it has left to `run`."""
        tokens = {each.token for each in run.records}
        writes = (each for each in self.own.records if each.write and each.write[0] == targets)
        return [each for each in writes if each.token not in tokens]

    def _commits(self, token: str) -> list[bool]:
        return [each.has_commit(token, self.check) for each in self.outputs]

    @property
    def _targets(self) -> str:
        return " and ".join(each.shown for each in self.outputs)

    def _run_again(self, difference: str | None) -> FinishedQuery | None:
        if difference:
            self.say(logging.WARNING, f"saved work of this query is not reused where {difference}")
        return None

    def _for_results(self, then: QueryRecord, *, is_own: bool) -> FinishedQuery | None:
        changed, overwritten = self.changes.changed_inputs(then)
        refusal = _overwritten(overwritten)
        if refusal and not is_own:
            raise refuse(f"{refusal} under another command line")
        if not (difference := self._difference(then, changed)) and then.results:
            return FinishedQuery(then, refusal)
        if refusal:
            raise refuse(refusal)
        return self._run_again(difference)

    def _for_other_jobs_commit(self, then: QueryRecord) -> FinishedQuery | None:
        if then.is_irreversible and not self._has_other_values(then):
            raise refuse(
                f"a run with another command line has committed to {self._targets} with this "
                "query, and it cannot be told whether that was this job"
            )
        return None

    def _has_other_values(self, then: QueryRecord) -> bool:
        """Whether the same code is given other values, and so is no edit but another write."""
        now = self.query.record
        is_same = (now.release, now.packages, now.code) == (then.release, then.packages, then.code)
        return (
            is_same and bool(now.functions and then.functions) and now.functions != then.functions
        )

    def _for_unknown_write(self, write: tuple[str, int]) -> FinishedQuery | None:
        """An earlier run may have had another query in its place, or have lost its record."""
        now = self.query.record
        runs = [each for each in self.runs if self._is_own(each) or self.query.name in each.queries]
        other = next((e for run in runs for e in run.records if e.write == write), None)
        for token in [other.token] if other else [token_of(run.id, write) for run in runs]:
            if not any(commits := self._commits(token)):
                continue
            if other is None and now.is_irreversible and all(commits) and self.only_sinks:
                found = msgspec.structs.replace(now, token=token, results=self.only_sinks)
                return FinishedQuery(found)
            if other and other.body == now.body and now.is_irreversible:
                # As for a script that appends to its table once that exists.
                same = msgspec.structs.replace(other, is_irreversible=True)
                return self._for_commit(same, is_whole=all(commits))
            if self.changes.has_later_write() or now.is_irreversible:
                raise refuse(
                    f"it has committed to {self._targets} at this point, but with another query, "
                    "and a second commit could repeat or lose rows"
                )
        return None

    def _for_commit(
        self, then: QueryRecord, *, is_whole: bool, loss: str | None = None
    ) -> FinishedQuery | None:
        now, (changed, overwritten) = self.query.record, self.changes.changed_inputs(then, then)
        loss = loss if is_whole else "only some of its sinks have their commit"
        loss = loss or self.changes.lost_output(then)
        loss = loss or (None if then.results else "not all of its results can be saved")
        if now.release != then.release and any(then.results):
            loss = loss or "its results were saved by another release"
        has_other_rows = now.rows != then.rows and now.provenance != then.provenance
        other_rows = "an in-memory frame has other rows" if has_other_rows else None
        if then.is_irreversible:
            return self._for_irreversible(then, changed, loss or other_rows)
        refusal, difference = _overwritten(overwritten), self._difference(then, changed)
        if self.changes.has_later_write():
            refusal = f"to write {self._targets} again would undo what it has written there since"
        elif other_rows and then.has_replaced:
            refusal = (
                f"it has overwritten {self._targets}, perhaps with rows that it had read there"
            )
        is_edited = now.functions != then.functions and now.release == then.release
        if not loss and not (is_edited or changed or other_rows if refusal else difference):
            return FinishedQuery(then, refusal)
        if refusal:
            cause = loss or other_rows or difference
            raise refuse(f"{refusal}; and the query has to run again, since {cause}")
        return self._run_again(loss or difference)

    def _for_irreversible(
        self, then: QueryRecord, changed: Sequence[str], obstacle: str | None
    ) -> FinishedQuery:
        now, done = self.query.record, f"it has committed to {self._targets}"
        # A script may have fetched the same file again. And other writers move a table on.
        changed = [e for e in changed if now.contents.get(e, -1) != then.contents.get(e)]
        if files := [each for each in changed if not each.startswith(table_url(""))]:
            obstacle = obstacle or _has_changed(files)
        if self._has_other_values(then):
            obstacle = obstacle or "a UDF now has other values"
        if obstacle:
            raise refuse(f"{done}, which it must not do twice, but {obstacle}")
        same_order = msgspec.structs.replace(then, ordered_rows=now.ordered_rows)
        if difference := self._difference(same_order, changed):
            self.say(logging.WARNING, f"{done}, and does not again, although {difference}")
        return FinishedQuery(then, f"{done}, which it must not do twice")

    def _difference(self, then: QueryRecord, changed: Sequence[str]) -> str | None:
        now = self.query.record
        if now.release != then.release:
            return "another release of polars-spmd, Polars or Python has saved it"
        if changed:
            return _has_changed(changed)
        if not now.functions:
            return next(iter(self.query.doubts.values()))
        if now.packages != then.packages:
            return "the installed packages have changed"
        if now.code != then.code:
            return "the code of a UDF has changed"
        if now.functions != then.functions:
            return "a value that a UDF uses, an encryption key or an option has changed"
        return "an in-memory frame differs" if now.ordered_rows != then.ordered_rows else None


def _has_changed(urls: Sequence[str]) -> str:
    return f"the input {escaped(urls[0])} has changed"


def _overwritten(urls: Sequence[str]) -> str | None:
    if not urls:
        return None
    return f"this query reads {escaped(urls[0])}, which the job went on to overwrite"
