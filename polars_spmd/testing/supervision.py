"""Runs a test's body on one rank, on a thread of its own so that a hang can be reported."""

import asyncio
import contextlib
import inspect
import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from polars_spmd.collectives.api.communicator import Communicator, endpoint_of
from polars_spmd.collectives.api.scopes import collective_id_scope, reserve_op_id
from polars_spmd.collectives.protocol.channel import Channel
from polars_spmd.collectives.protocol.failure import Failure, capture, failure_of
from polars_spmd.collectives.protocol.ids import OpID
from polars_spmd.common.errors import SPMDError
from polars_spmd.testing.engine import spreading_engine
from polars_spmd.testing.outcomes import RankOutcome, outcome_of


@dataclass(frozen=True)
class RankTest:
    """A test function with its arguments, to be run on `ranks` ranks at once."""

    function: Callable[..., Any]
    arguments: dict[str, Any]
    ranks: int
    timeout: float | None
    engine_options: dict[str, Any]


def run_test(
    test: RankTest, control: Communicator
) -> tuple[list[RankOutcome], BaseException | None]:
    """Collective. The outcomes on the first `test.ranks` ranks, and this rank's exception."""
    with collective_id_scope(control), reserve_op_id(control) as split_id:
        run = _TestThread(test, control, split_id)
        try:
            outcomes = control.allgather(run.wait())
        finally:
            # Only now, so that every report shows the hang and not the unwinding from it.
            run.abandon_communicators(failure_of(SPMDError, "the test is over"))
    return outcomes[: test.ranks], run.error


class _TestThread:
    def __init__(self, test: RankTest, control: Communicator, split_id: OpID) -> None:
        self.error: BaseException | None = None
        self._outcome = RankOutcome()
        self._test = test
        self._rank = control.rank
        self._progress = endpoint_of(control).progress
        self._comm_name: str | None = None
        self._has_joined = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(control, split_id), name=f"test-rank-{self._rank}", daemon=True
        )
        self._thread.start()

    def wait(self) -> RankOutcome:
        self._has_joined.wait()
        self._thread.join(self._test.timeout)
        if self._thread.is_alive() and self.error is None:
            return RankOutcome("hung", self._report())
        return self._outcome

    def abandon_communicators(self, failure: Failure) -> None:
        def abandon() -> None:
            for channel in self._channels():
                channel.abandon(failure)

        self._progress.post(abandon)

    def _run(self, control: Communicator, split_id: OpID) -> None:
        with contextlib.suppress(BaseException), self._recording():
            try:
                # On this thread, which thereby owns the new communicator's root scope.
                joined = control.split(0 if self._rank < self._test.ranks else None, op_id=split_id)
            finally:
                self._has_joined.set()
            if joined is None:
                return
            self._comm_name = endpoint_of(joined).name
            # No timeout of its own: the report on a hang says more than that error would.
            comm = Communicator(endpoint_of(joined), None)
            if inspect.iscoroutinefunction(self._test.function):
                asyncio.run(self._call_async(comm))
            else:
                with self._arguments(comm) as arguments:
                    self._test.function(**arguments)

    async def _call_async(self, comm: Communicator) -> None:
        with self._arguments(comm) as arguments:
            await self._test.function(**arguments)

    @contextlib.contextmanager
    def _arguments(self, comm: Communicator) -> Iterator[dict[str, Any]]:
        arguments = dict(self._test.arguments)
        with contextlib.ExitStack() as stack:
            if "spmd_comm" in arguments:
                arguments["spmd_comm"] = comm
            if "spmd_engine" in arguments:
                # Scopes with names, because a coroutine's task does not own the root scope.
                with collective_id_scope(comm, "spmd_engine"):
                    engine = spreading_engine(comm, self._test.engine_options)
                    arguments["spmd_engine"] = stack.enter_context(engine)
            # Leaving the scope tells a rank that waits in one collective too many.
            with collective_id_scope(comm, "test"), self._recording():
                yield arguments

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """Notes an exception before any other rank hears of it, so that the cause comes first."""
        try:
            yield
        except BaseException as error:
            if self.error is None:
                self._outcome = outcome_of(error, self._rank)
                self.error = error
                self.abandon_communicators(capture(error, self._rank))
            raise

    def _channels(self) -> list[Channel]:
        """The test's communicator and all made from it. Only for the progress thread."""
        channels = self._progress.node.channels.items()
        return [each for name, each in channels if f"{name}/".startswith(f"{self._comm_name}/")]

    def _report(self) -> str:
        pending: Future[list[str]] = Future()
        self._progress.post(
            lambda: pending.set_result([text for c in self._channels() for text in c.activities()])
        )
        operations = "".join(f"\n  {text}" for text in pending.result()) or " none"
        return (
            f"has not finished after {self._test.timeout:g} s\n"
            f"Pending operations:{operations}\nStack:\n{self._stack()}"
        )

    def _stack(self) -> str:
        frame = sys._current_frames().get(self._thread.ident or 0)
        entries = traceback.extract_stack(frame) if frame else []
        harness = (threading.__file__, __file__)
        shown = itertools.dropwhile(lambda entry: entry.filename in harness, entries)
        return "".join(traceback.format_list(list(shown))).rstrip()
