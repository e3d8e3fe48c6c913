"""Prints an uncaught exception or a warning once for the job, and without this package's frames.

Only the printing changes. Every rank still raises and warns, and can catch either.

Rank 0's progress thread grants each message to the first rank that claims it. It answers until all
ranks have exited, and a rank without an answer prints, so a message can be repeated but never lost.
"""

import concurrent.futures
import contextlib
import hashlib
import io
import os
import socket
import sys
import threading
import time
import traceback
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, TextIO

import msgspec

from polars_spmd.collectives.api.communicator import Communicator, endpoint_of
from polars_spmd.collectives.api.requests import answer_questions, ask_others
from polars_spmd.collectives.bootstrap import host_claims
from polars_spmd.collectives.bootstrap.rank_process import (
    ABORT_TAG,
    is_launched,
    launched_rank,
)
from polars_spmd.collectives.protocol.failure import is_copy, origin_of
from polars_spmd.common import tracebacks
from polars_spmd.common.text import escaped, escaped_lines, one_line, show_ranks, text_from

_Hook = Callable[[type[BaseException], BaseException, TracebackType | None], Any]

INTERRUPTED = 130
# Seconds that the rank where an error began gets to print it, since it has the whole traceback.
_HEAD_START = 1.0
_POLL = 0.02
_WAIT_FOR_ABORT = 2.0
_CLAIMS_TOPIC = "claims"
# Seconds to wait for rank 0, which may hold the interpreter lock.
_CLAIM_PATIENCE = 2.0
# Each costs a question to rank 0, and a UDF may give another for every row.
_MOST_WARNINGS = 1000
_NOT_THE_USERS = (
    str(Path(__file__).parents[2]) + os.sep,
    os.path.dirname(concurrent.futures.__file__) + os.sep,
    threading.__file__,
)

_query_place = ContextVar("polars_spmd_query_place", default="")
_warnings_given = Counter[str]()
_is_interrupted = False
_comms: list[Communicator] = []
_claims_lock = threading.Lock()
# These two are used on rank 0.
_granted: dict[str, int] = {}
_raisers: defaultdict[tuple[str, str], list[int]] = defaultdict(list)


class _PrintClaim(msgspec.Struct, array_like=True):
    key: str
    # A message that a rank has for the second time is due again.
    repeat: int = 1
    only_looks: bool = False
    # The asking rank and what it has raised, if the ranks that raised this are to be listed.
    raised: tuple[int, str] | None = None


def install() -> None:
    sys.excepthook = partial(_on_uncaught, sys.excepthook)
    # A function of the program's own is its way to catch warnings.
    if warnings.showwarning.__module__ in ("warnings", "_py_warnings"):
        warnings.showwarning = partial(_on_warning, warnings.showwarning)


def place_warnings_at(place: str) -> None:
    """This thread works for the query at `place`, such as "job.py:12"."""
    _query_place.set(place)


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.inspect)


def is_interrupted() -> bool:
    """Whether the program has ended through Ctrl-C, on this rank or another."""
    return _is_interrupted


def headline(error: BaseException) -> str:
    first_line = text_from(error.__str__).partition("\n")[0]
    return one_line(f"uncaught {type(error).__name__}: {first_line}".removesuffix(": "))


def announce_abort(rank: int, cause: str) -> int:
    """Say why this rank ends the job, and return the exit status to end it with."""
    if not host_claims.claim("abort"):
        time.sleep(_WAIT_FOR_ABORT)  # Only one has to, and MPI prints a line for each that does.
    list_shared_errors()
    tag = os.environ.get(ABORT_TAG)
    if tag is not None or not _is_interrupted:
        text = f"{tag or 'polars-spmd'}: rank {rank} is ending the job: {cause}\n"
        os.write(2, text.encode(errors="backslashreplace"))
    return INTERRUPTED if _is_interrupted else 1


def list_shared_errors() -> None:
    """On rank 0, once the others have ended. A traceback names only the rank that printed it."""
    with _claims_lock:
        shared = [(what, ranks) for (_, what), ranks in _raisers.items() if len(ranks) > 1]
        _raisers.clear()
    for what, ranks in shared:
        _write(f"polars-spmd: {show_ranks(ranks)} all raised {what}\n")


def print_after_leaving(error: BaseException) -> None:
    """For an error that all ranks raise together, once their connection is closed."""
    if not is_launched() or host_claims.claim(headline(error)):
        _shorten(error)
        _write(escaped_lines(_output_of(sys.__excepthook__, error)))
    if is_launched():
        time.sleep(host_claims.LINGER)


