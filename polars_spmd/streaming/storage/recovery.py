"""Waits for live commits, and finishes or undoes those of jobs that are gone."""

import enum
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from polars_spmd.common.errors import SPMDError
from polars_spmd.common.logs import logger
from polars_spmd.streaming.storage import commit, local
from polars_spmd.streaming.storage.journal import Decision
from polars_spmd.streaming.storage.leases import Check, Expiry, LockHolder, LockLease, polling
from polars_spmd.streaming.storage.local import LOCAL
from polars_spmd.streaming.storage.objects import LEASE, ObjectStore, staging_prefix
from polars_spmd.streaming.storage.participant import Participant, holders_of, note_path
from polars_spmd.streaming.storage.paths import FOLDER, RESERVED
from polars_spmd.streaming.storage.staging import Staging, remove_staging_folder
from polars_spmd.streaming.storage.store import Listing, Target

FindHolders = Callable[[Target], dict[LockHolder, str]]


class RecoveryOutcome(enum.Enum):
    """What a recovery has done at one place. The value is the message for the user."""

    FINISHED = "finished the commit of a killed job at {}: its new output is in place"
    UNDONE = "undid the commit of a killed job at {}: the earlier output is in place"
    CLEARED = "removed the temporary files of a killed job at {}, and changed no output"
    LIVE = "left a running job alone at {}"


def _log(outcome: RecoveryOutcome, place: str) -> None:
    if outcome is not RecoveryOutcome.LIVE:
        logger.warning("%s", outcome.value.format(place))


class _Contended(Exception):
    """Another process is at work on the transaction."""


@dataclass
class Recovery:
    """Takes over the transactions whose leases have run out, and finishes or undoes them."""

    check: Check = lambda: None
    report: Callable[[RecoveryOutcome, str], None] = _log
    # Whether to undo a commit whose deciding target is out of reach.
    presumes_abort: bool = False
    _expiry: Expiry = field(default_factory=Expiry)

    def settle(self, targets: Iterable[Target], find: FindHolders = holders_of) -> bool:
        """Return once `find` gives no holder. Whether there was any to wait for."""
        was_held = False
        for target in targets:
            for _ in polling(self.check, target):
                if not (holders := find(target)):
                    break
                was_held = True
                self.recover_if_expired(target, holders)
        return was_held

    def recover_dead(self, targets: Iterable[Target]) -> bool:
        """Those whose holders are known to be gone, without waiting. Whether there were any."""
        held = {target: holders for target in targets if (holders := holders_of(target))}
        return sum(self.recover_if_expired(*each) for each in held.items()) > 0

    def recover(self, targets: Iterable[Target]) -> None:
        """Like `settle`, but leaves a target as soon as its holder shows that it is alive."""
        for target in targets:
            first_seen: dict[str, float | None] = {}
            for _ in polling(self.check, target):
                if not (holders := holders_of(target)):
                    break
                if self.recover_if_expired(target, holders):
                    continue
                now = {lease: target.store.renewed(lease) for lease in holders.values()}
                if any(first_seen.setdefault(lease, at) != at for lease, at in now.items()):
                    self.report(RecoveryOutcome.LIVE, str(target))
                    break

    def sweep(self, listing: Listing) -> None:
        """Remove the staged files of jobs that are gone. What we may not remove stays."""
        for target in listing.targets:
            if isinstance(target.store, ObjectStore):
                with suppress(OSError, _Contended):
                    self._sweep_objects(target, target.store)
            else:
                local.remove_if_empty([LOCAL.lock_folder(target)])
        for area in listing.staging_areas:
            with suppress(OSError):
                for name in local.names_in(area):
                    place, path = Target(LOCAL, os.path.dirname(area), FOLDER), f"{area}/{name}"
                    if self._is_gone(place, path) and os.path.lexists(path):
                        remove_staging_folder(path)
                        self.report(RecoveryOutcome.CLEARED, str(place))
                local.remove_if_empty([area])

    def _sweep_objects(self, target: Target, store: ObjectStore) -> None:
        for token in store.folders_in(prefix := staging_prefix(target)):
            leases = store.list_all(f"{prefix}/{token}/{LEASE}")
            is_gone = (
                self._is_gone(target, at) for at in leases if LockHolder.parse(os.path.basename(at))
            )
            if all(is_gone) and store.list_all(f"{prefix}/{token}"):
                self._take_over(target, token)

    def _is_gone(self, target: Target, lease: str) -> bool:
        """Staged files block nobody, so a process that is only paused keeps them."""
        if (holder := LockHolder.parse(os.path.basename(lease))) is None:
            return False
        if not holder.is_running and self._expiry.has_passed(target.store, lease, holder):
            return True
        self.report(RecoveryOutcome.LIVE, str(target))
        return False

    def _live(self, target: Target, holders: dict[LockHolder, str]) -> list[LockHolder]:
        return [h for h, at in holders.items() if not self._expiry.has_passed(target.store, at, h)]

    def recover_if_expired(self, target: Target, holders: dict[LockHolder, str]) -> bool:
        # An entry that is gone since the listing belonged to a job that has ended well.
        if self._live(target, holders) or holders.keys() - holders_of(target).keys():
            return False
        try:
            self._take_over(target, next(iter(holders)).token)
        except _Contended:
            pass
        except OSError as error:
            if isinstance(error, FileNotFoundError) and holders_of(target).keys() - holders.keys():
                return False  # We were paused, and another recovery has fenced ours.
            raise SPMDError(
                f"a job was killed while it committed to {target}, and this process cannot finish "
                f"or undo that ({error}). Have a user who may write there run: "
                f"polars-spmd recover {target}"
            ) from None
        return True

    def _take_over(self, target: Target, token: str) -> None:
        lease = LockLease(token)
        claimed: list[Participant] = []
        try:
            self._claim(target, lease, claimed)
            outcome = self._resolve(lease, claimed)
        except BaseException:
            commit.abandon(claimed)
            raise
        finally:
            lease.end()
        self.report(outcome, str(target))

    def _claim(self, target: Target, lease: LockLease, claimed: list[Participant]) -> None:
        own = commit.participant_at(target, lease)
        try:
            with suppress(FileNotFoundError):  # Another recovery has just removed the lock folder.
                own.lock()
            # All ranks of a job come at once. The least of their names stays, and the others go.
            for _ in polling(self.check, target):
                others = _holders_with(lease.holder.token, target)
                if others.pop(lease.holder, None) is None:
                    raise _Contended
                if not (live := self._live(target, others)):
                    break
                if min(live) < own.holder:
                    raise _Contended
        except BaseException:
            with suppress(OSError):
                own.unlock()
            raise
        claimed.append(own)
        own.fence(list(others))

    def _resolve(self, lease: LockLease, claimed: list[Participant]) -> RecoveryOutcome:
        (own,), token = claimed, lease.holder.token
        if own.journal is None:
            decision = Decision.among(own.records())
            commit.clean_up(claimed, decision)
            return RecoveryOutcome.CLEARED if decision is None else _outcome_of(decision)
        by_position = {own.journal.position: own}
        peers = [commit.find_peer(each, own.target) for each in own.journal.peers]
        for position, peer in enumerate(peers):
            if position not in by_position and peer is not None:
                try:
                    is_held = bool(_holders_with(token, peer))
                except PermissionError:
                    peers[position], is_held = None, False
                if is_held:
                    self._claim(peer, lease, claimed)
                    by_position[position] = claimed[-1]
        ordered = [each for _, each in sorted(by_position.items())]
        decision = self._decide(by_position, peers, token)
        if decision is not None:
            undone = [each for each in ordered if decision.done not in each.records()]
            commit.apply(undone, decision, [_checked_positions(e, decision) for e in undone])
        commit.clean_up(ordered, decision)
        return _outcome_of(decision)

    def _decide(
        self, claimed: dict[int, Participant], peers: list[Target | None], token: str
    ) -> Decision | None:
        """Find what was decided, and see to it that every target will know."""
        first, records = peers[0], {at: set(each.records()) for at, each in claimed.items()}
        notes = {}
        if first is not None and 0 not in claimed:
            possible = {note_path(first, token, at, e): e for at in claimed for e in Decision}
            notes = {path: possible[path] for path in first.store.stamps(possible)}
        decision = Decision.among([*notes.values(), *set().union(*records.values())])
        if decision is None:
            if 0 not in claimed and not self.presumes_abort:
                _refuse_to_guess(next(iter(claimed.values())), first)
            return None
        for position, each in sorted(claimed.items()):
            if decision not in records[position]:
                each.record(decision)
        if first is not None and 0 in claimed and decision.sent not in records[0]:
            for position in range(len(peers)):
                if position not in claimed:
                    claimed[0].leave_note(note_path(first, token, position, decision))
            claimed[0].record(decision.sent)
        if first is not None and len(peers) > 1:
            first.store.remove([note_path(first, token, at, e) for at in claimed for e in Decision])
        return decision


