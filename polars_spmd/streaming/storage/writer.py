"""One transaction as its writer sees it: stage, lock, commit, and then keep or abort."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

from polars_spmd.common.errors import SPMDError
from polars_spmd.streaming.storage import commit, uploads
from polars_spmd.streaming.storage.journal import Change, Decision, Journal, markers_for
from polars_spmd.streaming.storage.leases import Check, LockHolder, LockLease, polling
from polars_spmd.streaming.storage.local import LOCAL
from polars_spmd.streaming.storage.participant import Participant, holders_of
from polars_spmd.streaming.storage.paths import FOLDER
from polars_spmd.streaming.storage.recovery import Recovery
from polars_spmd.streaming.storage.sources import ListedSource, list_sources
from polars_spmd.streaming.storage.staging import Staging
from polars_spmd.streaming.storage.store import Listing, Target

# From the files under a target's folder, and those of them that have come since the query began, to
# those that change: for each, its new version's path in the staging folder, or `None` if it only
# goes. All paths are relative.
Choose = Callable[[Collection[str], Collection[str]], Mapping[str, str | None]]

_LOCK_REFUSALS = 12

# The thread that runs each commit's callbacks. A sink that one starts must not wait for it.
_in_callbacks: dict[str, int] = {}


@dataclass
class _StagedOutput:
    source: ListedSource
    staging: Staging
    found_at_first: Collection[str]
    choices: list[Choose] = field(default_factory=list)
    listing: Listing = field(default_factory=Listing)
    existed: bool = True


class Writer:
    """Runs one transaction. Not thread-safe. Whatever has happened, `end` must be called last."""

    def __init__(self, check: Check, caller: int) -> None:
        """`caller` is the thread that has started the query."""
        self._check = check
        self._lease = LockLease()
        self._token = self._lease.holder.token
        outer = (token for token, thread in _in_callbacks.copy().items() if thread == caller)
        self._own_tokens = {self._token, *outer}
        self._outputs: dict[Target, _StagedOutput] = {}
        self._participants: list[Participant] = []
        self._is_decided = False

    def stage(self, target: Target, source: ListedSource) -> Staging:
        """`source` is all that a commit to the target depends on."""
        if target not in self._outputs:
            recovery, listing = Recovery(self._check), list_sources(target.store, [source])[0]
            if recovery.recover_dead(listing.targets):
                listing = list_sources(target.store, [source])[0]
            recovery.sweep(listing)
            staging = Staging.make(target, self._lease.holder)
            self._outputs[target] = _StagedOutput(source, staging, set(listing.files))
            staging.open()
            self._lease.keep(staging.renew)
        return self._outputs[target].staging

    def add(self, target: Target, choose: Choose) -> None:
        self._outputs[target].choices.append(choose)

    def prepare(self, validate: Check) -> None:
        """Lock all targets, and make all ready that the commit needs. Readers see no change."""
        self._lock()
        validate()
        changes = [self._changes(each.target) for each in self._participants]
        paths = [
            each.target.store.url(each.path_of(change.path))
            for each, own in zip(self._participants, changes, strict=True)
            for change in own
        ]
        if repeated := [path for path, count in Counter(paths).items() if count > 1]:
            raise ValueError(
                f"two sinks of this query write {repeated[0]}, and one would overwrite the other; "
                "give each a target or partitions of its own"
            )
        with self._explaining_fencing():
            for position, each in enumerate(self._participants):
                each.write_journal(self._journal(position, changes[position]))
            for each in self._participants:
                each.prepare(self._outputs[each.target].staging.path)

    def _lock(self) -> None:
        """Make our entries, and then look for others'. Of two who do so, one sees the other."""
        # Any job can reach a local target, so one of those holds the decision.
        targets = sorted(self._outputs, key=lambda target: target.store != LOCAL)
        recovery, refusals = Recovery(self._check), 0
        for _ in polling(self._check, targets[0]):
            try:
                in_the_way, refusals = self._try_to_lock(targets), 0
            except (FileNotFoundError, PermissionError):
                # Another job may just have removed an empty folder, or not yet shared a new one.
                if (refusals := refusals + 1) == _LOCK_REFUSALS:
                    raise
                in_the_way = targets
            if not in_the_way:
                break
            while self._participants:
                self._participants.pop().unlock()
            recovery.settle(in_the_way, self._others_at)
        for output in self._outputs.values():
            recovery.sweep(output.listing)

    def _try_to_lock(self, targets: list[Target]) -> list[Target]:
        for target in targets:
            output = self._outputs[target]
            output.existed &= output.staging.make_target_folder()
            self._participants.append(commit.participant_at(target, self._lease))
            self._participants[-1].lock()
        overlapping = set(targets)
        for target, output in self._outputs.items():
            output.listing = list_sources(target.store, [output.source])[0]
            overlapping |= output.listing.targets
        return list(filter(self._others_at, overlapping))

    def _others_at(self, target: Target) -> dict[LockHolder, str]:
        return {h: at for h, at in holders_of(target).items() if h.token not in self._own_tokens}

    def _changes(self, target: Target) -> list[Change]:
        output, prefix = self._outputs[target], os.path.join(target.folder, "")
        found = output.listing.files
        present = {path.removeprefix(prefix) for path in found}
        new_since = {path.removeprefix(prefix) for path in found.keys() - output.found_at_first}
        chosen = [item for choose in output.choices for item in choose(present, new_since).items()]
        paths = [prefix + path for path, _ in chosen if prefix + path in found]
        old = {path: found[path] for path in paths if found[path]}
        old |= target.store.stamps([path for path in paths if path not in old])
        sizes = output.staging.sizes([staged for _, staged in chosen if staged])
        changes = []
        for path, staged in chosen:
            stamp = old.get(prefix + path)
            new = None if staged is None else (sizes[staged], staged)
            if stamp or new:
                changes.append(Change(path, stamp and (stamp.size, stamp.version), new))
        return changes

    def _journal(self, position: int, changes: list[Change]) -> Journal:
        own = self._participants[position].target
        peers = [
            commit.as_peer(each.target, own, existed=self._outputs[each.target].existed)
            for each in self._participants
        ]
        # One file alone is replaced in one step.
        marked = [change.path for change in changes] if own.slot == FOLDER else []
        markers = markers_for(marked, self._token)
        return Journal(peers=peers, position=position, changes=changes, markers=markers)

    def commit(self) -> None:
        self._is_decided = True
        with self._explaining_fencing():
            self._decide(Decision.COMMIT)
            self._apply(Decision.COMMIT)

    def _decide(self, decision: Decision) -> None:
        for each in self._participants:
            each.record(decision)
        if len(self._participants) > 1:
            self._participants[0].record(decision.sent)

    def _apply(self, decision: Decision) -> None:
        pending = [each.pending(decision) for each in self._participants]
        commit.apply(self._participants, decision, pending)

    def let_callbacks_read(self) -> None:
        """After `commit`: make the targets readable to the code that is told of the new files."""
        _in_callbacks[self._token] = threading.get_ident()
        with self._explaining_fencing():
            for each in self._participants:
                each.hide(self._outputs[each.target].staging.path)

    def abort(self) -> None:
        """Decide to put the old files back. `end` does it."""
        _in_callbacks.pop(self._token, None)
        if self._is_decided:
            for each in self._participants:
                each.unhide(self._outputs[each.target].staging.path)
            self._decide(Decision.ABORT)

    def end(self, decision: Decision | None) -> None:
        """Leave nothing behind. After an error, or without a decision, a recovery has to."""
        with ExitStack() as last_steps:
            last_steps.callback(self._lease.end)
            for output in self._outputs.values():
                last_steps.callback(self._leave, output.staging)
            last_steps.callback(commit.abandon, self._participants)
            _in_callbacks.pop(self._token, None)
            if decision is Decision.ABORT and self._is_decided:
                self._apply(decision)
            elif decision is Decision.ABORT:
                self._wait_for_uploads()
            if decision is not None:
                for output in self._outputs.values():
                    self._lease.drop(output.staging.renew)
                commit.clean_up(self._participants, decision)
                self._participants.clear()

    def _leave(self, staging: Staging) -> None:
        self._lease.drop(staging.renew)
        if self._participants:  # Their recovery may need what is staged.
            staging.release()
        else:
            staging.remove()

    def _wait_for_uploads(self) -> None:
        deadline = time.monotonic() + uploads.GRACE
        for target, output in self._outputs.items():
            with suppress(OSError):
                for _ in polling(lambda: None, target):
                    if time.monotonic() > deadline or not output.staging.has_writers():
                        break

    @contextmanager
    def _explaining_fencing(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            for each in self._participants:
                try:
                    each.renew()
                except FileNotFoundError:
                    raise SPMDError(
                        f"this job gave no sign of life for {self._lease.holder.lease_ms / 1000:g} "
                        f"s, so another has taken over its commit to {each.target}, and finished "
                        "or undone it. Look at the output before you run the query again"
                    ) from error
            raise
