"""Orders a commit's steps across its targets, alike for a writer and for a recovery."""

import os
from collections.abc import Sequence
from contextlib import suppress

from polars_spmd.streaming.storage.journal import Decision, Peer
from polars_spmd.streaming.storage.leases import LockLease
from polars_spmd.streaming.storage.local import LOCAL
from polars_spmd.streaming.storage.local_participant import LocalParticipant
from polars_spmd.streaming.storage.object_participant import ObjectParticipant
from polars_spmd.streaming.storage.objects import ObjectStore
from polars_spmd.streaming.storage.participant import Participant
from polars_spmd.streaming.storage.store import Target


def participant_at(target: Target, lease: LockLease) -> Participant:
    return (LocalParticipant if target.store == LOCAL else ObjectParticipant)(target, lease)


def apply(participants: list[Participant], decision: Decision, positions: list[list[int]]) -> None:
    """Install the changes at `positions`, which has those of each participant.

    No file moves until every target is marked, and no marker goes until all have moved.
    """
    # An abort must not need what has just made the commit fail.
    for each in participants if any(positions) else ():
        if not each.is_marked:
            each.mark()
            each.is_marked = True
    for each, own in zip(participants, positions, strict=True):
        each.install(decision, own)
    for each in participants:
        each.is_marked = False
        each.unmark()
    for each in participants:
        each.record(decision.done)


def clean_up(participants: Sequence[Participant], decision: Decision | None) -> None:
    for each in reversed(participants):
        each.forget(decision)
    for each in reversed(participants):
        each.clean_up()


def abandon(participants: Sequence[Participant]) -> None:
    for each in participants:
        with suppress(OSError):  # Then its lease runs out.
            each.abandon()


def as_peer(target: Target, seen_from: Target, *, existed: bool) -> Peer:
    folder = str(target)
    if target.store == seen_from.store:
        folder = os.path.relpath(target.folder, seen_from.folder)
    endpoint = target.store.endpoint if isinstance(target.store, ObjectStore) else ""
    return Peer(folder, target.slot, endpoint, existed)


def find_peer(peer: Peer, seen_from: Target) -> Target | None:
    """`None` if reaching it would take credentials that we were not given."""
    store = seen_from.store
    if os.path.isabs(peer.folder):
        return Target(LOCAL, peer.folder, peer.slot)
    if "://" not in peer.folder:
        folder = os.path.normpath(os.path.join(seen_from.folder, peer.folder))
        return Target(store, folder, peer.slot)
    if not isinstance(store, ObjectStore):
        return None
    is_same_service = peer.folder.split(":")[0] == store.root.split(":")[0]
    if is_same_service and peer.endpoint == store.endpoint:
        found = ObjectStore.of(peer.folder, store.options)
        return found and Target(*found, peer.slot)
    return None
