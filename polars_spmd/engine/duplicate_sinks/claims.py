"""Grants each write to one rank. Rank 0's progress thread decides, so no call is collective."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal

import msgspec

from polars_spmd.collectives.api.communicator import Communicator, endpoint_of
from polars_spmd.collectives.api.requests import answer_questions, ask_others
from polars_spmd.common.errors import SPMDError

# What a call is about to write: for each key, the target's name in messages.
Writes = Mapping[str, str]

_TOPIC = "sink"
# Seconds. The wait for replies is for ranks other than 0, which need not answer.
_FIRST_PATIENCE = 0.1
_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 1.0
_ADVICE = (
    "The call lacks engine=, so every rank runs the whole query by itself. Pass engine= your "
    'SPMDEngine, or engine="streaming" if each rank is meant to write'
)


class _ClaimMessage(msgspec.Struct):
    kind: Literal["claim", "written", "failed"]
    rank: int
    # For each key, how often the rank has come with it before. A loop may repeat a write.
    repeats: dict[str, int]


class _ClaimReply(msgspec.Struct):
    must_wait: bool = False
    # The keys that another rank has written, and that rank.
    writers: dict[str, int] = {}


class _ClaimTable:
    """Every rank keeps one, but only rank 0's grants a claim."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._lock = threading.Lock()
        self._writing: dict[tuple[str, int], int] = {}
        self._written: dict[tuple[str, int], int] = {}
        self.claimed_by_others: set[str] = set()

    def answer(self, encoded: bytes) -> bytes:
        message = msgspec.msgpack.decode(encoded, type=_ClaimMessage)
        with self._lock:
            return msgspec.msgpack.encode(self._apply(message))

    def _apply(self, message: _ClaimMessage) -> _ClaimReply:
        rank, writes = message.rank, message.repeats.items()
        if message.kind != "claim":
            for write in writes:
                if self._writing.get(write) == rank:
                    del self._writing[write]
                if message.kind == "written":
                    self._written[write] = rank
            return _ClaimReply()
        if rank != self._rank:
            self.claimed_by_others.update(message.repeats)
        if any(key in message.repeats and by != rank for (key, _), by in self._writing.items()):
            return _ClaimReply(must_wait=True)
        writers = self.other_writers(message)
        if not writers and self._rank == 0:
            self._writing.update(dict.fromkeys(writes, rank))
        return _ClaimReply(writers=writers)

    def other_writers(self, claim: _ClaimMessage) -> dict[str, int]:
        writers = {key: self._written.get((key, n), claim.rank) for key, n in claim.repeats.items()}
        return {key: rank for key, rank in writers.items() if rank != claim.rank}


class SinkClaims:
    """Claims one rank's writes, so that no other rank of the communicator repeats them."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._table = _ClaimTable(comm.rank)
        answer_questions(comm, _TOPIC, self._table.answer)
        self._lock = threading.Lock()
        self._repeats: Counter[str] = Counter()

    @contextlib.contextmanager
    def holding(self, writes: Writes) -> Iterator[None]:
        """Enter the block, or raise once another rank has finished one of these writes."""
        with self._lock:
            claim = _ClaimMessage(
                "claim", self._comm.rank, {key: self._repeats[key] for key in writes}
            )
            self._repeats.update(writes.keys())
        writers: dict[str, int] = {}
        try:
            writers = self._wait_for_turn(claim, writes)
            for key, rank in writers.items():
                raise SPMDError(
                    f"rank {rank} has already written these rows to {writes[key]}, so rank "
                    f"{claim.rank} has not: they were written once. {_ADVICE}"
                )
            yield
        except BaseException:
            with self._lock:
                self._repeats.subtract(writes.keys() - writers.keys())
            if not writers:
                self._send(msgspec.structs.replace(claim, kind="failed"), patience=0)
            raise
        self._send(msgspec.structs.replace(claim, kind="written"), patience=0)

    def _wait_for_turn(self, claim: _ClaimMessage, writes: Writes) -> dict[str, int]:
        """An error while the other rank still writes would end the job in mid-write."""
        channel = endpoint_of(self._comm).channel
        patience, pause = _FIRST_PATIENCE if claim.rank else 0, _FIRST_PAUSE
        while channel.broken is None:
            answer = self._send(claim, patience=patience)
            if answer is None:
                patience *= 2
            elif answer.must_wait:
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                return answer.writers
        # Nobody answers any more, but this rank has heard all claims until now.
        writers = self._table.other_writers(claim)
        for key in () if writers else writes.keys() & self._table.claimed_by_others:
            raise SPMDError(
                f"another rank began to write these rows to {writes[key]} before the engine "
                f"failed, so rank {claim.rank} has not: they were written once at most. {_ADVICE}"
            )
        return writers

    def _send(self, message: _ClaimMessage, *, patience: float) -> _ClaimReply | None:
        """To all ranks. Gives rank 0's answer, if it comes in time."""
        encoded = msgspec.msgpack.encode(message)
        replies = {self._comm.rank: self._table.answer(encoded)}
        received = ask_others(self._comm, _TOPIC, encoded, patience=patience)
        replies |= {rank: reply.payload for rank, reply in received.items()}
        return msgspec.msgpack.decode(replies[0], type=_ClaimReply) if replies.get(0) else None
