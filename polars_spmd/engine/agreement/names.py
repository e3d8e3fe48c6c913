"""Fails queries that ranks could mistake for each other, since they share a name."""

import threading
from typing import NamedTuple

from polars_spmd.collectives.api.query_scope import QueryScope
from polars_spmd.collectives.progress.endpoint import Caller
from polars_spmd.common.errors import ScopeError


class NamedQuery(NamedTuple):
    """An unfinished query that ranks match by its name."""

    scope: QueryScope
    caller: Caller
    # Equal for queries that can change places; `None` if it can with no other.
    fingerprint: str | None


class NamesInUse:
    """Two callers may be counted in another order on each rank, and then their queries are paired.

    If their signatures differ, the ranks find out. This is for those that look alike.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: dict[tuple[str, str], NamedQuery] = {}

    def add(self, query: NamedQuery, digest: str, title: str) -> None:
        with self._lock:
            key = query.scope.series, digest
            other, self._latest[key] = self._latest.get(key, query), query
        is_twin = query.fingerprint is not None and query.fingerprint == other.fingerprint
        if other.caller != query.caller and not is_twin:
            for each in (other, query):
                each.scope.fail(
                    ScopeError(
                        f"{title} was started on two threads or tasks at once, and ranks could "
                        "mistake one for the other; give such queries different names"
                    )
                )

    def remove(self, scope: QueryScope, digest: str) -> None:
        with self._lock:
            if (latest := self._latest.get((scope.series, digest))) and latest.scope is scope:
                del self._latest[scope.series, digest]
