"""The driver's side of connecting workers to each other."""

import secrets
import time
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.common.errors import CollectiveTimeoutError
from polars_spmd.engine.remote import membership
from polars_spmd.engine.remote.backend import Backend, gather, reporting_shutdown, succeeded

Address = str | Sequence[str] | None

# Seconds. Connecting takes milliseconds, and loading torch a few seconds.
_CONNECT_PATIENCE = 120.0
# A busy worker leaves when it takes the call, and is not waited for beyond this.
_LEAVE_PATIENCE = 10.0


def addresses_of(address: Address, ports: range | None, ranks: int) -> list[str | None]:
    """Checks both arguments."""
    if ports is not None and not isinstance(ports, range):
        raise TypeError(f"ports must be a range, such as range(5000, 5100), not {ports!r}")
    if address is None or isinstance(address, str):
        return [address] * ranks
    if not isinstance(address, Sequence) or len(address) != ranks:
        raise ValueError(f"address must be text, or a list of {ranks} texts, not {address!r}")
    return list(address)


class WorkerConnection:
    """One TCP communicator over the workers, in rank order. `group` is a user's name for it."""

    def __init__(self, backend: Backend, workers: Sequence[Any], group: str | None = None) -> None:
        self.workers = tuple(workers)
        self.id = f"{group or backend.name.lower()}-{uuid.uuid4().hex[:12]}"
        self._backend = backend
        self._group = group

    def open(
        self,
        addresses: Sequence[str | None],
        ports: range | None,
        timeout: float | None,
        prepare: Callable[[Communicator, str], None] | None = None,
    ) -> None:
        """`timeout` is the communicator's, and also limits the wait for a busy worker."""
        backend, secret = self._backend, secrets.token_bytes(32)
        request = membership.JoinRequest(self.id, self._group, secret, timeout, prepare)
        check = _deadline(timeout, "has not answered: it is busy, or waits for resources")
        listening = []
        try:
            with reporting_shutdown(backend):
                for worker, given in zip(self.workers, addresses, strict=True):
                    where = backend.own_address if given is None else given
                    listening.append(backend.call(worker, membership.listen, self.id, where, ports))
                contacts = gather(backend, listening, check)
                ranks = enumerate(self.workers)
                joining = [backend.call(w, membership.join, request, r, contacts) for r, w in ranks]
                gather(backend, joining, check)
                self._wait_until_joined(check)
        except BaseException:
            if not backend.is_shut_down():
                has_port = succeeded(backend, listening, 0)
                leaving = compress(self.call_all(membership.leave, self.id), has_port)
                succeeded(backend, [*leaving], _LEAVE_PATIENCE)
            raise

    def _wait_until_joined(self, check: Callable[[list[int]], None]) -> None:
        check_network = _deadline(
            _CONNECT_PATIENCE, "cannot reach the others; give an address and ports that it can"
        )
        ask = partial(self.call_all, membership.has_joined, self.id)
        while not all(done := gather(self._backend, ask(), check)):
            check_network([rank for rank, is_done in enumerate(done) if not is_done])

    def close(self, patience: float = _LEAVE_PATIENCE) -> list[bool]:
        """Which workers have left in that time. Any of them may be dead."""
        return succeeded(self._backend, self.call_all(membership.leave, self.id), patience)

    def call_all(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """The pending calls, in rank order."""
        return [self._backend.call(worker, function, *arguments) for worker in self.workers]


def _deadline(seconds: float | None, cause: str) -> Callable[[list[int]], None]:
    start = time.monotonic()

    def check(late: list[int]) -> None:
        if seconds is not None and time.monotonic() - start > seconds:
            raise CollectiveTimeoutError(f"after {seconds:g} s, rank {late[0]} {cause}")

    return check
