"""The driver's side of its connections to workers."""

import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from polars_spmd.engine.process import output
from polars_spmd.engine.process.messages import OUTPUT, CallMessage, read_message, write_message
from polars_spmd.engine.process.streams import ByteStream

# A worker that is this far ahead with its output has to wait.
_MOST_OUTPUT = 1000


class WorkerProcess(Protocol):
    """A worker's process, on this host or another."""

    host: str

    def connect(self) -> ByteStream:
        """Wait until it can be sent calls. An `EOFError` or `SPMDError` if it never will."""

    def wait(self, seconds: float) -> int | None:
        """Its exit status, if that is known by then."""

    def kill(self) -> None: ...


@dataclass(eq=False)
class RemoteCall:
    """Once it has ended, it has no answer only if its worker was lost."""

    client: "WorkerClient"
    has_ended: bool = False
    answer: CallMessage | None = None


class Arrivals:
    """Lets threads wait for the calls to any of an engine's workers, and show their output.

    A query's own thread shows it, since a notebook knows the cell by the thread.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._output: deque[output.Output] = deque()
        self._showing = threading.RLock()

    def end(self, call: RemoteCall, answer: CallMessage | None) -> None:
        with self._changed:
            call.answer, call.has_ended = answer, True
            self._changed.notify_all()

    def add_output(self, text: output.Output, is_awaited: bool) -> None:
        with self._changed:
            self._output.append(text)
            self._changed.notify_all()
        if not is_awaited or len(self._output) > _MOST_OUTPUT:
            self.show_output()

    def show_output(self) -> None:
        with self._showing:
            while self._output:
                output.show(self._output.popleft())

    def wait(
        self, calls: Sequence[RemoteCall], seconds: float | None, shows_output: bool
    ) -> list[RemoteCall]:
        def has_news() -> bool:
            return any(each.has_ended for each in calls) or bool(shows_output and self._output)

        while True:
            with self._changed:
                self._changed.wait_for(has_news, seconds)
                ended = [each for each in calls if each.has_ended]
            if shows_output:
                self.show_output()
            if ended or seconds is not None:
                return ended


class WorkerClient:
    """Sends calls to one worker, and never blocks for that."""

    def __init__(self, process: WorkerProcess, arrivals: Arrivals) -> None:
        self.process = process
        self.has_answered = self.is_lost = self.is_killed = False
        # Why it is lost, if that was not the end of its process.
        self.error: BaseException | None = None
        self._arrivals = arrivals
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._pending: dict[int, RemoteCall] = {}
        self._outbox: queue.SimpleQueue[CallMessage | None] = queue.SimpleQueue()
        self._stream: ByteStream | None = None
        _start(self._receive, "spmd-receiver")

    def call(self, value: object) -> RemoteCall:
        call, message = RemoteCall(self), CallMessage.of(next(self._numbers), value)
        with self._lock:
            call.has_ended = self.is_lost
            if not self.is_lost:
                self._pending[message.number] = call
                self._outbox.put(message)
        return call

    def finish(self) -> None:
        """The worker ends by itself, after the calls so far."""
        self._outbox.put(None)

    def kill(self) -> None:
        self.is_killed = not self.is_lost
        self.process.kill()
        self._lose()

    def _lose(self) -> None:
        with self._lock:
            self.is_lost = True
            pending, self._pending = self._pending, {}
            if self._stream is not None:
                self._stream.shut_down()
        self._outbox.put(None)
        for call in pending.values():
            self._arrivals.end(call, None)

    def _receive(self) -> None:
        sender = None
        try:
            stream = self._stream = self.process.connect()
            sender = _start(lambda: self._send(stream), "spmd-sender")
            while True:
                self._take(read_message(stream))
        except (EOFError, OSError):
            pass
        except BaseException as error:
            self.error = error
        self._lose()
        if sender is not None:
            sender.join()
            with self._lock:
                stream.socket.close()

    def _take(self, message: CallMessage) -> None:
        if message.number == OUTPUT:
            self._arrivals.add_output(message.value(), is_awaited=bool(self._pending))
            return
        self.has_answered = True
        with self._lock:
            call = self._pending.pop(message.number, None)
        if call is not None:
            self._arrivals.end(call, message)

    def _send(self, stream: ByteStream) -> None:
        try:
            with suppress(OSError):  # `_receive` finds the loss.
                while (message := self._outbox.get()) is not None:
                    write_message(stream, message)
                    del message  # It may hold large frames.
            stream.end_writing()
        except BaseException as error:
            self.error = error
            self._lose()


def _start(target: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return thread
