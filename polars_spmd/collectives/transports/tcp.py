"""The transport between processes that have TCP connections between each pair.

The thread that calls the transport does all the reading and writing, and sleeps on the sockets.
A connection is never made again, so there can be no gap in what arrives.

A firewall can reset the connections of a peer that goes on running, and refuse new ones too. So a
peer counts as dead only if its host has closed the idle connection in good order, as it does for a
process that ends, and its port is closed as well.
"""

import contextlib
import errno
import selectors
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from polars_spmd.collectives.transports.base import (
    Doorbell,
    Loss,
    Packet,
    Transport,
    keep_freed_buffers,
)
from polars_spmd.collectives.transports.posix_timer import SocketStallTimer
from polars_spmd.collectives.transports.tcp_frames import BrokenFrame, FramedSocket, frames_of
from polars_spmd.collectives.transports.tcp_handshake import Contact
from polars_spmd.common.forks import close_in_forks

# Seconds from the end of one of a peer's connections until the other and its port are closed too,
# if it has died.
_DYING_TIME = 0.5
# Seconds that `close` gives the peers to take what was sent to them.
_LINGER = 3.0


class PortProbe:
    """Dials a peer's port, which stays open for as long as it is a rank. Never blocks."""

    def __init__(self, contact: Contact) -> None:
        self._contact = contact
        self._socket: socket.socket | None = None

    def is_refused(self) -> bool:
        """Whether the port is known to be closed by now. Any other trouble proves nothing."""
        code = self._error()
        # A dying process may have taken the connection just before it lost the port.
        if self._socket is None or code == errno.ECONNRESET:
            code = self._dial()
        return code == errno.ECONNREFUSED

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def _error(self) -> int:
        return self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) if self._socket else 0

    def _dial(self) -> int:
        self.close()
        try:
            self._socket = socket.socket(self._contact.family)
        except OSError:  # Out of descriptors, say.
            return 0
        self._socket.setblocking(False)
        code = self._socket.connect_ex(self._contact)
        return self._error() if code == errno.EINPROGRESS else code


def _was_closed_by_peer(sock: socket.socket) -> bool:
    """After the end of its input: whether that came in good order, and not as a reset."""
    try:
        sock.getpeername()
    except OSError:
        return False
    return True


@dataclass(slots=True)
class _TcpPeer:
    main: FramedSocket
    # Nearly idle, so that it always has room for a notice, whatever is stuck in the other.
    side: FramedSocket
    probe: PortProbe
    stall_timer: SocketStallTimer | None = None
    complaint: str | None = None
    has_closed_side: bool = False

    def is_dead(self) -> bool:
        return not self.main.is_open and self.has_closed_side and self.probe.is_refused()


