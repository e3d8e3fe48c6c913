"""The `Backend` whose workers are processes that the driver starts, here or through a launcher."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, ClassVar, Protocol

from polars_spmd.common.errors import RankLostError, SPMDError
from polars_spmd.engine.base.affinity import is_inside_query
from polars_spmd.engine.base.handles import settle
from polars_spmd.engine.base.options import CLOSED
from polars_spmd.engine.launcher.reports import describe_deaths
from polars_spmd.engine.process import children
from polars_spmd.engine.process.client import Arrivals, RemoteCall, WorkerClient, WorkerProcess
from polars_spmd.engine.process.state import ProcessState
from polars_spmd.engine.remote.backend import Backend, WorkerHost

# Seconds between the end of a worker's connection and that of its process.
_STATUS_PATIENCE = 1.0


class Starter(Protocol):
    """Starts the workers of one engine."""

    is_local: bool

    def start(self, rank: int) -> WorkerProcess: ...

    def close(self) -> None: ...


class ProcessBackend(Backend):
    """Each worker has one connection to the driver, for calls, their answers and its output."""

    name = "Process"
    noun = "ranks"
    shutdown_message = "this engine belongs to the process from which this one was forked"
    # In a worker: the address from which it has reached the driver.
    address: ClassVar[str] = "127.0.0.1"

    def __init__(self, starter: Starter) -> None:
        self._starter = starter
        self._arrivals = Arrivals()
        self._clients: set[WorkerClient] = set()
        self._starting, self._is_closed = threading.Lock(), False
        self._pid = os.getpid()

    def start(self, rank: int, earlier: WorkerHost | None) -> WorkerClient:
        """On another thread, so that Ctrl-C cannot leave a process that `close` does not know."""

        def start_here() -> WorkerClient:
            with self._starting:
                if self._is_closed:
                    raise SPMDError(CLOSED)
                client = WorkerClient(self._starter.start(rank), self._arrivals)
                self._clients.add(client)
            return client

        started: Future[WorkerClient] = Future()
        threading.Thread(target=settle, args=(started, start_here), daemon=True).start()
        return started.result()

    def kill(self, worker: WorkerClient) -> None:
        self._clients.discard(worker)
        worker.kill()

    def call(self, worker: WorkerClient, function: Callable[..., Any], *arguments: Any) -> Any:
        return worker.call((function, arguments))

    def wait(self, calls: Sequence[RemoteCall], seconds: float | None) -> Sequence[RemoteCall]:
        return self._arrivals.wait(calls, seconds, shows_output=is_inside_query())

    def result(self, call: RemoteCall, rank: int) -> Any:
        if call.answer is None:
            raise _loss(call.client, rank)
        value, error = call.answer.value()
        if error is not None:
            error.add_note(f"Raised on rank {rank}.")
            raise error
        return value

    def process_state(self) -> ProcessState:
        return ProcessState.current(is_local=self._starter.is_local)

    def delay_remedy(self) -> str:
        if self._starter.is_local:
            return super().delay_remedy()
        return "Check that the hosts can be reached, and can reach this one; or raise start_timeout"

    def is_shut_down(self) -> bool:
        """In a fork, which has none of the threads and connections."""
        return os.getpid() != self._pid

    def close(self) -> None:
        if self.is_shut_down():
            return
        with self._starting:
            self._is_closed = True
        clients, deadline = [*self._clients], time.monotonic() + children.GRACE
        try:
            for client in clients:
                client.finish()
            for client in clients:
                if client.has_answered:
                    client.process.wait(max(0.0, deadline - time.monotonic()))
        finally:
            for client in clients:
                self.kill(client)
            self._starter.close()
            self._arrivals.show_output()

    @staticmethod
    def own_address() -> str:
        return ProcessBackend.address


def _loss(client: WorkerClient, rank: int) -> BaseException:
    if isinstance(client.error, SPMDError):
        return SPMDError(*client.error.args)
    if client.error is not None:
        return RankLostError(f"rank {rank} was lost, as a message failed with {client.error!r}")
    status, host = client.process.wait(_STATUS_PATIENCE), client.process.host
    if status is None or client.is_killed:
        return RankLostError(f"rank {rank} was lost, as it no longer answered on {host}")
    if status < 0:
        loss = RankLostError(f"rank {rank} was lost on {host} to signal {-status}")
        loss.add_note(describe_deaths(-status, {rank: host}))
        return loss
    if not client.has_answered:
        return SPMDError(
            f"rank {rank} on {host} exited with status {status} as it started; its own message is "
            "on stderr. It needs the driver's Python environment under the same path"
        )
    return RankLostError(f"rank {rank} was lost on {host}, where it exited with status {status}")
