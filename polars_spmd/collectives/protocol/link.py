"""Gives the parts of a channel the clock, the settings, and a way to send messages."""

from collections.abc import Callable, Sequence
from typing import Protocol

from polars_spmd.collectives.protocol.config import ProtocolConfig
from polars_spmd.collectives.protocol.hierarchy import Hierarchy
from polars_spmd.collectives.protocol.messages import Buffers, Message


class NodeServices(Protocol):
    """What a `Node` offers its parts. Ranks here are the transport's."""

    rank: int
    settings: ProtocolConfig
    clock: Callable[[], float]

    def send(self, rank: int, channel: str, message: Message, parts: Buffers = ()) -> None: ...

    def activity(self) -> str: ...

    def forget(self, channel: str) -> None: ...


class Link:
    """Addresses the ranks of one communicator by their numbers within it."""

    def __init__(self, node: NodeServices, name: str, members: Sequence[int]) -> None:
        self.node = node
        self.name = name
        self.members = members
        self.ranks_by_member = {member: rank for rank, member in enumerate(members)}
        self.rank = self.ranks_by_member[node.rank]
        self.size = len(members)
        self.settings = node.settings
        self.hierarchy = Hierarchy(self.rank, self.size, self.settings.fan_out)
        self.now = node.clock

    def send(self, rank: int, message: Message, parts: Buffers = ()) -> None:
        self.node.send(self.members[rank], self.name, message, parts)