class TCPTransport(Transport):
    """Sends over connected sockets, which it owns. `server` only shows that this rank lives."""

    survives_loss = True
    repeats_stall_notice = True
    must_be_polled = False

    def __init__(
        self,
        rank: int,
        sockets: Mapping[int, Sequence[socket.socket]],
        server: socket.socket,
        contacts: Sequence[Contact],
    ) -> None:
        self.rank = rank
        self.size = len(sockets) + 1
        self._server = server
        self._selector = selectors.DefaultSelector()
        self._selector.register(server, selectors.EVENT_READ)
        self.doorbell: _SocketBell = _SocketBell(self._selector)
        self._peers: dict[int, _TcpPeer] = {}
        for peer, lanes in sockets.items():
            main, side = (FramedSocket(peer, sock) for sock in lanes)
            self._peers[peer] = _TcpPeer(main, side, PortProbe(contacts[peer]))
            for each in (main, side):
                self._selector.register(each.socket, selectors.EVENT_READ, each)
                close_in_forks(each.socket)
        # Peers with a connection that has ended, and when to stop waiting for proof of their death.
        self._failing: dict[int, float] = {}
        self._is_closed = False
        keep_freed_buffers()

    def send(self, rank: int, header: bytes, parts: Sequence[bytes | memoryview]) -> None:
        peer = self._peers.get(rank)
        if peer is not None and peer.main.is_open:
            was_idle = not peer.main.unsent
            peer.main.unsent.extend(frames_of(header, parts))
            if was_idle:
                self._write(peer.main, is_watched=False)

    def poll(self) -> list[Packet]:
        packets: list[Packet] = []
        for key, events in self.doorbell.take_events():
            if key.fileobj is self._server:
                self._turn_away()
            elif key.data is not None and key.data.is_open:
                if events & selectors.EVENT_WRITE:
                    self._write(key.data, is_watched=True)
                if events & selectors.EVENT_READ:
                    self._read(key.data, packets)
        return packets

    def take_losses(self) -> list[Loss]:
        losses = []
        for rank, deadline in list(self._failing.items()):
            peer = self._peers[rank]
            is_dead = peer.is_dead()
            # Not the time now: this thread may have been held up since it last looked.
            if is_dead or self.doorbell.last_look >= deadline:
                reason = "has died or disconnected" if is_dead else "has lost its connection"
                losses.append(Loss(rank, peer.complaint or reason, is_dead))
                if is_dead:
                    self._drop(rank)
                else:
                    del self._failing[rank]  # `cut_off` may still reach it.
        return losses

    def cut_off(self, rank: int, header: bytes) -> None:
        if peer := self._peers.get(rank):
            if peer.side.is_open or not peer.main.unsent:
                with contextlib.suppress(OSError):
                    way = peer.side if peer.side.is_open else peer.main
                    way.socket.sendmsg(frames_of(header, ()))
            self._drop(rank)

    def close(self) -> None:
        if self._is_closed:
            return
        # Closing a socket that has unread input would discard what the kernel has yet to send.
        deadline = time.monotonic() + _LINGER
        while (remaining := deadline - time.monotonic()) > 0:
            mains = [peer.main for peer in self._peers.values() if peer.main.is_open]
            if not mains:
                break
            for main in mains:
                if not main.unsent:
                    with contextlib.suppress(OSError):
                        main.socket.shutdown(socket.SHUT_WR)
            self.doorbell.wait(remaining)
            self.poll()
            for rank in [rank for rank, peer in self._peers.items() if not peer.main.is_open]:
                self._drop(rank)
        self.abort()

    def abort(self) -> None:
        """Close at once. To the peers, this rank has died."""
        if not self._is_closed:
            self._is_closed = True
            self._server.close()
            for rank in list(self._peers):
                self._drop(rank)
            self.doorbell.close()
            self._selector.close()

    def is_transferring(self) -> bool:
        return any(peer.main.unsent for peer in self._peers.values())

    def send_if_stalled(self, rank: int, header: bytes, delay: float) -> None:
        # To every peer: if `rank` dies meanwhile, another takes over the watch.
        frame = b"".join(frames_of(header, ()))
        for peer in self._peers.values():
            if peer.side.is_open:
                peer.stall_timer = peer.stall_timer or SocketStallTimer(peer.side.socket, frame)
                peer.stall_timer.postpone(delay)

    def _turn_away(self) -> None:
        try:
            self._server.accept()[0].close()
        except (BlockingIOError, ConnectionError):
            pass
        except OSError:  # Out of descriptors, say. The server would stay ready for ever.
            self._selector.unregister(self._server)

    def _write(self, connection: FramedSocket, is_watched: bool) -> None:
        try:
            connection.write()
        except OSError:
            # Reading finds the end too, after all that the peer had sent.
            connection.unsent.clear()
            with contextlib.suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)
        if bool(connection.unsent) != is_watched:
            events = selectors.EVENT_READ | (0 if is_watched else selectors.EVENT_WRITE)
            self._selector.modify(connection.socket, events, connection)

    def _read(self, connection: FramedSocket, packets: list[Packet]) -> None:
        rank = connection.peer
        peer = self._peers[rank]
        try:
            connection.read(packets)
        except (EOFError, OSError, BrokenFrame) as error:
            if isinstance(error, BrokenFrame):
                peer.complaint = f"sent a broken frame: {error}"
            elif connection is peer.side:
                peer.has_closed_side = _was_closed_by_peer(connection.socket)
            self._hang_up(peer, connection)
        if not peer.main.is_open or not peer.side.is_open:
            self._failing[rank] = time.monotonic() + _DYING_TIME

    def _drop(self, rank: int) -> None:
        peer = self._peers.pop(rank)
        self._failing.pop(rank, None)
        peer.probe.close()
        for connection in (peer.side, peer.main):
            if connection.is_open:
                self._hang_up(peer, connection)

    def _hang_up(self, peer: _TcpPeer, connection: FramedSocket) -> None:
        self._selector.unregister(connection.socket)
        if connection is peer.side and peer.stall_timer is not None:
            peer.stall_timer.close()
        connection.close()


class _SocketBell(Doorbell):
    """Ends a wait on the sockets. Ringing costs a system call only if somebody is waiting."""

    def __init__(self, selector: selectors.BaseSelector) -> None:
        self._selector = selector
        self._listening, self._ringing = socket.socketpair()
        self._ringing.setblocking(False)
        selector.register(self._listening, selectors.EVENT_READ)
        self._events: list[tuple[selectors.SelectorKey, int]] = []
        self.last_look = 0.0
        self._is_rung = False
        self._is_waiting = False
        self._closing = threading.RLock()

    def ring(self) -> None:
        self._is_rung = True
        if self._is_waiting:
            with self._closing, contextlib.suppress(OSError):
                self._ringing.send(b"!")

    def wait(self, seconds: float) -> None:
        self._is_waiting = True
        if not self._is_rung:
            self._events = self._select(seconds)
        self._is_waiting = self._is_rung = False

    def take_events(self) -> list[tuple[selectors.SelectorKey, int]]:
        """What is ready. Asking again right after a wait would only add to the latency."""
        events, self._events = self._events, []
        return events or self._select(0)

    def close(self) -> None:
        with self._closing:
            self._ringing.close()
        self._listening.close()

    def _select(self, seconds: float) -> list[tuple[selectors.SelectorKey, int]]:
        self.last_look = time.monotonic()
        events = self._selector.select(seconds)
        if any(key.fileobj is self._listening for key, _ in events):
            self._listening.recv(4096)
        return events
