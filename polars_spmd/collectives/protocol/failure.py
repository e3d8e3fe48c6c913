"""Turns an exception into a record that can travel, and back into an exception."""

import asyncio
import contextlib
import importlib
import pickle
from typing import Any

import msgspec
import polars as pl

from polars_spmd.common.errors import (
    CollectiveMismatchError,
    QueryCancelledError,
    RemoteError,
    SPMDError,
)
from polars_spmd.common.text import encodable, escaped_lines, text_from
from polars_spmd.common.tracebacks import describe_origin, place_of

INTERRUPTIONS = (KeyboardInterrupt, SystemExit, asyncio.CancelledError)

_MAX_PICKLE = 256_000
_MARK = "_spmd_failure"
_IS_COPY = "_spmd_is_copy"
_KEEP_IN_STEP = (
    "Every rank must run the same queries and collectives, in the same order. Keep them out of "
    "`if rank == 0`, and share a value that differs between ranks, such as the time or a seed, "
    "with `comm.broadcast`."
)


class Failure(msgspec.Struct, array_like=True, frozen=True):
    """A serialisable error, as every rank will raise it. The rank that failed chose its type."""

    module: str
    name: str
    message: str
    note: str = ""
    # The exception pickled whole, or its `args` and attributes if that does not restore it.
    state: bytes | None = None
    # The user's file and line at which it was raised, if it has one.
    place: str = ""
    # The rank that has the exception itself, with its traceback.
    rank: int | None = None
    is_from_ctrl_c: bool = False


def failure_of(error_type: type[SPMDError], message: str) -> Failure:
    """A failure that the protocol itself found, so that no rank has a traceback for it."""
    text = encodable(escaped_lines(message))
    return Failure(error_type.__module__, error_type.__qualname__, text)


def out_of_step(message: str) -> Failure:
    """The failure for ranks that made different calls, with the usual causes."""
    return msgspec.structs.replace(failure_of(CollectiveMismatchError, message), note=_KEEP_IN_STEP)


def capture(error: BaseException, rank: int) -> Failure:
    """Record `error`. One that came from another rank keeps that rank as its origin."""
    known = origin_of(error)
    if known is not None:
        return known
    error_type = type(error)
    note = encodable(escaped_lines(describe_origin(error, rank)))
    place = encodable(place_of(error))
    message = text_from(error.__str__)
    if isinstance(error, INTERRUPTIONS):
        stand_in = failure_of(QueryCancelledError, f"rank {rank} was stopped by {error!r}")
        is_from_ctrl_c = isinstance(error, KeyboardInterrupt)
        return msgspec.structs.replace(
            stand_in,
            note=note,
            place=place,
            rank=rank if is_from_ctrl_c else None,
            is_from_ctrl_c=is_from_ctrl_c,
        )

    module, name = _address_of(error_type)
    # Without its state, an exception would lose the notes that it already has.
    all_notes = encodable("\n".join([*map(str, getattr(error, "__notes__", ())), note]))
    if _find_type(module, name) is error_type:
        for state in (error, (error.args, vars(error)), None):
            with contextlib.suppress(Exception):
                pickled = None if state is None else pickle.dumps(state)
                notes = all_notes if state is None else note
                failure = Failure(module, name, message, notes, pickled, place, rank)
                copy = _instantiate(error_type, failure)
                faithful = state is None or text_from(copy.__str__) == message
                if type(copy) is error_type and faithful and len(pickled or b"") <= _MAX_PICKLE:
                    return failure
    stand_in = failure_of(RemoteError, f"{name}: {message}")
    return msgspec.structs.replace(stand_in, note=all_notes, place=place, rank=rank)


def rebuild(failure: Failure, original: BaseException | None = None) -> BaseException:
    """The exception to raise. `original` is the one `failure` was captured from, if it is here."""
    error_type = _find_type(failure.module, failure.name)
    if original is not None and type(original) is error_type:
        error = original
    else:
        error = _copy_of(error_type, failure)
        error.__cause__ = original
    if failure.note and failure.note not in getattr(error, "__notes__", ()):
        error.add_note(failure.note)
    vars(error)[_MARK] = failure
    vars(error).setdefault(_IS_COPY, original is None)
    return error


def origin_of(error: BaseException) -> Failure | None:
    """The failure that `error` was rebuilt from, if any."""
    failure: Failure | None = vars(error).get(_MARK)
    return failure


def is_copy(error: BaseException) -> bool:
    """Whether `error` stands for an exception that another rank has."""
    failure = origin_of(error)
    return failure is not None and failure.rank is not None and bool(vars(error).get(_IS_COPY))


def _copy_of(error_type: type[BaseException] | None, failure: Failure) -> BaseException:
    if error_type is not None:
        for attempt in (failure, msgspec.structs.replace(failure, state=None)):
            with contextlib.suppress(Exception):
                return _instantiate(error_type, attempt)
    return RemoteError(f"{failure.name}: {failure.message}")


def _instantiate(error_type: type[BaseException], failure: Failure) -> BaseException:
    state: Any = ((failure.message,), {}) if failure.state is None else pickle.loads(failure.state)
    if isinstance(state, BaseException):
        return state
    # Bypasses `__init__`, whose parameters often are not the exception's `args`.
    error = error_type.__new__(error_type)
    error.args, attributes = state
    vars(error).update(attributes)
    return error


def _address_of(error_type: type[BaseException]) -> tuple[str, str]:
    # It claims to live in a module, `pyo3_runtime`, that does not exist.
    if error_type is pl.exceptions.PanicException:
        return "polars.exceptions", "PanicException"
    return error_type.__module__, error_type.__qualname__


def _find_type(module: str, name: str) -> type[BaseException] | None:
    try:
        found: object = importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
    except Exception:
        return None
    return found if isinstance(found, type) and issubclass(found, BaseException) else None
