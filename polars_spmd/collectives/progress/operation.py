"""Lets application threads enter, wait for, and finish one collective operation."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NoReturn, Self

from polars_spmd.collectives.progress.thread import ProgressThread
from polars_spmd.collectives.protocol.channel import Channel
from polars_spmd.collectives.protocol.failure import INTERRUPTIONS, Failure, capture, rebuild
from polars_spmd.collectives.protocol.ids import IdPath, Signature, show
from polars_spmd.collectives.protocol.messages import Enter, Weight
from polars_spmd.common.errors import QueryAborted
from polars_spmd.common.logs import log_for
from polars_spmd.common.text import text_from
from polars_spmd.common.waiting import wait_interruptibly

_MAX_DESCRIPTION = 8 << 20


class Operation:
    """One collective on one rank. Enter it once, then `finish` once, or leave its `with` block.

    A failure is stored once, and from then on every wait raises `QueryAborted`. Only `finish`
    raises the error that the ranks agreed on.
    """

    def __init__(
        self, progress: ProgressThread, channel: Channel, key: IdPath, timeout: float | None
    ) -> None:
        self.progress = progress
        self.channel = channel
        self.key = key
        self.rank = channel.link.rank
        self.size = channel.link.size
        self.timeout = timeout
        # Guards the fields below, and those of the operation's exchanges.
        self.changed = threading.Condition(threading.Lock())
        self._describe: Callable[[], str] = str
        self._has_entered = False
        self._on_entered: Callable[[], None] | None = None
        self._failure_callbacks: list[Callable[[], None]] = []
        self._own: tuple[Failure, BaseException] | None = None
        self._outcome: Failure | None = None
        self._error: BaseException | None = None
        # Gets the payloads on the progress thread, even if the operation has failed here. All
        # ranks see their operations start in the same order. It must neither block nor raise.
        self.before_start: Callable[[list[bytes | None]], None] | None = None
        self.payloads: list[bytes | None] | None = None
        self.is_aborted = False
        self.is_over = False
        self.seconds_waited = defaultdict[int, float](float)  # By thread.

    @property
    def id(self) -> str:
        return self.channel.link.name + show(self.key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.finish(error)

    def enter(
        self,
        signature: Signature,
        weight: Weight,
        payload: bytes | None,
        on_entered: Callable[[], None] | None = None,
    ) -> None:
        """Does not block. `on_entered` runs once the operation has started or is over."""
        what = self.key, signature.kind, signature.digest
        enter = Enter(*what, weight, payload, self.timeout, priority=signature.priority)
        with self.changed:
            is_over = self.is_over
            if not is_over:
                self._on_entered = on_entered
                self._describe = signature.describe
            self._queue_enter(enter)
        self.progress.run_if_inline()
        if is_over and on_entered is not None:
            on_entered()

    def start(
        self, signature: Signature, weight: Weight = Weight.BRIEF, payload: bytes | None = None
    ) -> list[bytes | None]:
        """Enter, wait until all ranks have, and return their payloads."""
        self.enter(signature, weight, payload)
        self.wait(lambda: self.payloads is not None)
        assert self.payloads is not None
        return self.payloads

    def wait(self, is_ready: Callable[[], bool]) -> None:
        """Block until `is_ready`, which is called with `changed` held while the operation runs."""
        began = time.monotonic()
        self._block(lambda: self.is_aborted or self.is_over or is_ready())
        self.seconds_waited[threading.get_ident()] += time.monotonic() - began
        self.check()
        if self.is_over and not is_ready():
            raise RuntimeError("the operation has ended while another thread still waited in it")

    def check(self) -> None:
        if self.is_aborted:
            raise QueryAborted("the operation has failed")

    def fail(self, error: BaseException) -> None:
        if self.is_aborted or self.is_over:
            return
        failure = capture(error, self.rank)
        with self.changed:
            if self.is_aborted or self.is_over:
                return
            self._own = failure, error
            if not self._queue_enter(Enter(self.key, "operation", failure=failure)):
                self.progress.queue(self.channel.fail, self.key, failure)
            callbacks = self._abort()
        self.progress.run_if_inline()
        self._run_all(callbacks)

    def call_on_failure(self, callback: Callable[[], None]) -> None:
        with self.changed:
            if not self.is_aborted:
                if not self.is_over:
                    self._failure_callbacks.append(callback)
                return
        callback()

    def finish(self, error: BaseException | None) -> None:
        """Return on all ranks, or raise the agreed error on all ranks."""
        if error is not None:
            self.fail(error)
            # Whoever pressed Ctrl-C does not want to wait for rank 0.
            if isinstance(error, INTERRUPTIONS):
                raise error
        elif not self.is_over:
            self.progress.post(self.channel.done, self.key)
        self._block(lambda: self.is_over)
        if self._outcome is not None:
            self._raise_agreed()
        if error is not None and not isinstance(error, QueryAborted):
            # A brief operation had already succeeded everywhere when this went wrong.
            raise error

    def agreed_error(self) -> BaseException | None:
        """The error that ended the operation: always the same object."""
        if self._error is None and self._outcome is not None:
            own, original = self._own or (None, None)
            error = rebuild(self._outcome, original if own == self._outcome else None)
            with self.changed:
                self._error = self._error or error
        return self._error

    def on_start(self, payloads: list[bytes | None], is_over: bool) -> None:
        before_start, self.before_start = self.before_start, None
        if before_start is not None:
            before_start(payloads)
        with self.changed:
            self.payloads = payloads
            self.is_over = is_over
            self._describe = str
            callback = None
            if not self.is_aborted:
                callback, self._on_entered = self._on_entered, None
            self.changed.notify_all()
        if callback is not None:
            self._run_all([callback])

    def on_describe(self) -> None:
        describe = self._describe

        def answer() -> None:
            text = text_from(describe, _MAX_DESCRIPTION)
            self.progress.post(self.channel.describe, self.key, text)

        # Describing a plan can be slow, and the progress thread must keep answering.
        threading.Thread(target=answer, name="spmd-describe", daemon=True).start()

    def on_end(self, failure: Failure | None) -> None:
        with self.changed:
            self._outcome = failure
            self.before_start = None
            self.is_over = True
            callbacks = [] if failure is None else self._abort()
            if self._on_entered is not None:
                callbacks.append(self._on_entered)
            self._on_entered, self._failure_callbacks, self._describe = None, [], str
            self.changed.notify_all()
        self._run_all(callbacks)

    def _queue_enter(self, enter: Enter) -> bool:
        # Queued with the lock held, so that a `fail` on another thread cannot overtake it.
        if self._has_entered:
            return False
        self._has_entered = True
        self.progress.queue(self.channel.enter, enter, self)
        return True

    def _abort(self) -> list[Callable[[], None]]:
        self.is_aborted = True
        self.changed.notify_all()
        callbacks, self._failure_callbacks = self._failure_callbacks, []
        return callbacks

    def _block(self, is_ready: Callable[[], bool]) -> None:
        try:
            with self.changed:
                wait_interruptibly(lambda seconds: self.changed.wait_for(is_ready, seconds))
        except BaseException as interruption:
            self.fail(interruption)
            raise

    def _raise_agreed(self) -> NoReturn:
        error = self.agreed_error()
        assert error is not None
        # The traceback will refer to this object, so holding on would make a cycle.
        self._own = self._error = None
        try:
            # Hides `QueryAborted`, which the caller is probably handling.
            raise error from error.__cause__
        finally:
            del error

    def _run_all(self, callbacks: list[Callable[[], None]]) -> None:
        for callback in callbacks:
            try:
                callback()
            except Exception:
                log_for(self.rank, self.id).exception("a callback of an operation has failed")
