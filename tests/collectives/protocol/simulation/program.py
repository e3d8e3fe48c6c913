"""Random programs. All ranks run the same one; a fault names the ranks that stray from it."""

import random
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count

from tests.engine.agreement.pairs import PAIRS


class Fault(Enum):
    NONE = auto()
    BEFORE_ENTERING = auto()
    WHILE_RUNNING = auto()
    OTHER_KIND = auto()
    OTHER_DIGEST = auto()
    SCOPE_INSTEAD = auto()
    LATE = auto()
    # That of a lease, between its entry and its use:
    INTERRUPTED = auto()
    # Those of a block:
    RAISE = auto()
    LEAVE_EARLY = auto()
    ABANDON = auto()


@dataclass
class Operation:
    uid: int
    is_query: bool
    # For each exchange, the sizes of the parcels that every rank sends to every other.
    exchanges: list[list[int]]
    in_background: bool = False
    fingerprint: str | None = None
    # In place of exchanges: "alltoall" or "scatter", and the root of the latter.
    collective: str | None = None
    root: int | None = None
    fault: Fault = Fault.NONE
    culprits: tuple[int, ...] = ()


@dataclass
class Send:
    uid: int
    source: int
    destination: int
    sizes: list[int]


@dataclass
class Question:
    """One rank asks all others, whatever their programs are doing."""

    uid: int
    asker: int


@dataclass
class Block:
    """The body of a scope or of a communicator. Its fault strikes before step `fault_at`."""

    steps: list["Step"]
    name: str | None = None
    catches_errors: bool = True
    fault: Fault = Fault.NONE
    culprits: tuple[int, ...] = ()
    fault_at: int = 0


@dataclass
class Lease:
    """Holds `count` IDs for `seconds`. Its faults are an operation's, and strike alike."""

    uid: int
    count: int
    seconds: float
    in_background: bool
    fault: Fault = Fault.NONE
    culprits: tuple[int, ...] = ()


@dataclass
class Concurrent:
    """Named scopes, self-describing queries and operations with reserved IDs, each on a thread."""

    tasks: list[Block | Operation]


@dataclass
class Pair:
    """Two queries that differ in one thing, each on a thread, so that either may start first."""

    difference: str
    queries: tuple[Operation, Operation]


@dataclass
class Split:
    uid: int
    groups: list[list[int]] = field(default_factory=list)
    bodies: list[Block] = field(default_factory=list)


Step = Operation | Lease | Send | Question | Block | Concurrent | Pair | Split


