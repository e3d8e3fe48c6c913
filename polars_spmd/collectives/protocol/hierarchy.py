"""Arranges a communicator's ranks as a tree, so that none has to talk to all the others."""


class Hierarchy:
    """One rank's place in the tree, whose top is rank 0.

    A rank heads a span of consecutive ranks, and the rest of the span is divided into branches. So
    what ranks report stays in rank order, and neighbours on a host mostly talk among themselves.
    """

    def __init__(self, rank: int, size: int, fan_out: int) -> None:
        self.parent: int | None = None
        self.span = range(size)
        while self.span.start != rank:
            self.parent = self.span.start
            self.span = next(each for each in _divide(self.span[1:], fan_out) if rank in each)
        self.branches = _divide(self.span[1:], fan_out)
        self.children = [branch.start for branch in self.branches]
        # Every other rank is a child of rank 0.
        self.is_flat = size <= fan_out + 1


def _divide(ranks: range, fan_out: int) -> list[range]:
    count = min(fan_out, len(ranks))
    return [ranks[len(ranks) * i // count : len(ranks) * (i + 1) // count] for i in range(count)]
