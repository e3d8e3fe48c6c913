"""Notices when two queries that share a fingerprint may have changed places between ranks.

A fingerprint ignores the row order of a plain frame, since that may differ from rank to rank.
So `df.head(1)` and `df.reverse().head(1)` share one, and ranks could start them in opposite orders.
"""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from polars_spmd.collectives.errors import ScopeError
from polars_spmd.streaming.operators.memory import PlainFrame
from polars_spmd.streaming.planner import Plan

_REMEMBERED = 1024


class Sighting(NamedTuple):
    orders: tuple[str, ...]
    # This rank has met the fingerprint with other orders too.
    is_ambiguous: bool


class FrameOrders:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent: OrderedDict[str, Sighting] = OrderedDict()

    def note(self, fingerprint: str | None, plan: Plan) -> Sighting | None:
        """`fingerprint` is `None` for a query that has its ID from its place in the program."""
        frames = (stage.operator for stage in plan.stages)
        orders = tuple(f.row_order for f in frames if isinstance(f, PlainFrame) and f.ordered)
        if fingerprint is None or not orders:
            return None
        with self._lock:
            earlier = self._recent.pop(fingerprint, Sighting(orders, False))
            sighting = Sighting(orders, earlier.is_ambiguous or earlier.orders != orders)
            self._recent[fingerprint] = sighting
            if len(self._recent) > _REMEMBERED:
                self._recent.popitem(last=False)
        return sighting


def refuse_swapped(by_rank: Sequence[Sighting | None]) -> None:
    sightings = [each for each in by_rank if each is not None]
    if any(each.is_ambiguous for each in sightings) and len({s.orders for s in sightings}) > 1:
        raise ScopeError(
            "queries on other threads or tasks than the engine's differ only in the row order of "
            "an in-memory frame, so ranks cannot tell which is which and may have mixed them up; "
            "run each inside collective_id_scope(engine.comm, name) with a name of its own"
        )
