"""Connects every pair of ranks, each of which proves that it knows the group's secret.

    acceptor: nonce
    dialler:  rank | lane | nonce | proof
    acceptor: proof

A proof is an HMAC of all that was said before it, so it fits no other connection. Every message
has a fixed size, and none is looked into until its proof holds.
"""

import contextlib
import errno
import hmac
import os
import secrets
import selectors
import socket
import struct
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from polars_spmd.common.errors import CollectiveTimeoutError, RankLostError, SPMDError

# Connections between two ranks: one for packets, and one for what must not wait behind them.
LANES = 2

_NONCE_BYTES = 32
_PROOF_BYTES = 32
_CLAIM = struct.Struct(f"<IB{_NONCE_BYTES}s")
# Unproven connections that are kept beyond those expected. The oldest makes room for a new one.
_MAX_STRANGERS = 64
# Seconds between looks at whether to give up, and before dialling again.
_SLICE = 0.05


class Contact(NamedTuple):
    """Where a rank listens. `address` is numeric."""

    address: str
    port: int

    def __str__(self) -> str:
        return f"{self.address} port {self.port}"

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.address else socket.AF_INET


# A peer's rank, and a lane.
_PeerLane = tuple[int, int]
# Yields how many bytes it needs next, and returns the place of a connection that has proved itself.
_Dialogue = Generator[int, bytes, _PeerLane | None]


@dataclass(slots=True)
class _Handshake:
    dialogue: _Dialogue
    dialled: _PeerLane | None
    wanted: int = 0
    received: bytes = b""


