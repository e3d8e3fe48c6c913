"""Starts a remote engine's workers, connects them, and replaces those that are lost."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from polars_spmd.collectives.bootstrap import launch
from polars_spmd.common.errors import CollectiveMismatchError, RankLostError, SPMDError
from polars_spmd.common.logs import logger
from polars_spmd.engine.base.options import CLOSED
from polars_spmd.engine.remote.backend import Backend, WorkerHost, check_running, gather
from polars_spmd.engine.remote.connection import WorkerConnection
from polars_spmd.engine.remote.environment import EnvironmentLock
from polars_spmd.engine.remote.slots import Slots
from polars_spmd.engine.remote.worker import Worker
from polars_spmd.engine.spmd.runner import EngineOptions
from polars_spmd.streaming.executor.checkpoints.ledger import Ledger
from polars_spmd.streaming.executor.checkpoints.options import JobSpec

# Seconds that a worker gets to show that it has survived the loss of another.
_SURVIVOR_PATIENCE = 20.0
# Rounds of replacing workers, if more die meanwhile.
_REPAIRS = 3


@dataclass(frozen=True)
class PoolConfig:
    """How the workers connect, and the options of their `QueryRunner`s."""

    addresses: Sequence[str | None]
    ports: range | None
    start_timeout: float | None
    engine_options: EngineOptions
    directory: str = field(default_factory=os.getcwd)


class WorkerGroup(WorkerConnection):
    """The workers for as long as one communicator connects them. Any loss breaks it."""

    def __init__(self, backend: Backend, workers: Sequence[Any]) -> None:
        super().__init__(backend, workers)
        self.is_broken = False


class WorkerPool:
    """Keeps one live worker for each rank. Any thread may use it."""

    def __init__(self, backend: Backend, config: PoolConfig) -> None:
        self.backend = backend
        self.size = len(config.addresses)
        self._is_closed = False
        self.slots = Slots()
        self.environment_lock = EnvironmentLock()
        # The globals that workers have asked for, by module and name. Later queries bring them.
        self.asked_globals: set[tuple[str, str]] = set()
        self.ledger = Ledger()
        self._config = config
        self._lock = threading.Lock()
        self._workers: list[Any] = [None] * self.size
        self._hosts: list[WorkerHost] = []
        try:
            self._group = self._connect()
        except BaseException:
            self.close()
            raise

    @property
    def workers(self) -> Sequence[Any]:
        return self._group.workers

    @property
    def is_closed(self) -> bool:
        return self._is_closed or self.backend.is_shut_down()

    def group(self) -> WorkerGroup:
        """The current group, after replacing the workers that are known to be lost."""
        with self._lock:
            for repairs_left in reversed(range(_REPAIRS)):
                self.check_open()
                if not self._group.is_broken:
                    break
                try:
                    self._group = self._connect()
                except RankLostError:
                    if not repairs_left:
                        raise
            return self._group

    def break_up(self, group: WorkerGroup) -> None:
        """After a loss. On return, all the group's pending calls are about to end."""
        if group.is_broken:
            return
        with self._lock:
            if not group.is_broken and not self.is_closed:
                group.is_broken = True
                self._disconnect(group)

    def notify(self, group: WorkerGroup, method: Callable[..., None], *arguments: Any) -> None:
        """Call a method of all the group's workers, unless they are gone, and do not wait."""
        if not self.is_closed:
            group.call_all(method, *arguments)

    def check_open(self) -> None:
        if self._is_closed:
            raise SPMDError(CLOSED)
        check_running(self.backend)

    @property
    def job(self) -> JobSpec | None:
        spec = self._config.engine_options.checkpoints
        return spec if isinstance(spec, JobSpec) else None

    def finish_job(self) -> None:
        """Have rank 0 remove the job's checkpoints, since the driver need not see them."""
        if self.job is None or self.is_closed:
            return
        try:
            gather(self.backend, [self.backend.call(self.group().workers[0], Worker.finish_job)])
        except SPMDError as error:
            logger.warning("the job is done, but its checkpoints could not be removed: %s", error)

    def close(self) -> None:
        self._is_closed = True
        try:
            self.backend.close()
        finally:
            for rank in range(self.size):
                self._kill(rank)

    def _kill(self, rank: int) -> None:
        worker, self._workers[rank] = self._workers[rank], None
        if worker is not None and not self.backend.is_shut_down():
            self.backend.kill(worker)

    def _disconnect(self, group: WorkerGroup) -> None:
        for rank, has_left in enumerate(group.close(_SURVIVOR_PATIENCE)):
            if not has_left:  # Dead, or frozen.
                logger.warning("rank %d is lost, and will be replaced", rank)
                self._kill(rank)

    def _connect(self) -> WorkerGroup:
        backend, config = self.backend, self._config
        for rank, worker in enumerate(self._workers):
            if worker is None:
                earlier = self._hosts[rank] if self._hosts else None
                self._workers[rank] = backend.start(rank, earlier)
        group = WorkerGroup(backend, self._workers)
        try:
            self._hosts = self._wait_for_start(group)
            _compare_versions(self._hosts)
            group.open(config.addresses, config.ports, config.start_timeout)
            common = group.id, config.directory, config.engine_options
            starts = [
                backend.call(worker, Worker.start, *common, max(1, int(cores)))
                for worker, cores in zip(self._workers, backend.cores(self._hosts), strict=True)
            ]
            gather(backend, starts, lambda _: self.check_open())
        except BaseException:
            if self._hosts and not self.is_closed:
                self._disconnect(group)
            raise
        return group

    def _wait_for_start(self, group: WorkerGroup) -> list[WorkerHost]:
        backend, start, patience = self.backend, time.monotonic(), self._config.start_timeout

        def check(late: list[int]) -> None:
            self.check_open()
            if patience is not None and time.monotonic() - start > patience:
                remedy = backend.delay_remedy()
                for rank in late:
                    self._kill(rank)
                raise SPMDError(
                    f"the engine has not started the ranks {late} in {patience:g} s. {remedy}"
                )

        return gather(backend, group.call_all(Worker.host), check)


def _compare_versions(hosts: Sequence[WorkerHost]) -> None:
    """The driver writes the plans that the workers read."""
    for rank, host in enumerate(hosts):
        if host.versions != launch._versions():
            raise CollectiveMismatchError(
                "the driver and its workers must run the same versions and Polars runtime, "
                f"but the driver has {launch._versions()} and rank {rank} has {host.versions}"
            )
