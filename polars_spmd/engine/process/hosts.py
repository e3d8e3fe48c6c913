"""Starts workers on other hosts. MPI's launcher starts a keeper for each rank, which calls back."""

import itertools
import os
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from polars_spmd.collectives.bootstrap.addresses import address_towards
from polars_spmd.common.errors import SPMDError
from polars_spmd.engine.launcher.mpiexec import find_launcher
from polars_spmd.engine.launcher.placement import Placement
from polars_spmd.engine.process import children, main
from polars_spmd.engine.process.listener import DriverListener
from polars_spmd.engine.process.local import import_path, worker_environment
from polars_spmd.engine.process.streams import ByteStream
from polars_spmd.engine.process.variables import is_for_a_launcher

_SECONDS_BETWEEN_CHECKS = 0.1


class LauncherStarter:
    """If a keeper is lost, as with its host, the launcher is run again for all ranks."""

    is_local = False

    def __init__(
        self, placement: Placement, threads: int | None, address: str | None, ports: range | None
    ) -> None:
        self._placement = placement
        launcher = find_launcher()
        self._launch = launcher.command(
            placement.ranks, hosts=placement.hosts, variables=[main.SETTINGS, *_library_paths()]
        )
        self._address, self._ports = address or address_towards(placement.hosts), ports
        self._environment, self._import_path = worker_environment(is_local=False), import_path()
        if threads is not None:
            self._environment |= dict.fromkeys(children.THREAD_VARIABLES, str(threads))
        self._job: _KeeperJob | None = None

    def start(self, rank: int) -> "RemoteWorker":
        if self._job is None or self._job.is_broken:
            self.close()
            self._job = _KeeperJob(self._launch, self._placement.ranks, self._address, self._ports)
        return RemoteWorker(self._job, rank, self._environment, self._import_path)

    def close(self) -> None:
        job, self._job = self._job, None
        if job is not None:
            job.close()


@dataclass
class _KeeperConnection:
    stream: ByteStream
    host: str = ""
    cores: int = 0


class _KeeperJob:
    """One run of the launcher. `changed` guards all its state."""

    def __init__(self, launch: list[str], ranks: int, address: str, ports: range | None) -> None:
        from polars_spmd.collectives.bootstrap.tcp_job import open_port

        self.ranks = ranks
        self.changed = threading.Condition()
        self.keepers: dict[int, _KeeperConnection] = {}
        self.workers: dict[int, RemoteWorker] = {}
        self.numbers = itertools.count()
        self.is_broken = False
        self.listener = DriverListener(open_port(address, ports), self._on_connection)
        environment = {k: v for k, v in os.environ.items() if is_for_a_launcher(k)}
        if "SLURM_STEP_ID" in environment:
            # The launcher calls srun, which would wait for the CPUs that this step holds.
            environment.setdefault("SLURM_OVERLAP", "1")
        environment = children.with_settings(environment, **self.listener.contact(is_keeper=True))
        try:
            self._launcher = children.ChildProcess(
                [*launch, *children.command("keeper")], environment
            )
        except BaseException:
            self.listener.close()
            raise

    def wait_for_keepers(self, worker: "RemoteWorker") -> None:
        """Hold `changed`. All are needed, to know how many share each host."""
        while sum(bool(each.cores) for each in self.keepers.values()) < self.ranks:
            if (status := self._launcher.wait(0)) is not None or self.is_broken:
                self.is_broken = True
                raise SPMDError(
                    f"the launcher has ended (status {status}) before all ranks had called the "
                    "driver; it has printed why. Every host needs ssh without a "
                    "password, and this Python environment under the same path. "
                    "`polars-spmd run --hosts ... -m polars_spmd doctor` checks them"
                )
            if worker.is_killed:
                self.is_broken = True
                raise EOFError
            self.changed.wait(_SECONDS_BETWEEN_CHECKS)

    def close(self) -> None:
        with self.changed:
            self.is_broken, has_all = True, len(self.keepers) == self.ranks
            for keeper in self.keepers.values():
                keeper.stream.shut_down()
            self.changed.notify_all()
        self.listener.close()
        if self._launcher.wait(children.GRACE if has_all else 0) is None:
            self._launcher.terminate()
            self._launcher.wait(children.GRACE)
        self._launcher.kill()

    def _on_connection(self, stream: ByteStream, number: int, is_keeper: bool) -> bool:
        with self.changed:
            self.changed.notify_all()
            if not is_keeper:
                worker = self.workers.get(number)
                if worker is None or worker.stream is not None:
                    return False
                worker.stream = stream
                return True
            if self.is_broken or number >= self.ranks or number in self.keepers:
                return False
            keeper = self.keepers[number] = _KeeperConnection(stream)
        self._serve(number, keeper)
        return False

    def _serve(self, rank: int, keeper: _KeeperConnection) -> None:
        with suppress(OSError, EOFError):
            report = keeper.stream.receive()
            with self.changed:
                keeper.host, keeper.cores = report
                self.changed.notify_all()
            while True:
                number, status = keeper.stream.receive()
                with self.changed:
                    if worker := self.workers.pop(number, None):
                        worker.end(status)
        with self.changed:
            self.is_broken = True
            for worker in self.workers.values():
                if worker.rank == rank:
                    worker.end(None)
            self.changed.notify_all()


class RemoteWorker:
    """A child of its rank's keeper, which calls the driver by itself."""

    def __init__(
        self, job: _KeeperJob, rank: int, environment: dict[str, str], path: list[str]
    ) -> None:
        self.rank, self.host = rank, "its host"
        self.stream: ByteStream | None = None
        self.is_killed = self._has_ended = False
        self._job, self._number = job, next(job.numbers)
        self._status: int | None = None
        driver = job.listener.contact(is_keeper=False)
        self._environment = children.with_settings(
            environment, driver=driver, number=self._number, import_path=path
        )

    def connect(self) -> ByteStream:
        job = self._job
        with job.changed:
            job.wait_for_keepers(self)
            keeper = job.keepers[self.rank]
            self.host = keeper.host
            sharing = Counter(each.host for each in job.keepers.values())[keeper.host]
            environment = children.with_threads(self._environment, max(1, keeper.cores // sharing))
            if not self.is_killed:
                job.workers[self._number] = self
                self._tell_keeper({"command": children.command("worker"), "env": environment})
            job.changed.wait_for(lambda: self.stream or self._has_ended or self.is_killed)
            if self.stream is None:
                raise EOFError
            return self.stream

    def end(self, status: int | None) -> None:
        """Hold `changed`. Without a status, its keeper was lost."""
        self._status, self._has_ended = status, True
        if status != 0 and self.stream is not None:
            self.stream.shut_down()
        self._job.changed.notify_all()

    def wait(self, seconds: float) -> int | None:
        with self._job.changed:
            self._job.changed.wait_for(lambda: self._has_ended or self.is_killed, seconds)
            return self._status

    def kill(self) -> None:
        with self._job.changed:
            self.is_killed = True
            if self.rank in self._job.keepers:
                self._tell_keeper(None)
            self._job.changed.notify_all()

    def _tell_keeper(self, request: object) -> None:
        try:
            self._job.keepers[self.rank].stream.send((self._number, request))
        except OSError:
            self._job.is_broken = True
            self.end(None)


def _library_paths() -> list[str]:
    """Python itself may need them to start."""
    return [name for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ]
