"""A worker's side of its connection: runs the driver's calls until the driver has gone."""

import os
import socket
import threading
import traceback
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from polars_spmd.common.errors import RemoteError
from polars_spmd.engine.process import output, state, streams
from polars_spmd.engine.process.backend import ProcessBackend
from polars_spmd.engine.process.messages import OUTPUT, CallMessage, read_message, write_message
from polars_spmd.engine.remote.worker import CONCURRENT_CALLS, Worker


def serve(settings: Mapping[str, Any]) -> None:
    is_local = "descriptor" in settings
    if is_local:
        os.set_inheritable(settings["descriptor"], False)
        stream = streams.ByteStream(socket.socket(fileno=settings["descriptor"]))
    else:
        stream = streams.dial(settings["driver"], settings["number"], is_keeper=False)
        ProcessBackend.address = stream.socket.getsockname()[0]
    state.follow_inherited_variables(is_local=is_local)
    sender = _Sender(stream)
    output.forward_output(lambda text: sender.send(CallMessage.of(OUTPUT, text)))
    worker, calls = Worker(ProcessBackend), ThreadPoolExecutor(CONCURRENT_CALLS, "call")
    with suppress(EOFError, OSError):
        while True:
            calls.submit(_answer, worker, read_message(stream), sender)
    worker.stop()


def _answer(worker: Worker, call: CallMessage, sender: "_Sender") -> None:
    try:
        function, arguments = call.value()
        answer = CallMessage.of(call.number, (function(worker, *arguments), None))
    except BaseException as error:
        error.add_note("".join(traceback.format_exception(error)))
        try:
            answer = CallMessage.of(call.number, (None, error))
        except Exception:
            answer = CallMessage.of(call.number, (None, RemoteError(error.__notes__[-1])))
    output.flush_printed()
    sender.send(answer)


class _Sender:
    def __init__(self, stream: streams.ByteStream) -> None:
        self._stream, self._pid = stream, os.getpid()
        self._lock, self._is_sending = threading.RLock(), False

    def send(self, message: CallMessage) -> bool:
        """Not from a fork, nor from a finaliser that has interrupted another message."""
        if os.getpid() != self._pid:
            return False
        with self._lock:
            if self._is_sending:
                return False
            self._is_sending = True
            try:
                write_message(self._stream, message)
            except OSError:
                return False
            except BaseException:  # Half a message: the driver must not wait for the rest.
                self._stream.shut_down()
                raise
            finally:
                self._is_sending = False
        return True
