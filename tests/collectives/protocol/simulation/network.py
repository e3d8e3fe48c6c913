"""Virtual time, tasks, and a network that delays packets but keeps each pair's in order."""

import heapq
import random
from collections.abc import Callable, Generator
from contextlib import ExitStack
from itertools import count
from typing import Any

from polars_spmd.collectives.protocol import messages
from polars_spmd.collectives.protocol.config import ProtocolConfig
from polars_spmd.collectives.protocol.node import Node

TICK = 0.02


class Violation(AssertionError):
    """The protocol broke a promise."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Violation(complaint)


class Signal:
    """Happens once. A task yields it to wait for that."""

    def __init__(self) -> None:
        self.is_set = False
        self.waiters: list[Callable[[], None]] = []

    def set(self) -> None:
        self.is_set = True
        while self.waiters:
            self.waiters.pop()()


# Stands for a thread. It yields the signal that it waits for, or the seconds that it computes.
Task = Generator[Signal | float, None, Any]


class Network:
    def __init__(
        self,
        rng: random.Random,
        size: int,
        settings: ProtocolConfig,
        trace: Callable[[str], None] | None,
    ) -> None:
        self.rng = rng
        self.now = 0.0
        self.frozen: int | None = None
        # Frees what tasks hold that never end, as on a frozen rank or after a violation.
        self.cleanup = ExitStack()
        self._settings = settings
        self._trace = trace
        self._events: list[tuple[float, int, int, Callable[[], None]]] = []
        self._order = count()
        # Some pairs are much slower than others, so that packets overtake each other.
        pairs = [(source, target) for source in range(size) for target in range(size)]
        self._slowness = {pair: rng.choice([0.001, 0.001, 0.01, 0.06]) for pair in pairs}
        self._last_arrival = dict.fromkeys(pairs, 0.0)
        self.nodes = [self._node(rank, size) for rank in range(size)]

    def spawn(self, rank: int, task: Task) -> Signal:
        ended = Signal()

        def resume() -> None:
            wanted = next(task, None)
            if wanted is None:
                ended.set()
            elif not isinstance(wanted, Signal):
                self.after(wanted, rank, resume)
            elif wanted.is_set:
                self.after(0.0, rank, resume)
            else:
                wanted.waiters.append(lambda: self.after(self.pause(), rank, resume))

        self.after(self.pause(), rank, resume)
        return ended

    def pause(self) -> float:
        return self.rng.random() * self.rng.choice([0.0, 0.001, 0.001, 0.05])

    def after(self, delay: float, rank: int, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self.now + delay, next(self._order), rank, action))

    def run_until(self, is_over: Callable[[], bool], limit: float) -> bool:
        deadline = self.now + limit
        while self._events and self.now < deadline and not is_over():
            self.now, _, rank, action = heapq.heappop(self._events)
            if rank != self.frozen:
                action()
                self.nodes[rank].flush()
        return is_over()

    def _node(self, rank: int, size: int) -> Node:
        def tick() -> None:
            node.tick()
            self.after(TICK, rank, tick)

        node = Node(
            rank,
            size,
            self._settings,
            transmit=lambda target, header, parts: self._transmit(rank, target, header, parts),
            clock=lambda: self.now,
            locate=lambda: "in a simulation",
        )
        self.after(self.rng.random() * TICK, rank, tick)
        return node

    def _transmit(self, source: int, target: int, header: bytes, parts: messages.Buffers) -> None:
        payload = b"".join(parts)
        require(len(payload) <= self._settings.max_frame_bytes, "a frame is over the limit")

        def arrive() -> None:
            if self._trace is not None:
                self._trace(f"{self.now:8.4f} {source}->{target} {messages.decode(header)}")
            self.nodes[target].receive(source, header, payload)

        pair = source, target
        arrival = self.now + self.rng.random() * self._slowness[pair]
        arrival = self._last_arrival[pair] = max(arrival, self._last_arrival[pair])
        heapq.heappush(self._events, (arrival, next(self._order), target, arrive))
