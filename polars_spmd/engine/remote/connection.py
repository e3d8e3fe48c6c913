"""The driver's side of connecting actors to each other."""

import secrets
import time
import uuid
from collections.abc import Callable, Sequence
from itertools import compress, zip_longest
from typing import Any

from polars_spmd.common.errors import CollectiveTimeoutError
from polars_spmd.engine.ray.backend import (
    Actor,
    Ref,
    answered,
    current_session,
    gather,
    naming_shutdown,
)
from polars_spmd.engine.remote import membership

Address = str | Sequence[str] | None

# Seconds. Connecting takes milliseconds, and loading torch a few seconds.
_CONNECT_PATIENCE = 120.0
# A busy actor leaves when its turn comes, and is not waited for beyond this.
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


class Connection:
    """One communicator over the actors, in their order."""

    def __init__(self, actors: Sequence[Actor], group: str | None = None) -> None:
        self.actors = tuple(actors)
        self.id = f"{group or 'ray'}-{uuid.uuid4().hex[:12]}"
        self._group = group
        self._session = current_session()
        self._listening: list[Ref] = []

    def open(
        self,
        addresses: Sequence[str | None],
        ports: range | None,
        timeout: float | None,
        backend: str = "tcp",
    ) -> None:
        """`timeout` is the communicator's, and also limits the wait for a busy actor."""
        invitation = membership.Invitation(
            self.id, self._group, backend, secrets.token_bytes(32), timeout
        )
        check = _deadline(timeout, "has not answered: its actor is busy, or waits for resources")
        try:
            with naming_shutdown(self._session):
                for actor, address in zip(self.actors, addresses, strict=True):
                    self._listening.append(_call(actor, membership.listen, self.id, address, ports))
                contacts = gather(self._listening, check)
                ranks = enumerate(self.actors)
                joining = [_call(a, membership.join, invitation, r, contacts) for r, a in ranks]
                gather(joining, check)
                self._wait_until_joined(check)
        except BaseException:
            if current_session() == self._session:
                self._leave_after_failure()
            raise

    def _wait_until_joined(self, check: Callable[[list[int]], None]) -> None:
        check_network = _deadline(
            _CONNECT_PATIENCE, "cannot reach the others; give an address and ports that it can"
        )
        while True:
            done = gather([_call(a, membership.has_joined, self.id) for a in self.actors], check)
            if all(done):
                return
            check_network([rank for rank, is_done in enumerate(done) if not is_done])

    def _leave_after_failure(self) -> None:
        has_port = answered(self._listening, 0)
        answered([*compress(self._leave(), has_port)], _LEAVE_PATIENCE)

    def close(self, patience: float = _LEAVE_PATIENCE) -> list[bool]:
        """Which actors have left in that time. Any of them may be dead."""
        return answered(self._leave(), patience)

    def _leave(self) -> list[Ref]:
        # As an argument, the call that made the actor listen cannot be overtaken.
        pairs = zip_longest(self.actors, self._listening)
        return [_call(actor, membership.leave, self.id, listening) for actor, listening in pairs]


def _call(actor: Actor, function: Callable[..., Any], *arguments: Any) -> Ref:
    """Every actor has this method, whatever its class."""
    return actor.__ray_call__.remote(function, *arguments)


def _deadline(seconds: float | None, cause: str) -> Callable[[list[int]], None]:
    start = time.monotonic()

    def check(late: list[int]) -> None:
        if seconds is not None and time.monotonic() - start > seconds:
            raise CollectiveTimeoutError(f"after {seconds:g} s, rank {late[0]} {cause}")

    return check
