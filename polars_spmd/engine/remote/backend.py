"""The interface to whatever starts and calls a remote engine's workers, and waits built on it."""

import io
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, NamedTuple, Protocol

import cloudpickle

from polars_spmd.common.errors import SPMDError

# The backend's own objects. The driver only compares and hashes them.
WorkerHandle = Hashable
PendingCall = Hashable

_SECONDS_BETWEEN_CHECKS = 0.2


class WorkerHost(NamedTuple):
    """Where a worker runs: host name, `Backend.own_node`, usable cores and package versions."""

    name: str
    node: str
    cores: float
    versions: str


class Backend(Protocol):
    """Starts, calls and kills workers. Subclass it to get the defaults.

    A worker is a process of its own that holds one `Worker(type(backend))`, in which Polars has
    not run yet. All have the same `shared_hash_seed()`. Workers connect to each other over TCP,
    so only plans, results and control messages pass through here. Any thread may call any method.
    """

    # For messages: the backend, its workers in the plural, its end, and how to give them a module.
    name: ClassVar[str]
    noun: ClassVar[str] = "workers"
    shutdown_message: ClassVar[str]
    import_remedy: ClassVar[str] = "Install it there."
    # Whether workers run the top level of the user's modules, even if they are sent all they need.
    imports_modules: ClassVar[bool] = False

    @abstractmethod
    def start(self, rank: int, earlier: WorkerHost | None) -> WorkerHandle:
        """Start a worker without waiting for it: if possible, where that rank ran `earlier`."""

    @abstractmethod
    def kill(self, worker: Any) -> None:
        """End a worker at once, even a frozen one. It may be dead already."""

    @abstractmethod
    def call(self, worker: Any, function: Callable[..., Any], *arguments: Any) -> PendingCall:
        """Run `function(the Worker, *arguments)` there, without waiting or raising for a loss.

        Calls may start in any order. `CONCURRENT_CALLS` of them must be able to block at once.
        """

    @abstractmethod
    def wait(self, calls: Sequence[Any], seconds: float | None) -> Sequence[PendingCall]:
        """At least one call that has returned, raised or lost its worker; none after `seconds`."""

    @abstractmethod
    def result(self, call: Any, rank: int) -> Any:
        """The value or error of a call that has ended; `RankLostError` if its worker was lost."""

    def broadcast(self, value: object) -> object:
        """An argument for `call` that arrives as `value`, and is cheap to send to many workers."""
        return value

    def cores(self, hosts: Sequence[WorkerHost]) -> list[float]:
        """How many cores each rank's worker may use."""
        on_host = Counter(host.name for host in hosts)
        return [host.cores / on_host[host.name] for host in hosts]

    def delay_remedy(self) -> str:
        """What to do about workers that have not started in time."""
        return "Use fewer ranks, or raise start_timeout"

    def is_shut_down(self) -> bool:
        """Whether the backend itself has ended, so that no worker may be called or killed."""
        return False

    def process_state(self) -> Callable[[], None] | None:
        """A function for workers to call before a query, to become more like this process."""
        return None

    def close(self) -> None:
        """Let the workers end by themselves. Those that are left are killed next."""
        return

    # The methods below also run inside the workers.

    @staticmethod
    def pickler() -> Any:
        """The class of cloudpickle that suits the user's objects."""
        return cloudpickle.Pickler

    @classmethod
    def dumps(cls, value: object) -> bytes:
        file = io.BytesIO()
        cls.pickler()(file).dump(value)
        return file.getvalue()

    @staticmethod
    @abstractmethod
    def own_address() -> str:
        """The IP address at which the other workers reach this one."""

    @staticmethod
    def own_node() -> str:
        """The backend's name for the place where this worker runs, if it has one."""
        return ""

    @staticmethod
    def own_variables() -> Mapping[str, str]:
        """The environment variables that the user has set for the workers."""
        return {}


def check_running(backend: Backend) -> None:
    if backend.is_shut_down():
        raise SPMDError(backend.shutdown_message)


@contextmanager
def reporting_shutdown(backend: Backend) -> Iterator[None]:
    """A shutdown may raise `SystemExit(0)` in threads that wait, which would end the program."""
    try:
        yield
    except (Exception, SystemExit):
        check_running(backend)
        raise


def gather(
    backend: Backend,
    calls: Sequence[PendingCall],
    check: Callable[[list[int]], None] = lambda _: None,
) -> list[Any]:
    """The results of one call to each rank, or the first error as soon as there is one.

    `check` is given the ranks that have yet to answer, several times a second, and may raise.
    """
    pending = {call: rank for rank, call in enumerate(calls)}
    results = {}
    while pending:
        check_running(backend)
        if not (ended := backend.wait([*pending], _SECONDS_BETWEEN_CHECKS)):
            check([*pending.values()])
        for call in ended:
            results[call] = backend.result(call, pending.pop(call))
    return [results[call] for call in calls]


def succeeded(backend: Backend, calls: Sequence[PendingCall], seconds: float) -> list[bool]:
    """Which of the calls succeed within that time."""
    deadline, successes = time.monotonic() + seconds, [False] * len(calls)
    for rank, call in enumerate(calls):
        if backend.wait([call], max(0.0, deadline - time.monotonic())):
            with suppress(Exception):
                backend.result(call, rank)
                successes[rank] = True
    return successes
