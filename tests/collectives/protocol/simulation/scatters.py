"""The real alltoall and scatter on the simulated network, and a check on what they deliver."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from polars_spmd.collectives.algorithms.scatters import scatter_items
from polars_spmd.collectives.protocol.channel import Channel
from polars_spmd.collectives.protocol.ids import IdPath, Signature
from polars_spmd.collectives.protocol.messages import Weight
from polars_spmd.common.errors import QueryAborted
from tests.collectives.protocol.simulation.actors import Caller, stamp
from tests.collectives.protocol.simulation.blocking import Block, run_blocking
from tests.collectives.protocol.simulation.network import Network, Signal, Task, require
from tests.collectives.protocol.simulation.program import Operation


def scatter(
    network: Network, channel: Channel, key: IdPath, caller: Caller, operation: Operation
) -> Task:
    """The part of the collective that follows its start."""
    rank, ranks = channel.link.rank, range(channel.link.size)
    uid, root = operation.uid, operation.root
    items = [_item(uid, rank, target) for target in ranks] if root in (None, rank) else None

    def call(block: Block) -> list[Any]:
        started = _StartedOperation(network, channel, key, caller, block)
        return scatter_items(started, operation.collective, items, source=root)

    try:
        values = yield from run_blocking(network, call)
    except QueryAborted:
        return
    for source, got in zip(ranks, values, strict=True):
        expected = _item(uid, source, rank) if root in (None, source) else None
        require(
            type(got) is type(expected) and np.array_equal(got, expected),
            f"rank {rank} got the wrong item from rank {source} in {operation.collective} {uid}",
        )


def _item(uid: int, source: int, target: int) -> Any:
    """A pickled value, an array or a frame, which names its operation, sender and receiver."""
    choice = uid + 3 * source + 5 * target
    data = stamp(uid, 0, source, target, 0, [0, 60, 300][choice % 3])
    if choice % 7 == 0:
        return pl.DataFrame({"data": [data]})
    return np.frombuffer(data, np.uint8) if choice % 7 < 3 else data


class _Condition:
    """Needs no lock, as one thread runs at a time. A waiter still wakes only when notified."""

    def __init__(self) -> None:
        self.notified = Signal()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass

    def notify_all(self) -> None:
        notified, self.notified = self.notified, Signal()
        notified.set()


class _StartedOperation:
    """Stands for an `Operation` that has started, and for its progress thread."""

    def __init__(
        self, network: Network, channel: Channel, key: IdPath, caller: Caller, block: Block
    ) -> None:
        self.channel, self.key = channel, key
        self.rank, self.size = channel.link.rank, channel.link.size
        self.progress = self
        self.changed = _Condition()
        self._network, self._ended, self._block = network, caller.ended, block
        caller.ended.waiters.append(self.changed.notify_all)

    @property
    def is_aborted(self) -> bool:
        return self._ended.is_set

    def start(self, signature: Signature, weight: Weight) -> None:
        require(weight is Weight.STREAMING, f"{signature.kind} was entered with another weight")
        self.check()

    def check(self) -> None:
        if self.is_aborted:
            raise QueryAborted("the operation has failed")

    def wait(self, is_ready: Callable[[], bool]) -> None:
        while not (self.is_aborted or is_ready()):
            self._block(self.changed.notified)
        self.check()

    def fail(self, error: BaseException) -> None:
        """No item is faulty, so this is a crash."""
        raise error

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        self._block(self._network.pause())
        function(*arguments)