class Generator:
    def __init__(self, rng: random.Random, with_faults: bool) -> None:
        self._rng = rng
        self._fault_rate = rng.choice([0.0, 0.1, 0.3]) if with_faults else 0.0
        self._lease_rate = rng.choice([0.0, 0.0, 0.1, 0.4])
        self._uids = count()

    def program(self, size: int) -> Block:
        return Block([self._step(size, 0) for _ in range(self._rng.randint(2, 6))])

    def _step(self, size: int, depth: int) -> Step:
        rng = self._rng
        if rng.random() < self._lease_rate:
            return self._lease(size)
        if rng.random() < 0.1:
            return self._pair()
        roll = rng.random() * (1.0 if depth < 3 else 0.6)
        if roll < 0.45:
            return self._operation(size, may_swap_for_scope=True)
        if roll < 0.47:
            return Question(next(self._uids), rng.randrange(size))
        if roll < 0.6:
            sizes = self._sizes() or [0]
            return Send(next(self._uids), rng.randrange(size), rng.randrange(size), sizes)
        if roll < 0.75:
            return self._scope(size, depth, rng.choice([None, None, "a", "b"]))
        if roll < 0.92:
            return self._concurrent(size, depth)
        return self._split(size, depth)

    def _operation(self, size: int, may_swap_for_scope: bool = False) -> Operation:
        rng = self._rng
        is_query = rng.random() < 0.6
        exchanges = [self._sizes() for _ in range(rng.randint(0, 2 if is_query else 1))]
        operation = Operation(next(self._uids), is_query, exchanges)
        operation.in_background = is_query and rng.random() < 0.4
        if not is_query and rng.random() < 0.4:
            operation.exchanges = []
            operation.collective = rng.choice(["alltoall", "scatter"])
            operation.root = rng.randrange(size) if operation.collective == "scatter" else None
        if rng.random() < self._fault_rate:
            faults = [Fault.BEFORE_ENTERING, Fault.LATE]
            if is_query or exchanges or operation.collective:
                faults += [Fault.WHILE_RUNNING] * 2
            if size > 1:
                faults += [Fault.OTHER_KIND, Fault.OTHER_DIGEST]
                faults += [Fault.SCOPE_INSTEAD] * may_swap_for_scope
            operation.fault = rng.choice(faults)
            operation.culprits = self._culprits(size)
        return operation

    def _lease(self, size: int) -> Lease:
        rng = self._rng
        count, seconds = rng.choice([1, 2, 3, 5]), rng.choice([0.0, 0.05, 0.5])
        lease = Lease(next(self._uids), count, seconds, in_background=rng.random() < 0.7)
        if rng.random() < self._fault_rate:
            faults = [Fault.BEFORE_ENTERING, Fault.INTERRUPTED, Fault.WHILE_RUNNING, Fault.LATE]
            lease.fault = rng.choice(faults + [Fault.OTHER_KIND] * (size > 1))
            lease.culprits = self._culprits(size)
        return lease

    def _scope(self, size: int, depth: int, name: str | None) -> Block:
        block = self._block(size, depth, [Fault.RAISE, Fault.LEAVE_EARLY])
        block.name = name
        block.catches_errors = self._rng.random() >= self._fault_rate * 2
        return block

    def _block(self, size: int, depth: int, faults: list[Fault]) -> Block:
        rng = self._rng
        block = Block([self._step(size, depth + 1) for _ in range(rng.randint(1, 3))])
        if rng.random() < self._fault_rate * 1.5:
            block.fault = rng.choice(faults)
            block.culprits = self._culprits(size)
            block.fault_at = rng.randint(0, len(block.steps))
        return block

    def _concurrent(self, size: int, depth: int) -> Concurrent:
        rng = self._rng
        tasks: list[Block | Operation] = []
        for name in rng.sample("abcde", rng.randint(2, 4)):
            if rng.random() < 0.4:
                tasks.append(self._scope(size, depth + 1, name))
                continue
            operation = self._operation(size)
            operation.in_background = False
            if operation.is_query:
                operation.fingerprint = f"query:{operation.uid}"
            # Equal queries may swap places between ranks.
            tasks += [operation] * (rng.randint(1, 2) if operation.is_query else 1)
        return Concurrent(tasks)

    def _pair(self) -> Pair:
        exchanges = [self._sizes()]
        first, second = (Operation(next(self._uids), True, exchanges) for _ in range(2))
        return Pair(self._rng.choice([*PAIRS]), (first, second))

    def _split(self, size: int, depth: int) -> Split:
        ranks = self._rng.sample(range(size), size)
        cut = self._rng.randint(1, size)
        split = Split(next(self._uids))
        for group in filter(None, (ranks[:cut], ranks[cut:])):
            split.groups.append(group)
            split.bodies.append(self._block(len(group), depth, [Fault.ABANDON, Fault.LEAVE_EARLY]))
        return split

    def _sizes(self) -> list[int]:
        return [self._rng.choice([0, 10, 60, 300]) for _ in range(self._rng.randint(0, 2))]

    def _culprits(self, size: int) -> tuple[int, ...]:
        """One or two ranks; not all of several, so that straying is a mismatch."""
        return tuple(self._rng.sample(range(size), self._rng.randint(1, max(1, min(2, size - 1)))))
