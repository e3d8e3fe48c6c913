"""Records which ranks have exited or are lost, as far as this rank knows."""

from dataclasses import dataclass, field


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
