"""On a worker: calls the function of `engine.run`, with an engine of its own."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from typing import Any

from polars_spmd.collectives.api.communicator import endpoint_of
from polars_spmd.collectives.bootstrap.launch import abandon
from polars_spmd.collectives.progress.endpoint import Endpoint
from polars_spmd.collectives.protocol.failure import INTERRUPTIONS, capture, rebuild
from polars_spmd.common.errors import QueryCancelledError, SPMDError
from polars_spmd.engine.base.handles import settle
from polars_spmd.engine.spmd.engine import SPMDEngine

# Seconds that a cancelled function gets to notice by itself, and then to end after an interrupt.
_GRACE = 0.5


class RankFunction:
    """One call on one rank. It has a thread of its own, since it may never return."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.thread: threading.Thread | None = None
        self._engine: SPMDEngine | None = None
        # The communicators that the function has made, which end with the call.
        self._derived: list[Endpoint] = []
        self._cancelled: Future[None] = Future()
        self._lock = threading.Lock()

    @property
    def memory_bytes(self) -> int:
        return sum(self._engine._memory_by_query().values()) if self._engine else 0

    def cancel(self) -> None:
        with self._lock:
            if not self._cancelled.done():
                self._cancelled.set_result(None)
                self._stop_collectives()

    def run(self, open_engine: Callable[[], SPMDEngine], call: Callable[[SPMDEngine], Any]) -> Any:
        def work() -> Any:
            try:
                with ExitStack() as stack:
                    stack.push(self._end_derived)
                    engine = self._engine = stack.enter_context(open_engine())
                    endpoint_of(engine.comm).derived = self._derived
                    stack.push(self._leave_derived)
                    if self._cancelled.done():
                        raise QueryCancelledError("the call was cancelled")
                    return call(engine)
            except INTERRUPTIONS:
                raise
            except BaseException as error:
                raise rebuild(capture(error, self._rank), error)  # noqa: B904

        outcome: Future[Any] = Future()
        self.thread = threading.Thread(target=settle, args=(outcome, work), name="run", daemon=True)
        self.thread.start()
        wait([outcome, self._cancelled], return_when=FIRST_COMPLETED)
        if not wait([outcome], _GRACE).done:
            thread, error = ctypes.c_ulong(self.thread.ident or 0), KeyboardInterrupt
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(error))
            wait([outcome], _GRACE)
            raise QueryCancelledError("the call was cancelled")
        return outcome.result()

    def _stop_collectives(self) -> None:
        if self._engine is not None:
            abandon(self._engine.comm, error := QueryCancelledError("the call was cancelled"))
            self._end_derived(None, error, None)

    def _leave_derived(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        """Tells the ranks that wait for this one there, before it waits for them itself."""
        for each in self._derived.copy():
            if not each.tree.root.is_closed:
                each.leave_scope(each.tree.root, error)

    def _end_derived(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        for each in self._derived.copy():
            if each.begin_closing():
                each.abandon(error or SPMDError("this communicator has ended with its run()"))
