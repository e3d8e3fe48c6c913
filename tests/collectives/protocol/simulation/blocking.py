"""Runs code that blocks, such as a real collective, as a task of the simulation."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from tests.collectives.protocol.simulation.network import Network, Signal, Task

# Real seconds. Only ever reached if the code blocks on something that is not simulated.
_PATIENCE = 30.0

Block = Callable[[Signal | float], None]


class _SimulationOver(BaseException):
    pass


def run_blocking(network: Network, function: Callable[[Block], Any]) -> Task:
    """Returns `function(block)`, which calls `block` with what a task would yield.

    It needs a thread for its stack. That thread and the simulation take turns and never run at
    once, so a seed still fixes everything.
    """
    may_go_on: SimpleQueue[bool] = SimpleQueue()
    reports: SimpleQueue[tuple[str, Any]] = SimpleQueue()

    def block(wanted: Signal | float) -> None:
        reports.put(("blocked", wanted))
        if not may_go_on.get():
            raise _SimulationOver

    def run() -> None:
        try:
            reports.put(("returned", function(block)))
        except BaseException as error:
            reports.put(("raised", error))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    network.cleanup.callback(thread.join, _PATIENCE)
    network.cleanup.callback(may_go_on.put, False)
    while True:
        event, value = reports.get(timeout=_PATIENCE)
        if event == "raised":
            raise value
        if event == "returned":
            return value
        yield value
        may_go_on.put(True)
