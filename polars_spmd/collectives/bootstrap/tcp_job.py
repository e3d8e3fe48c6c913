"""Joins this process to a group of ranks on TCP. Whoever starts them passes addresses around."""

import errno
import ipaddress
import operator
import os
import socket
import threading
import time
from collections.abc import Sequence

from polars_spmd.collectives.api.communicator import Communicator, endpoint_of
from polars_spmd.collectives.bootstrap import launch
from polars_spmd.collectives.progress.endpoint import Endpoint
from polars_spmd.collectives.progress.thread import ProgressThread
from polars_spmd.collectives.transports.tcp import TCPTransport
from polars_spmd.collectives.transports.tcp_handshake import Contact, Handshakes
from polars_spmd.common.at_exit import after_exit_handlers
from polars_spmd.common.errors import SPMDError
from polars_spmd.common.forks import close_in_forks

# Seconds that `disconnect` waits for this rank's own progress thread.
_STOP_TIME = 10.0

_lock = threading.Lock()
_progress_threads: list[ProgressThread] = []


class Listener:
    """A port, taken at once, on which one rank of one group waits for the others."""

    def __init__(self, address: str | None = None, ports: range | None = None) -> None:
        """`address` is this host's, as the others reach it. `ports` are tried in order."""
        self._server = open_port(address or "127.0.0.1", ports)
        self._server.setblocking(False)
        close_in_forks(self._server)
        self.contact = Contact(*self._server.getsockname()[:2])
        # Taken for good by `connect` or `close`, whichever comes first and so owns the socket.
        self._claim = threading.Lock()
        self._is_closed = False

    def connect(
        self,
        rank: int,
        contacts: Sequence[Contact],
        secret: bytes,
        name: str,
        timeout: float | None,
    ) -> Communicator:
        """Wait for all ranks. The communicator's ID is `name`, and the caller owns its root scope.

        `timeout` limits this wait, and is the communicator's own from then on. The connections last
        until the communicator and all made from it are closed or abandoned.
        """
        timeout = launch.valid_timeout(timeout)
        transport = self.transport(rank, contacts, secret, name, timeout)
        progress = ProgressThread(transport, launch._settings, name)
        progress.post(progress.node.leave_when_all_closed)
        if progress.is_inline:
            transport.abort()
        with _lock:
            _progress_threads[:] = [
                each for each in (*_progress_threads, progress) if not each.join(0)
            ]
        endpoint = Endpoint(progress)
        comm = Communicator(endpoint, timeout)
        try:
            launch.compare_versions(endpoint, timeout)
        except BaseException as error:
            launch.abandon(comm, error)
            raise
        return comm

    def transport(
        self,
        rank: int,
        contacts: Sequence[Contact],
        secret: bytes,
        name: str,
        timeout: float | None,
    ) -> TCPTransport:
        """Like `connect`, for a caller that runs the progress thread itself."""
        contacts = [Contact(*contact) for contact in contacts]
        if not 0 <= operator.index(rank) < len(contacts) or contacts[rank] != self.contact:
            raise ValueError(f"contacts[{rank}] must be this listener's contact, {self.contact!r}")
        if not isinstance(secret, bytes) or not secret:
            raise ValueError("the secret must be bytes, such as secrets.token_bytes(32) gives")
        if not self._claim.acquire(blocking=False):
            raise SPMDError("this listener is closed or in use; make a new one for each group")
        try:
            handshakes = Handshakes(self._server, rank, contacts, secret, name)
            sockets = handshakes.run(timeout, lambda: self._is_closed)
            return TCPTransport(rank, sockets, self._server, contacts)
        except BaseException:
            self._server.close()
            raise

    def close(self) -> None:
        """Free the port, and end a `connect` that waits. Once connected, this does nothing."""
        self._is_closed = True
        if self._claim.acquire(blocking=False):
            self._server.close()


def report_lost(comm: Communicator, rank: int, reason: str) -> None:
    """Tell this rank, from any thread, that `rank` of `comm` is dead. It tells the others.

    `reason` continues the words "rank 2", as "has died" does.
    """
    endpoint = endpoint_of(comm)
    member = endpoint.channel.link.members[comm._valid_rank(rank, "rank")]
    endpoint.progress.post(endpoint.progress.node.declare_lost, member, reason)


def disconnect(comm: Communicator) -> None:
    """End `comm` and all that share its connections, now. To the peers, this rank has died."""
    progress = endpoint_of(comm).progress
    progress.abort()
    progress.join(_STOP_TIME)


def open_port(address: str, ports: range | None) -> socket.socket:
    try:
        family, *_, (host, *_) = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
    except socket.gaierror as error:
        raise ValueError(f"cannot listen on {address!r}: {error.strerror}") from error
    if ipaddress.ip_address(host).is_unspecified:
        raise ValueError(f"other ranks cannot connect to {address!r}; give one of this host's own")
    if ports is not None and not (
        isinstance(ports, range) and ports and min(ports) > 0 and max(ports) < 1 << 16
    ):
        raise ValueError(f"ports must be a range of ports from 1 to 65535, not {ports!r}")
    for port in ports or [0]:
        try:
            return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise SPMDError(
                    f"cannot listen on {host}: {error.strerror}; "
                    "give an address of this host, and ports that this user may open"
                ) from error
    raise SPMDError(f"all ports in {ports} are taken on {host}; give a wider range")


def _leave() -> None:
    """Exiting at once could fail an operation that has ended here but not yet everywhere."""
    deadline = time.monotonic() + launch._settings.abort_grace
    for progress in _progress_threads:
        progress.post(progress.node.depart, None)
    for progress in _progress_threads:
        progress.join(max(0.0, deadline - time.monotonic()))


after_exit_handlers(_leave)
os.register_at_fork(after_in_child=_progress_threads.clear)
