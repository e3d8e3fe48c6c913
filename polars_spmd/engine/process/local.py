"""Starts workers on the driver's own host. They need no launcher, and open no port to it."""

import os
import socket
import sys
from collections.abc import Mapping

from polars_spmd.collectives.bootstrap import rank_process
from polars_spmd.engine.host.capacity import usable_cores
from polars_spmd.engine.host.resources import memory_settings
from polars_spmd.engine.process import children
from polars_spmd.engine.process.streams import ByteStream
from polars_spmd.engine.process.variables import is_inherited


def worker_environment(*, is_local: bool) -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if is_inherited(k, is_local=is_local)}
    return {**inherited, **rank_process.shared_hash_seed(), rank_process.WORKER: "1"}


def import_path() -> list[str]:
    """For a worker to find the driver's own copy of this package."""
    return [os.path.abspath(each) for each in sys.path]


class LocalStarter:
    """A replacement gets the environment that the first workers got."""

    is_local = True

    def __init__(self, ranks: int, threads: int | None) -> None:
        environment = worker_environment(is_local=True)
        environment |= memory_settings(ranks, environment)
        if threads is not None:
            environment |= dict.fromkeys(children.THREAD_VARIABLES, str(threads))
        self._environment = children.with_threads(environment, max(1, usable_cores() // ranks))
        self._import_path = import_path()

    def start(self, rank: int) -> "LocalWorker":
        return LocalWorker(self._environment, self._import_path)

    def close(self) -> None:
        pass


class LocalWorker:
    """A child of the driver, on a socket that has no name."""

    def __init__(self, environment: Mapping[str, str], path: list[str]) -> None:
        self.host = socket.gethostname()
        ours, theirs = socket.socketpair()
        self._stream = ByteStream(ours)
        with theirs:
            given = children.with_settings(
                environment, descriptor=theirs.fileno(), import_path=path
            )
            child = children.ChildProcess(children.command("worker"), given, [theirs.fileno()])
        self.wait, self.kill = child.wait, child.kill

    def connect(self) -> ByteStream:
        return self._stream
