"""What a job remembers across its queries. With a driver it lives there, and outlasts any rank."""

import threading
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from polars_spmd.common.logs import log_for


class Ordinals(NamedTuple):
    """How often the job has met each part of a query before it."""

    of_names: list[int]
    # For all targets that the job has written: how many earlier queries have.
    writes: dict[str, int]
    # Hashes of the encryption keys of the job's queries so far.
    secrets: frozenset[bytes]
    # Whether the query runs again after a lost rank.
    is_rerun: bool = False


class Ledger:
    """A query that a program runs twice is two queries, so each is known by its ordinal too."""

    # Whether any query has raised.
    has_failure = False

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._names: Counter[str] = Counter()
        self._writes: Counter[str] = Counter()
        self._secrets: set[bytes] = set()

    def count(
        self, names: Sequence[str], targets: str | None, secrets: Collection[bytes]
    ) -> Ordinals:
        with self._lock:
            ordinals, writes = [], dict(self._writes)
            for name in names:
                ordinals.append(self._names[name])
                self._names[name] += 1
            self._writes.update(filter(None, [targets]))
            self._secrets.update(secrets)
            return Ordinals(ordinals, writes, frozenset(self._secrets))

    def log(self, level: int, text: str, rank: int, query: str | None) -> None:
        log_for(rank, query).log(level, "%s", text)
