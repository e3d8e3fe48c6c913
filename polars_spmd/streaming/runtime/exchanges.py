"""The exchanges of a plan, numbered before it runs."""

import enum
from dataclasses import dataclass, replace


class Kind(enum.Enum):
    """The communication pattern of an exchange, as `explain` names it."""

    ALL_GATHER = "all-gather"
    GATHER = "gather"
    SHUFFLE = "shuffle"
    RANGE_SHUFFLE = "range shuffle"
    SEND = "send"


@dataclass(frozen=True)
class Exchange:
    """`index` completes the operation ID. A run may find that it can skip the exchange."""

    index: int
    kind: Kind
    purpose: str
    # It only informs or refines a strategy, so `explain` gives it a word and not a line.
    is_minor: bool = False


# It comes before the plan is lowered.
STATISTICS = Exchange(0, Kind.ALL_GATHER, "samples of the sources")
# The indexes of two all-gathers that come before a deferred plan is made. No plan has so many.
RESOLUTIONS, OBSERVATIONS = 1 << 30, (1 << 30) + 1
# Between those, if rank 0 has sent a guess: `None`, or the resolutions that replace it.
CORRECTIONS = OBSERVATIONS + 3
# Before and after rank 0 checks that the objects which all ranks have read are unchanged.
INPUTS_READ = Exchange(OBSERVATIONS + 1, Kind.ALL_GATHER, "the end of all reads")
INPUTS_CHECKED = Exchange(OBSERVATIONS + 2, Kind.ALL_GATHER, "changes to the input objects")
# Those of checkpoints are numbered from here.
CHECKPOINTS = 1 << 29


class Exchanges:
    """Numbers exchanges in the order of the plan, which is the same on every rank."""

    def __init__(self, offset: int = 0) -> None:
        self.declared = [STATISTICS]
        self._offset = offset

    def fork(self) -> "Exchanges":
        """One that gives the same numbers as this one will from now on."""
        return Exchanges(self._offset + len(self.declared) - 1)

    def demote(self, first: int, purpose: str) -> None:
        """Make the exchanges from the `first` on minor ones, as they will hardly ever run."""
        self.declared[first:] = [
            replace(each, purpose=purpose, is_minor=True) for each in self.declared[first:]
        ]

    def add(self, kind: Kind, purpose: str) -> Exchange:
        self.declared.append(Exchange(self._offset + len(self.declared), kind, purpose))
        return self.declared[-1]

    def add_minor(self, purpose: str, kind: Kind = Kind.ALL_GATHER) -> Exchange:
        index = self._offset + len(self.declared)
        self.declared.append(Exchange(index, kind, purpose, is_minor=True))
        return self.declared[-1]
