"""Tells a peer that has died from one whose connections were only broken."""

import errno
import socket

from polars_spmd.collectives.transports.tcp_handshake import Contact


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


def was_closed_by_peer(sock: socket.socket) -> bool:
    """After the end of its input: whether that came in good order, and not as a reset."""
    try:
        sock.getpeername()
    except OSError:
        return False
    return True
