"""Leases, which tell whether the job that holds a lock or a staging folder is still alive."""

import functools
import hashlib
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from polars_spmd.common.errors import SPMDError
from polars_spmd.streaming.storage.store import Store

LEASE_SECONDS = 30.0
# How long a scan or sink waits for another job's live commit.
WAIT_SECONDS = 1800.0
_RENEWALS_PER_LEASE = 10

# Raises if the caller no longer wants to wait.
Check = Callable[[], None]

_running: set["LockHolder"] = set()


class LockHolder(NamedTuple):
    """One process at work on one transaction. As text, it names the entries that it makes."""

    token: str
    machine: str
    pid: int
    started: int
    lease_ms: int
    nonce: str

    def __str__(self) -> str:
        return ".".join(map(str, self))

    @classmethod
    def parse(cls, name: str) -> "LockHolder | None":
        """What follows a plus sign tells one holder's entries apart."""
        try:
            token, machine, pid, started, lease_ms, nonce = name.partition("+")[0].split(".")
            return cls(token, machine, int(pid), int(started), int(lease_ms), nonce)
        except ValueError:
            return None

    @property
    def is_running(self) -> bool | None:
        """`None` for a process that cannot be seen from here."""
        if self.machine != _machine(os.getpid()):
            return None
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
        try:
            is_same = _start_time(self.pid) == self.started
        except OSError:
            return None
        return is_same and (self.pid != os.getpid() or self in _running)

    def expired(self) -> "LockHolder":
        """The name under which anyone may take over its entries at once."""
        return self._replace(lease_ms=0)


class LockLease:
    """Keeps one holder's entries fresh, from a thread of its own, until `end`."""

    def __init__(self, token: str | None = None) -> None:
        pid, started = os.getpid(), 0
        with suppress(OSError):
            started = _start_time(pid) or 0
        lease_ms = int(LEASE_SECONDS * 1000)
        self.holder = LockHolder(
            token or _nonce(), _machine(pid), pid, started, lease_ms, _nonce()[:8]
        )
        self._renewals: list[Callable[[], None]] = []
        self._lock = threading.Lock()
        self._has_ended = threading.Event()
        threading.Thread(target=self._renew, name="spmd-lease", daemon=True).start()
        _running.add(self.holder)

    def keep(self, renew: Callable[[], None]) -> None:
        self._renewals.append(renew)

    def drop(self, renew: Callable[[], None]) -> None:
        """Returns once no renewal is under way, which could bring a removed entry back."""
        with self._lock:
            self._renewals = [each for each in self._renewals if each != renew]

    def end(self) -> None:
        self._has_ended.set()
        _running.discard(self.holder)

    def _renew(self) -> None:
        while not self._has_ended.wait(self.holder.lease_ms / 1000 / _RENEWALS_PER_LEASE):
            with self._lock:
                for renew in self._renewals:
                    with suppress(OSError):  # A holder that is fenced out learns it by its work.
                        renew()


class Expiry:
    """Tells whether a lease has run out, without comparing two hosts' clocks.

    A mistake can only fail a job.
    """

    def __init__(self) -> None:
        self._seen: dict[tuple[str, float], float] = {}

    def has_passed(self, store: Store, path: str, holder: LockHolder) -> bool:
        if not holder.lease_ms or holder.is_running is False:
            return True
        if (renewed := store.renewed(path)) is None:
            return True
        lease = holder.lease_ms / 1000
        if time.monotonic() - self._seen.setdefault((path, renewed), time.monotonic()) > lease:
            return True
        with suppress(OSError):
            return time.time() - renewed > lease and store.now(path) - renewed > lease
        return False


def polling(check: Check, place: object) -> Iterator[None]:
    """Yields at once, and then after random pauses, so that colliding jobs fall out of step."""
    deadline, pause = time.monotonic() + WAIT_SECONDS, 0.001
    while time.monotonic() < deadline:
        check()
        yield
        time.sleep(pause * random.SystemRandom().uniform(1, 2))
        pause = min(pause * 1.5, 0.25)
    raise SPMDError(
        f"another job has been committing to {place} for over {WAIT_SECONDS:g} s, and is still "
        "alive. Let it finish or end it, and run this query again"
    )


def _nonce() -> str:
    return uuid.uuid4().hex[:24]


@functools.cache
def _machine(pid: int) -> str:
    """The same for all processes that see each other under the same numbers."""
    with suppress(OSError):
        if os.readlink("/proc/self") == str(pid):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()
            text = f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
            return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
    return _nonce()


def _start_time(pid: int) -> int | None:
    """In ticks since the boot; `None` for a process that has ended and not been waited for."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return None if fields[0] in (b"Z", b"X") else int(fields[19])
