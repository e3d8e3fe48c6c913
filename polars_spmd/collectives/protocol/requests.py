"""Request-reply between progress threads, by topic.

It takes no ID and involves no other rank's program, so it can neither mismatch nor wait for one.
"""

from collections.abc import Callable, Sequence
from itertools import count

from polars_spmd.collectives.protocol.link import Link
from polars_spmd.collectives.protocol.messages import PeerReply, PeerRequest


class PeerRequests:
    """Sends one channel's requests, and answers those of other ranks from `answers`."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._serials = count()
        self._askers: dict[int, Callable[[int, bytes], None]] = {}
        # By topic. They must neither block nor raise. A rank without one replies with no bytes.
        self.answers: dict[str, Callable[[bytes], bytes]] = {}

    def ask(
        self, topic: str, body: bytes, on_reply: Callable[[int, bytes], None], ranks: Sequence[int]
    ) -> None:
        """Replies go to `on_reply` until it is withdrawn."""
        serial = next(self._serials)
        self._askers[serial] = on_reply
        for rank in ranks:
            self._link.send(rank, PeerRequest(serial, topic, body))

    def withdraw(self, on_reply: Callable[[int, bytes], None]) -> None:
        self._askers = {key: each for key, each in self._askers.items() if each != on_reply}

    def receive(self, peer: int, message: PeerRequest | PeerReply) -> None:
        if isinstance(message, PeerRequest):
            answer = self.answers.get(message.topic)
            self._link.send(
                peer, PeerReply(message.serial, answer(message.body) if answer else b"")
            )
        elif on_reply := self._askers.get(message.serial):
            on_reply(peer, message.body)

    def clear(self) -> None:
        self._askers.clear()
        self.answers.clear()
