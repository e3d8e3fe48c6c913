"""Counts the bytes that this process hands to MPI for other ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def counting_bytes_sent() -> Iterator[Callable[[], int]]:
    """Yield a function that gives the total so far: rows and the protocol's own messages.

    Enter it before the first communicator is made, which keeps the method that it finds.
    """
    from polars_spmd.collectives.transports.mpi import MPITransport  # This initialises MPI.

    send, total = MPITransport.send, 0

    def counted(
        self: MPITransport, rank: int, header: bytes, parts: Sequence[bytes | memoryview]
    ) -> None:
        nonlocal total
        total += len(header) + sum(map(len, parts))
        send(self, rank, header, parts)

    with patch.object(MPITransport, "send", counted):
        yield lambda: total
