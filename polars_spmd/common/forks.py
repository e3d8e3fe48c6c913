"""Closes sockets in forked children. It imports only the standard library."""

import os
import socket
import weakref

_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def close_in_forks(sock: socket.socket) -> None:
    """A child's copy would keep the port taken, and hide this process's death from its peers."""
    _open_sockets.add(sock)


def _close_inherited_sockets() -> None:
    for sock in list(_open_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_inherited_sockets)
