"""Passes the addresses of torchrun's ranks, and their secret, around through a key-value store.

    rank 0:     roster     = its round, and the members so far
    each other: ROUND/RANK = itself, as a member

The store outlives a restart, and the nodes do not agree on the number of restarts. So rank 0 draws
a new round, under which nothing is stale, and a rank trusts only a roster that has its own nonce.
"""

import hmac
import os
import secrets
import time
from contextlib import suppress
from typing import Any

import msgspec
import psutil

from polars_spmd.collectives.bootstrap import rank_process
from polars_spmd.collectives.bootstrap.launchers import Launch
from polars_spmd.collectives.bootstrap.torchrun_store import is_one_node
from polars_spmd.collectives.bootstrap.user_secret import REMEDY, user_secret
from polars_spmd.collectives.protocol.config import ProtocolConfig
from polars_spmd.collectives.transports.tcp_handshake import Contact
from polars_spmd.common.errors import CollectiveTimeoutError, RankLostError, SPMDError
from polars_spmd.common.logs import log_for
from polars_spmd.common.text import show_ranks

_ROSTER = "roster"
# A pause is this fraction of the wait so far, within these bounds in seconds.
_PAUSE_FRACTION, _MIN_PAUSE, _MAX_PAUSE = 1 / 16, 0.005, 1.0
# Seconds that rank 0 waits for the others to read a roster that it refuses.
_LONGEST_REFUSAL = 10.0


class _Member(msgspec.Struct, array_like=True):
    nonce: str
    contact: Contact
    # Tells ranks with different secrets so at once. It is their handshake that keeps others out.
    proof: bytes


class _Roster(msgspec.Struct):
    round: str
    secret: bytes
    # By rank.
    members: list[_Member | None]


def meet(
    store: Any,
    launch: Launch,
    contact: Contact,
    timeout: float | None,
    settings: ProtocolConfig,
) -> tuple[list[Contact], bytes]:
    """Wait for all ranks, and return their contacts and secret."""
    key, nonce = b"" if is_one_node(launch) else user_secret(), secrets.token_hex(16)
    rank, own = launch.rank or 0, _Member(nonce, contact, _proof(key, nonce))
    roster = _Roster(own.nonce, secrets.token_bytes(32), [own, *[None] * (launch.least_size - 1)])
    started, is_logged = time.monotonic(), False
    while True:
        waited = time.monotonic() - started
        # Looked at first: a rank may well exit once it is on a complete roster.
        has_lost_one = waited > settings.abort_grace and _has_local_rank_exited(launch)
        seen = _lead(store, roster) if rank == 0 else _follow(store, rank, own)
        absent = [0] if seen is None else [at for at, e in enumerate(seen.members) if e is None]
        if seen is not None and not absent:
            members = [each for each in seen.members if each]
            if others := [n for n, e in enumerate(members) if e.proof != _proof(key, e.nonce)]:
                _acknowledge_refusal(store, seen, rank)
                raise SPMDError(
                    f"rank {rank} has another secret than {show_ranks(others)}. {REMEDY}"
                )
            return [each.contact for each in members], hmac.digest(seen.secret, key, "sha256")
        wanted = f"{show_ranks(absent)} to create an engine or call world()"
        if has_lost_one:
            raise RankLostError(f"a rank of this node has exited during the wait for {wanted}")
        if timeout is not None and waited > timeout:
            raise CollectiveTimeoutError(f"timed out after {timeout:g} s waiting for {wanted}")
        if waited > settings.late_after and not is_logged and (rank == 0 or seen is None):
            is_logged = True
            log_for(rank).warning("rank %d has waited %.0f s for %s", rank, waited, wanted)
        time.sleep(min(max(waited * _PAUSE_FRACTION, _MIN_PAUSE), _MAX_PAUSE))


def _proof(key: bytes, nonce: str) -> bytes:
    return hmac.digest(key, f"member {nonce}".encode(), "sha256")


def _lead(store: Any, roster: _Roster) -> _Roster:
    """All are read anew, since a rank that was restarted alone replaces its entry."""
    for rank in range(1, len(roster.members)):
        roster.members[rank] = _read(store, f"{roster.round}/{rank}", _Member)
    _write(store, _ROSTER, roster)
    return roster


def _follow(store: Any, rank: int, own: _Member) -> _Roster | None:
    """`None` until rank 0 has listed this rank."""
    roster: _Roster | None = _read(store, _ROSTER, _Roster)
    if roster is None or roster.members[rank : rank + 1] == [own]:
        return roster
    _write(store, f"{roster.round}/{rank}", own)
    return None


def _acknowledge_refusal(store: Any, roster: _Roster, rank: int) -> None:
    """Rank 0 goes last, or its exit or its next round could keep the cause from the others."""
    keys = [f"{roster.round}/{each}/refused" for each in range(1, len(roster.members))]
    if rank:
        store.set(keys[rank - 1], b"")
        return
    deadline = time.monotonic() + _LONGEST_REFUSAL
    while not store.check(keys) and time.monotonic() < deadline:
        time.sleep(_MIN_PAUSE)


def _read(store: Any, key: str, kind: type) -> Any:
    """`get` alone would wait for the key, where no signal interrupts it."""
    return msgspec.msgpack.decode(store.get(key), type=kind) if store.check([key]) else None


def _write(store: Any, key: str, value: msgspec.Struct) -> None:
    """Only a change, since a file keeps all that was ever written."""
    encoded = msgspec.msgpack.encode(value)
    if not store.check([key]) or store.get(key) != encoded:
        store.set(key, encoded)


def _has_local_rank_exited(launch: Launch) -> bool:
    """torchrun ends the others for a rank that fails, but not for one that exits with status 0."""
    with suppress(psutil.Error):
        agent = psutil.Process(rank_process.launcher_process())
        names = {os.path.basename(word) for word in agent.cmdline()}
        if not names.isdisjoint(("torchrun", "torch.distributed.run")):
            ranks = [each for each in agent.children() if each.status() != psutil.STATUS_ZOMBIE]
            return len(ranks) < (launch.local_size or 1)
    return False
