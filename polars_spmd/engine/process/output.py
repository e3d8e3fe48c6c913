"""Shows what workers print and log through the driver's own streams and handlers.

Those may be a notebook's. What native code writes goes to the descriptors that a worker inherits.
"""

import io
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from polars_spmd.engine.process.state import drivers_loggers

_PLAIN = (bool, int, float, str, type(None))


class Printed(NamedTuple):
    """Whole lines, unless the worker has flushed."""

    stream: str
    text: str


class Logged(NamedTuple):
    """The attributes of a `LogRecord`, with its message formatted."""

    attributes: dict[str, Any]


Output = Printed | Logged
# Says whether the driver has been sent it.
SendOutput = Callable[[Output], bool]


def show(output: Output) -> None:
    """On the driver."""
    with suppress(Exception):  # As when a stream is closed. That is no fault of the query's.
        if isinstance(output, Printed):
            getattr(sys, output.stream).write(output.text)
        else:
            record = logging.makeLogRecord(output.attributes)
            logging.getLogger(record.name).handle(record)


def forward_output(send: SendOutput) -> None:
    """On a worker, from now on."""
    for descriptor, name in enumerate(("stdout", "stderr"), 1):
        buffer = io.BufferedWriter(_ForwardedStream(name, descriptor, send))
        setattr(sys, name, io.TextIOWrapper(buffer, "utf-8", "surrogateescape", None, True))
    call_handlers = logging.Logger.callHandlers

    def to_drivers_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
        chain = list(_propagation(logger))
        if not (any(map(_has_handlers_on_driver, chain)) and send(Logged(_attributes_of(record)))):
            call_handlers(logger, record)
            return
        # Such as a file of the rank's own. What it would print, the driver shows already.
        for handler in (handler for each in chain for handler in each.handlers):
            prints = getattr(handler, "stream", None) in (sys.stdout, sys.stderr)
            if record.levelno >= handler.level and not prints:
                handler.handle(record)

    logging.Logger.callHandlers = to_drivers_handlers  # type: ignore[assignment, method-assign]


def flush_printed() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # A UDF may have closed or replaced it.
            stream.flush()


def _has_handlers_on_driver(logger: logging.Logger) -> bool:
    state = drivers_loggers.get("" if logger.parent is None else logger.name)
    return state is not None and state.has_handlers


def _propagation(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


def _attributes_of(record: logging.LogRecord) -> dict[str, Any]:
    try:
        message = record.getMessage()
    except Exception:  # Logging never raises.
        message = f"{record.msg!r} % {record.args!r}"
    trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else None
    plain = {k: v if type(v) in _PLAIN else str(v) for k, v in vars(record).items()}
    return plain | {"msg": message, "args": None, "exc_info": None, "exc_text": trace}


class _ForwardedStream(io.RawIOBase):
    def __init__(self, name: str, descriptor: int, send: SendOutput) -> None:
        self.name, self._descriptor, self._send = f"<{name}>", descriptor, send

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        printed = Printed(self.name.strip("<>"), str(data, "utf-8", "surrogateescape"))
        if self._send(printed):
            return len(data)
        return os.write(self._descriptor, data)
