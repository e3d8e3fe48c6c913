"""The contract between the protocol and whatever moves its bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Packet(NamedTuple):
    source: int
    header: bytes
    payload: bytes


class Transport(ABC):
    """Carries packets between a fixed set of ranks.

    Packets from one rank to another arrive whole, once, and in the order sent. Nothing is promised
    about the order between different pairs. A transport knows nothing of operations and applies
    no back-pressure: it takes every packet, and credit above it keeps their number bounded.

    One thread at a time calls a transport, and never to send to its own rank.
    """

    rank: int
    size: int

    @abstractmethod
    def send(self, rank: int, header: bytes, parts: Sequence[bytes | memoryview]) -> None:
        """Start sending, without blocking. `parts`, which must not change, arrive joined."""

    @abstractmethod
    def poll(self) -> list[Packet]:
        """Move transfers forward, and return the packets that have arrived. Never blocks."""

    @abstractmethod
    def close(self) -> None:
        """Collective. Packets that have not been returned by `poll` are dropped."""

    def wake_on_arrival(self, wake: Callable[[], None]) -> bool:
        """Have `wake` called when a packet arrives. False if this transport must be polled."""
        return False

    def is_transferring(self) -> bool:
        """Whether a transfer is under way that only `poll` moves forward."""
        return False

    def send_if_stalled(self, rank: int, header: bytes, delay: float) -> None:  # noqa: B027
        """Send `header` if `delay` seconds pass without another such call, even if Python is stuck.

        That tells a process whose interpreter lock is held from one that is frozen. A transport
        that cannot do it does nothing.
        """