def recover_transaction(stagings: Sequence[Staging]) -> set[RecoveryOutcome]:
    """Clear up after a writer that is known to have stopped. Says what became of its commit."""
    outcomes = set()

    def report(outcome: RecoveryOutcome, place: str) -> None:
        outcomes.add(outcome)
        _log(outcome, place)

    recovery = Recovery(report=report)
    for staging in stagings:
        recovery.settle([staging.target], partial(_holders_with, staging.holder.token))
    for staging in stagings:
        staging.remove()
    return outcomes


def _holders_with(token: str, target: Target) -> dict[LockHolder, str]:
    return {holder: at for holder, at in holders_of(target).items() if holder.token == token}


def _outcome_of(decision: Decision | None) -> RecoveryOutcome:
    return RecoveryOutcome.FINISHED if decision is Decision.COMMIT else RecoveryOutcome.UNDONE


def _refuse_to_guess(own: Participant, first: Target | None) -> None:
    """No record at the first target means no commit, but only if that target can be seen."""
    assert own.journal is not None
    peer = own.journal.peers[0]
    if first is None or (first.store == LOCAL and peer.existed and not os.path.isdir(first.folder)):
        raise SPMDError(
            f"a job was killed while it committed to {own.target} together with {peer.folder}, "
            "which holds the decision and cannot be reached from here. Run `polars-spmd recover "
            f"{own.target}` where both can be; anywhere else it keeps the earlier output"
        )


def _checked_positions(participant: Participant, decision: Decision) -> list[int]:
    """Those that are pending, unless another program has written there since the crash."""
    target, pending = participant.target, participant.pending(decision)
    paths = {participant.path_of(participant.changes[at].path): at for at in pending}
    for path, found in target.store.stamps(paths).items():
        if participant.is_known(paths[path], found, decision):
            continue
        if target.slot != FOLDER:  # That write has replaced the whole output.
            return []
        raise SPMDError(
            f"a job was killed while it committed to {target}, and another program has changed "
            f"{target.store.url(path)} since. Move such files away and run `polars-spmd recover "
            f"{target}`; or, to keep it as it is, delete {RESERVED}* and *!INCOMPLETE* in it"
        )
    return pending
