"""What must hold across ranks."""

from polars_spmd.collectives.protocol.failure import Failure
from polars_spmd.collectives.protocol.ids import IdPath
from tests.collectives.protocol.simulation.network import require


class Ledger:
    def __init__(self, max_running_queries: int) -> None:
        self._max_running_queries = max_running_queries
        self._outcomes: dict[tuple[int, str, IdPath], Failure | None] = {}
        self._users: dict[tuple[str, IdPath], set[int]] = {}
        # Ranks learn of an abandoned communicator or a lost rank at different points.
        self.abandoned: set[str] = set()
        self.has_lost_a_rank = False

    def took(self, uid: int, channel: str, key: IdPath) -> None:
        self._users.setdefault((channel, key), set()).add(uid)

    def ended(
        self, uid: int, channel: str, key: IdPath, outcome: Failure | None, must_fail: bool | None
    ) -> None:
        """`must_fail` is `None` where timing decides."""
        if must_fail:
            require(outcome is not None, f"operation {uid} succeeded despite its fault")
        if self.has_lost_a_rank:
            return
        if must_fail is False:
            require(outcome is None, f"operation {uid} failed without a fault: {outcome}")
        if channel not in self.abandoned:
            first = self._outcomes.setdefault((uid, channel, key), outcome)
            require(first == outcome, f"operation {uid} ended as both {first} and {outcome}")

    def running(self, queries: int) -> None:
        require(
            queries <= self._max_running_queries, f"{queries} queries of one priority run at once"
        )

    def check_ids(self) -> None:
        for (channel, key), uids in self._users.items():
            require(len(uids) == 1, f"the ID {channel}{key} was used by operations {uids}")
