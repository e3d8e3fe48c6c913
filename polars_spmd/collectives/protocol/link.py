"""What the parts of a channel know about the world outside them."""

from collections.abc import Callable, Sequence
from typing import Protocol

from polars_spmd.collectives.protocol.config import ProtocolConfig
from polars_spmd.collectives.protocol.hierarchy import Hierarchy
from polars_spmd.collectives.protocol.messages import Message, Parts


class Host(Protocol):
    """The node, as its channels see it. Ranks here are the transport's."""

    rank: int
    settings: ProtocolConfig
    clock: Callable[[], float]

    def send(self, rank: int, channel: str, message: Message, parts: Parts = ()) -> None: ...

    def inquire(self, ranks: Sequence[int], report: Callable[[list[str]], None]) -> None: ...

    def forget(self, channel: str) -> None: ...


class Link:
    """Addresses the ranks of one communicator by their numbers within it."""

    def __init__(self, host: Host, name: str, members: Sequence[int]) -> None:
        self.host = host
        self.name = name
        self.members = members
        self.ranks_by_member = {member: rank for rank, member in enumerate(members)}
        self.rank = self.ranks_by_member[host.rank]
        self.size = len(members)
        self.settings = host.settings
        self.hierarchy = Hierarchy(self.rank, self.size, self.settings.fan_out)
        self.now = host.clock

    def send(self, rank: int, message: Message, parts: Parts = ()) -> None:
        self.host.send(self.members[rank], self.name, message, parts)
