"""Records which ranks have left, and spreads exit notices without a message for each pair."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from polars_spmd.collectives.protocol.link import Hierarchy, NodeServices
from polars_spmd.collectives.protocol.messages import ExitNotice, MergedExitNotice

# Seconds in which a neighbour is sent no more news, unless that is the last.
_PAUSE = 0.1


@dataclass(slots=True)
class GroupMembership:
    """The ranks that have left for good. Nothing is sent to a lost one, or accepted from it."""

    # Each with words that continue "rank 2".
    lost: dict[int, str] = field(default_factory=dict)
    # The lost ranks that are not known to be dead, and so could be carrying on without this one.
    suspected: set[int] = field(default_factory=set)
    # Ranks whose program has ended. They still answer, unless they have hung up as well.
    exited: set[int] = field(default_factory=set)
    hung_up: set[int] = field(default_factory=set)

    def is_gone(self, rank: int) -> bool:
        return rank in self.lost or rank in self.hung_up

    def why_out(self, rank: int) -> str | None:
        """Why `rank` will start nothing more; `None` if it still can."""
        return self.lost.get(rank, "has exited" if rank in self.exited else None)


@dataclass(slots=True)
class _Neighbour:
    # How many ranks, of those that it hears about through this one, are still in.
    ranks_to_exit: int
    unsent: list[int] = field(default_factory=list)
    next_news: float = -math.inf


class ExitNotifier:
    """Spreads exit notices along the hierarchy, and merges them on the way."""

    def __init__(self, node: NodeServices, size: int) -> None:
        self._node = node
        self._size = size
        hierarchy = Hierarchy(node.rank, size, node.settings.fan_out)
        self._is_direct = hierarchy.is_flat
        self._has_exited = False
        self._neighbours = {each.start: _Neighbour(size - len(each)) for each in hierarchy.branches}
        if hierarchy.parent is not None:
            self._neighbours[hierarchy.parent] = _Neighbour(len(hierarchy.span))

    def announce_exit(self) -> None:
        self._has_exited = True
        rank = self._node.rank
        if not self._is_direct:
            self.pass_on(rank, [rank])
        for each in range(self._size) if self._is_direct else [rank]:
            self._node.send(each, "", ExitNotice())

    def bypass_hierarchy(self) -> None:
        """A rank that relays may be gone, so this one tells all others itself, if need be again."""
        if not self._is_direct:
            self._is_direct = True
            if self._has_exited:
                self.announce_exit()

    def pass_on(self, source: int, ranks: Sequence[int]) -> None:
        for rank, neighbour in self._neighbours.items():
            if rank != source:
                neighbour.unsent += ranks
                neighbour.ranks_to_exit -= len(ranks)
        self.tick(self._node.clock())

    def tick(self, now: float) -> None:
        for rank, neighbour in self._neighbours.items():
            if neighbour.unsent and (now >= neighbour.next_news or not neighbour.ranks_to_exit):
                self._node.send(rank, "", MergedExitNotice(neighbour.unsent))
                neighbour.unsent, neighbour.next_news = [], now + _PAUSE
