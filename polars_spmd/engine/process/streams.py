"""Byte streams between a driver and its processes. It imports only the standard library.

One thread may write to a stream while another reads it.
"""

import pickle
import socket
import ssl
import struct
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from polars_spmd.common.forks import close_in_forks

T = TypeVar("T")

# Which process is calling: its secret, a keeper's rank or a worker's number, and whether a keeper.
GREETING = struct.Struct("<32sQ?")
_LENGTH = struct.Struct("<Q")
_CHUNK = 1 << 18
# A host that has not answered for the first time plus the product of the others is lost.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}
HANDSHAKE_SECONDS = 20.0


class ByteStream:
    """On a socket that no other process can reach. Its end is an `EOFError` or an `OSError`."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        close_in_forks(sock)

    def write(self, data: bytes | memoryview) -> None:
        self.socket.sendall(data)

    def _read_some(self, room: memoryview) -> int:
        return self.socket.recv_into(room, 0, socket.MSG_WAITALL)

    def fill(self, room: memoryview) -> None:
        while room:
            if not (count := self._read_some(room)):
                raise EOFError
            room = room[count:]

    def read(self, size: int) -> bytearray:
        data = bytearray(size)
        self.fill(memoryview(data))
        return data

    def write_all(self, parts: Iterable[bytes | memoryview]) -> None:
        """Small parts go together, and large ones without a copy."""
        pending = bytearray()
        for part in parts:
            if len(part) < _CHUNK:
                pending += part
                continue
            self.write(memoryview(pending))
            pending = bytearray()
            self.write(part)
        self.write(memoryview(pending))

    def send(self, value: object) -> None:
        pickled = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        self.write_all([_LENGTH.pack(len(pickled)), pickled])

    def receive(self) -> Any:
        return pickle.loads(self.read(*_LENGTH.unpack(self.read(_LENGTH.size))))

    def end_writing(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def shut_down(self) -> None:
        """Wakes the threads that use it."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class TlsStream(ByteStream):
    """Encrypted. It is not an `SSLSocket`, which two threads must not use at once."""

    def __init__(self, sock: socket.socket, context: ssl.SSLContext) -> None:
        super().__init__(sock)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self._incoming, self._outgoing, self._lock = (
            ssl.MemoryBIO(),
            ssl.MemoryBIO(),
            threading.Lock(),
        )
        is_server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=is_server)
        self._when_readable(self._tls.do_handshake, self._flush)
        self._flush()

    def write(self, data: bytes | memoryview) -> None:
        for start in range(0, len(data), _CHUNK):
            with self._lock:
                self._tls.write(memoryview(data)[start : start + _CHUNK])
            self._flush()

    def _read_some(self, room: memoryview) -> int:
        room = room[:_CHUNK]
        return self._when_readable(lambda: self._tls.read(len(room), room))  # type: ignore[return-value]

    def _flush(self) -> None:
        with self._lock:
            encrypted = self._outgoing.read()
        self.socket.sendall(encrypted)

    def _when_readable(self, step: Callable[[], T], first: Callable[[], None] = lambda: None) -> T:
        while True:
            with self._lock, suppress(ssl.SSLWantReadError):
                return step()
            first()
            if not (encrypted := self.socket.recv(_CHUNK)):
                raise EOFError
            with self._lock:
                self._incoming.write(encrypted)


def dial(driver: Mapping[str, Any], number: int, *, is_keeper: bool) -> ByteStream:
    """The secret is sent only once the other end has shown that it has the driver's key."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.minimum_version = False, ssl.TLSVersion.TLSv1_3
    context.load_verify_locations(cadata=driver["certificate"])
    sock = socket.create_connection((driver["address"], driver["port"]), HANDSHAKE_SECONDS)
    stream = TlsStream(sock, context)
    stream.write(GREETING.pack(bytes.fromhex(driver["secret"]), number, is_keeper))
    sock.settimeout(None)
    return stream
