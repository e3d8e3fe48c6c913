"""Fails queries that can never match across ranks, because a frame's rows differ in order.

On other threads than the engine's, an order that can change the answer is part of a query's
identity. So ranks whose copies differ in order, as after an eager `group_by`, would time out. The
same holds for the version of a table object.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.collectives.api.requests import answer_questions, ask_others
from polars_spmd.common.errors import ScopeError
from polars_spmd.streaming.dsl import fingerprint
from polars_spmd.streaming.operators.sources import PlainFrame
from polars_spmd.streaming.planner.logical import LogicalPlan

# Seconds for a rank to start the query that has the other order as well.
PATIENCE = 10.0

_TOPIC = "row orders"
_REMEMBERED = 1024


class QueryIdentity(NamedTuple):
    """A digest of a query's plan, and one of the order of its in-memory rows."""

    plan: str
    # Of the in-memory frames whose order can change the answer, and the versions of table objects.
    row_order: str

    @property
    def fingerprint(self) -> str:
        return fingerprint.digest(self.plan + self.row_order)


def row_order_of(plan: LogicalPlan) -> str:
    frames = (each for each in plan.operators if isinstance(each, PlainFrame))
    return "".join(each.row_order for each in frames if each.ordered and not each.bounded)


class _WaitingQuery(NamedTuple):
    identity: QueryIdentity
    fail: Callable[[BaseException], None]
    since: float


class RowOrders:
    """Watches waiting queries, and asks other ranks whether theirs differ only in row order."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._lock = threading.Lock()
        self._waiting: dict[str, _WaitingQuery] = {}
        # So that a rank that asks after this one has given up does not wait on.
        self._refused: deque[QueryIdentity] = deque(maxlen=_REMEMBERED)
        self._timer: threading.Timer | None = None
        waiting, refused = self._waiting, self._refused

        def answer(_question: bytes) -> bytes:
            identities = [each.identity for each in waiting.copy().values()] + [*refused.copy()]
            return msgspec.msgpack.encode({(each.plan, each.row_order) for each in identities})

        answer_questions(comm, _TOPIC, answer)

    def watch(
        self, query: str, identity: QueryIdentity, fail: Callable[[BaseException], None]
    ) -> None:
        if identity.row_order and self._comm.size > 1:
            with self._lock:
                self._waiting[query] = _WaitingQuery(identity, fail, time.monotonic())
                self._start_timer()

    def forget(self, query: str) -> None:
        """Call it when the query has been admitted, or has failed."""
        with self._lock:
            self._waiting.pop(query, None)
            if not self._waiting and self._timer is not None:
                self._timer.cancel()
                self._timer = None

    def _start_timer(self) -> None:
        if self._timer is None and self._waiting:
            self._timer = threading.Timer(PATIENCE / 2, self._check)
            self._timer.daemon = True
            self._timer.start()

    def _check(self) -> None:
        now = time.monotonic()
        late = [each for each in self._waiting.copy().values() if now - each.since >= PATIENCE]
        replies = ask_others(self._comm, _TOPIC, b"", patience=PATIENCE) if late else {}
        for rank, reply in sorted(replies.items()):
            theirs = msgspec.msgpack.decode(reply.payload) if reply.payload else []
            for each in late.copy():
                orders = {order for plan, order in theirs if plan == each.identity.plan}
                if orders and each.identity.row_order not in orders:
                    late.remove(each)
                    self._refused.append(each.identity)
                    each.fail(_other_order(self._comm.rank, rank))
        with self._lock:
            if self._timer is threading.current_thread():
                self._timer = None
                self._start_timer()


def _other_order(rank: int, other: int) -> ScopeError:
    return ScopeError(
        f"ranks {min(rank, other)} and {max(rank, other)} have started queries that differ in the "
        "row order of an in-memory frame or the version of a table object, on other threads or "
        "tasks than the engine's, so they cannot tell whether these are one query or two. Sort "
        "the frame, or run the query inside collective_id_scope(engine.comm, name)"
    )
