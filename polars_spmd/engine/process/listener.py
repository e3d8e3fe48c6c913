"""The driver's port, on which processes on other hosts connect over TLS."""

import datetime
import hmac
import secrets
import socket
import ssl
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from polars_spmd.common.forks import close_in_forks
from polars_spmd.engine.process.streams import GREETING, HANDSHAKE_SECONDS, ByteStream, TlsStream

# Given a stream, the number in its greeting and whether it is a keeper's; says if it took it.
OnConnection = Callable[[ByteStream, int, bool], bool]

# Connections that have not proved themselves. The oldest makes room for a new one.
_MOST_STRANGERS = 256


class DriverListener:
    """Nothing that a connection sends is decoded before it has given its secret."""

    def __init__(self, server: socket.socket, on_connection: OnConnection) -> None:
        self._server, self._on_connection = server, on_connection
        close_in_forks(server)
        self._context, self._certificate = _new_identity()
        # A launcher passes on the keepers' in clear. Each rank can use it once, to get the other.
        self._secrets = {is_keeper: secrets.token_bytes(32) for is_keeper in (False, True)}
        self._strangers: dict[socket.socket, None] = {}
        threading.Thread(target=self._accept, name="spmd-listener", daemon=True).start()

    def contact(self, *, is_keeper: bool) -> dict[str, Any]:
        """For `dial`."""
        address, port, *_ = self._server.getsockname()
        secret = self._secrets[is_keeper].hex()
        return {
            "address": address,
            "port": port,
            "certificate": self._certificate,
            "secret": secret,
        }

    def close(self) -> None:
        with suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self) -> None:
        while True:
            try:
                sock, _ = self._server.accept()
            except ConnectionError:
                continue
            except OSError:
                return
            self._strangers[sock] = None
            for oldest in [*self._strangers][:-_MOST_STRANGERS]:
                with suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
            threading.Thread(target=self._admit, args=(sock,), daemon=True).start()

    def _admit(self, sock: socket.socket) -> None:
        is_known = False
        with suppress(OSError, EOFError):
            sock.settimeout(HANDSHAKE_SECONDS)
            stream = TlsStream(sock, self._context)
            secret, number, is_keeper = GREETING.unpack(stream.read(GREETING.size))
            sock.settimeout(None)
            is_known = hmac.compare_digest(secret, self._secrets[is_keeper])
        del self._strangers[sock]
        if not (is_known and self._on_connection(stream, number, is_keeper)):
            sock.close()


def _new_identity() -> tuple[ssl.SSLContext, str]:
    """A key that lasts as long as the engine, and its self-signed certificate."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "polars-spmd driver")])
    # Valid whatever the hosts' clocks say.
    first, last = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, first, last)
    pem = serialization.Encoding.PEM
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem)
    # `ssl` reads a key only from a file, so that has a password which stays in memory.
    password = secrets.token_hex().encode()
    locked = serialization.BestAvailableEncryption(password)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(certificate + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, locked))
        context.load_cert_chain(file.name, password=password)
    return context, certificate.decode()