class Handshakes:
    """Dials the lower ranks and accepts the higher ones, all at once: no stranger holds it up."""

    def __init__(
        self,
        server: socket.socket,
        rank: int,
        contacts: Sequence[Contact],
        secret: bytes,
        name: str,
    ) -> None:
        self._server = server
        self._rank = rank
        self._contacts = contacts
        self._name = name
        self._key = hmac.digest(secret, f"polars-spmd 1 {len(contacts)} {name}".encode(), "sha256")
        self._selector = selectors.DefaultSelector()
        self._attempts: dict[socket.socket, _Handshake] = {}
        self._undialled = [(peer, lane) for peer in range(rank) for lane in range(LANES)]
        self._proven: dict[_PeerLane, socket.socket] = {}

    def run(
        self, timeout: float | None, is_cancelled: Callable[[], bool]
    ) -> dict[int, list[socket.socket]]:
        """Each peer's sockets, by lane."""
        peers = [peer for peer in range(len(self._contacts)) if peer != self._rank]
        started = next_dial = time.monotonic()
        try:
            self._selector.register(self._server, selectors.EVENT_READ)
            while len(self._proven) < LANES * len(peers):
                now = time.monotonic()
                if is_cancelled():
                    raise SPMDError(f"the listener was closed while {self._waiting_for(peers)}")
                if timeout is not None and now - started > timeout:
                    text = f"timed out after {timeout:g} s while {self._waiting_for(peers)}"
                    raise CollectiveTimeoutError(text)
                if now >= next_dial:
                    next_dial = now + _SLICE
                    while self._undialled:
                        self._dial(self._undialled.pop())
                self._serve_ready()
        except BaseException:
            for sock in self._proven.values():
                sock.close()
            raise
        finally:
            self._selector.close()
            for sock in self._attempts:
                sock.close()
        return {peer: [self._proven[peer, lane] for lane in range(LANES)] for peer in peers}

    def _serve_ready(self) -> None:
        ready = {key.fileobj for key, _ in self._selector.select(_SLICE)}
        for sock in [sock for sock in self._attempts if sock in ready]:
            self._advance(sock)
        if self._server in ready:
            self._accept()

    def _dial(self, place: _PeerLane) -> None:
        contact = self._contacts[place[0]]
        sock = socket.socket(contact.family)
        self._begin(sock, _Handshake(self._as_dialler(sock, place), place))
        if (code := sock.connect_ex(contact)) not in (0, errno.EINPROGRESS):
            raise self._unreachable(place[0], os.strerror(code))

    def _accept(self) -> None:
        try:
            sock, _ = self._server.accept()
        except (BlockingIOError, ConnectionError):
            return
        accepted = [each for each, attempt in self._attempts.items() if attempt.dialled is None]
        if len(accepted) >= LANES * len(self._contacts) + _MAX_STRANGERS:
            self._end(accepted[0], None)
        try:
            self._begin(sock, _Handshake(self._as_acceptor(sock), None))
        except OSError:
            self._end(sock, None)

    def _begin(self, sock: socket.socket, attempt: _Handshake) -> None:
        self._attempts[sock] = attempt
        self._selector.register(sock, selectors.EVENT_READ)
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        attempt.wanted = next(attempt.dialogue)

    def _advance(self, sock: socket.socket) -> None:
        attempt = self._attempts[sock]
        try:
            chunk = sock.recv(attempt.wanted - len(attempt.received))
            if not chunk:
                raise ConnectionResetError
            attempt.received += chunk
            if len(attempt.received) == attempt.wanted:
                message, attempt.received = attempt.received, b""
                attempt.wanted = attempt.dialogue.send(message)
        except BlockingIOError:
            pass
        except StopIteration as end:
            self._end(sock, end.value)
        except OSError as error:
            self._end(sock, None)
            if attempt.dialled is None:
                return
            if not isinstance(error, ConnectionResetError | BrokenPipeError):
                raise self._unreachable(attempt.dialled[0], error.strerror) from error
            self._undialled.append(attempt.dialled)  # It may have been crowded out by strangers.

    def _end(self, sock: socket.socket, place: _PeerLane | None) -> None:
        self._selector.unregister(sock)
        del self._attempts[sock]
        if place is None:
            sock.close()
            return
        if earlier := self._proven.get(place):
            earlier.close()
        self._proven[place] = sock

    def _as_dialler(self, sock: socket.socket, place: _PeerLane) -> _Dialogue:
        peer, lane = place
        nonce = yield _NONCE_BYTES
        claim = _CLAIM.pack(self._rank, lane, secrets.token_bytes(_NONCE_BYTES))
        sock.sendall(claim + self._proof("dialler", peer, nonce + claim))
        proof = yield _PROOF_BYTES
        if not hmac.compare_digest(proof, self._proof("acceptor", peer, nonce + claim)):
            cause = "what listens there has another secret, group name, rank or number of ranks"
            raise self._unreachable(peer, cause)
        return place

    def _as_acceptor(self, sock: socket.socket) -> _Dialogue:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        sock.sendall(nonce)
        message = yield _CLAIM.size + _PROOF_BYTES
        claim, proof = message[: _CLAIM.size], message[_CLAIM.size :]
        if hmac.compare_digest(proof, self._proof("dialler", self._rank, nonce + claim)):
            peer, lane, _ = _CLAIM.unpack(claim)
            if self._rank < peer < len(self._contacts) and lane < LANES:
                sock.sendall(self._proof("acceptor", self._rank, nonce + claim))
                return peer, lane
        # Tells a rank with the wrong secret that dialling again is of no use.
        with contextlib.suppress(OSError):
            sock.sendall(bytes(_PROOF_BYTES))
        return None

    def _proof(self, role: str, acceptor: int, said: bytes) -> bytes:
        return hmac.digest(self._key, f"{role} {acceptor} ".encode() + said, "sha256")

    def _unreachable(self, peer: int, cause: str | None) -> RankLostError:
        return RankLostError(
            f"rank {self._rank} of {self._name} cannot reach rank {peer} at "
            f"{self._contacts[peer]}: {cause}"
        )

    def _waiting_for(self, peers: list[int]) -> str:
        missing = ", ".join(
            f"rank {peer} ({self._contacts[peer]})"
            for peer in peers
            if any((peer, lane) not in self._proven for lane in range(LANES))
        )
        return (
            f"rank {self._rank} of {self._name} was waiting to be connected with {missing}; check "
            "that they run, and that the ranks can reach each other's addresses and ports"
        )