def _on_uncaught(
    previous: _Hook, kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    global _is_interrupted
    failure = origin_of(error)
    is_ours = failure is not None or tracebacks.passes_through_this_package(error)
    if is_interactive() or not (is_ours or is_launched() or host_claims.LAUNCHER in os.environ):
        previous(kind, error, trace)
    elif isinstance(error, KeyboardInterrupt) or (failure and failure.is_from_ctrl_c):
        _is_interrupted = True
        # Launchers pass Ctrl-C on more than once.
        with contextlib.suppress(KeyboardInterrupt):
            _print_interruption(error)
        raise SystemExit(INTERRUPTED)
    else:
        _print_exception(previous, error)


def _print_interruption(error: BaseException) -> None:
    failure = origin_of(error)
    place = tracebacks.place_of(error) if failure is None else failure.place
    own = f"rank {_rank()}" if is_launched() else ""
    source = own if failure is None else f"rank {failure.rank}"
    words = ["polars-spmd: KeyboardInterrupt", source and f"on {source}", place and f"at {place}"]
    if _is_first("Ctrl-C", error):
        _write(escaped(" ".join(filter(None, words))) + "\n")


def _print_exception(previous: _Hook, error: BaseException) -> None:
    failure, name = origin_of(error), type(error).__qualname__
    if failure is None:
        message, place = text_from(error.__str__), tracebacks.place_of(error)
    else:
        message, place = failure.message, failure.place
    what = text_from(lambda: escaped(f"{name} at {place}" if place else name))
    raised = (_rank(), what) if failure is None else None
    if not _is_first(f"{what}: {message}", error, raised):
        _output_of(previous, error)  # The program's hook may do more than print.
    elif place and (failure is None or failure.rank is not None) and not _is_first(what):
        rank = _rank() if failure is None else failure.rank
        _write(f"polars-spmd: rank {rank} raised {what}: {one_line(message)}\n")
        _output_of(previous, error)
    else:
        _shorten(error)
        if failure is None and is_launched():
            error.add_note(f"Raised on rank {_rank()}, on {socket.gethostname()}.")
        if previous is sys.__excepthook__:
            _write(escaped_lines(_output_of(previous, error)))
        else:  # It may end the process, and then must have printed.
            previous(type(error), error, error.__traceback__)


def _is_first(
    message: str, error: BaseException | None = None, raised: tuple[int, str] | None = None
) -> bool:
    if not is_launched():
        return True
    key = _key(message)
    if error is not None and is_copy(error):
        deadline = time.monotonic() + _HEAD_START
        while _is_granted(_PrintClaim(key, only_looks=True)) and time.monotonic() < deadline:
            time.sleep(_POLL)
    # The second also counts for ranks that rank 0 has stopped answering, or has never met.
    return _is_granted(_PrintClaim(key, raised=raised)) and host_claims.claim(message)


def _shorten(error: BaseException) -> None:
    for each in (error, *tracebacks.causes_of(error)):
        is_raised_again = origin_of(each) is not None
        each.__traceback__ = tracebacks.shortened(each, is_raised_again=is_raised_again)


def _output_of(hook: _Hook, error: BaseException) -> str:
    with contextlib.redirect_stderr(io.StringIO()) as text:
        hook(type(error), error, error.__traceback__)
    return text.getvalue()


def _on_warning(
    previous: Callable[..., None],
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: TextIO | None = None,
    line: str | None = None,
) -> None:
    stack = [*traceback.walk_stack(sys._getframe(1))]
    packages = {tracebacks.package_of(frame) for frame, _ in stack}
    is_misplaced = filename.startswith(_NOT_THE_USERS) and "polars_spmd" in packages
    is_shared = is_launched() and not packages.isdisjoint(tracebacks.OWN_PACKAGES)
    if file is None and (is_misplaced or is_shared):
        # Polars blames its caller, and so one query's warning comes from many lines of ours.
        if is_misplaced and (place := tracebacks.place_in(stack) or _query_place.get()):
            filename, _, number = place.rpartition(":")
            lineno, line = int(number), ""
        place = f"{os.path.basename(filename)}:{lineno}"
        key = _key(f"{category.__qualname__} at {place}: {message}")
        if key in _warnings_given or len(_warnings_given) < _MOST_WARNINGS:
            _warnings_given[key] += 1
            repeat = _warnings_given[key]
            if (is_misplaced and repeat > 1) or not _is_granted(_PrintClaim(key, repeat)):
                return
        message = escaped_lines(str(message))
    previous(message, category, filename, lineno, file, line)


def _key(message: str) -> str:
    return hashlib.blake2b(message.encode(errors="backslashreplace"), digest_size=16).hexdigest()


def _rank() -> int:
    return launched_rank() or 0


def _write(text: str) -> None:
    """In one piece, or a launcher would mix it with other ranks' lines."""
    with contextlib.suppress(Exception):
        sys.stderr.write(text)
        sys.stderr.flush()


def serve_claims(comm: Communicator) -> None:
    """Called on every rank of a new connection, with its first communicator."""
    answer_questions(comm, _CLAIMS_TOPIC, _answer_claim)
    _comms[:] = [*_usable_comms(), comm]


def _answer_claim(payload: bytes) -> bytes:
    question = msgspec.msgpack.decode(payload, type=_PrintClaim)
    with _claims_lock:
        is_first = question.repeat > _granted.get(question.key, 0)
        if is_first and not question.only_looks:
            _granted[question.key] = question.repeat
        if question.raised is not None:
            rank, what = question.raised
            _raisers[question.key, what].append(rank)
    return bytes([is_first])


def _usable_comms() -> list[Communicator]:
    return [comm for comm in _comms if endpoint_of(comm).channel.broken is None]


def _is_granted(question: _PrintClaim) -> bool:
    """Whether no other rank has claimed the message before, as far as rank 0 can say."""
    comm = max(_usable_comms(), key=lambda each: each.size, default=None)
    if comm is None:
        return True
    payload = msgspec.msgpack.encode(question)
    if comm.rank == 0:
        return bool(_answer_claim(payload)[0])
    reply = ask_others(comm, _CLAIMS_TOPIC, payload, patience=_CLAIM_PATIENCE, only=0).get(0)
    return bool(reply.payload[0]) if reply and reply.payload else True


os.register_at_fork(after_in_child=_comms.clear)
