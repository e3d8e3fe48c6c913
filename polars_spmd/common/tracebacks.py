"""Cuts tracebacks down to the frames of the user's program."""

import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType, TracebackType

FULL_TRACEBACKS = "POLARS_SPMD_FULL_TRACEBACKS"
OWN_PACKAGES = ("polars", "polars_spmd")

# What a bug raises. Where this package's code meets one, its last frames are kept for the report.
_BUGS = (AssertionError, AttributeError, LookupError, NameError, ArithmeticError)
_FRAMES_OF_A_BUG = 3


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _is_users(frame: FrameType) -> bool:
    package = package_of(frame)
    if package in sys.stdlib_module_names:  # Unless the user has a module of that name.
        return not frame.f_code.co_filename.startswith((os.path.dirname(os.__file__), "<frozen"))
    return package not in OWN_PACKAGES


def _entries(trace: TracebackType | None) -> Iterator[TracebackType]:
    while trace is not None:
        yield trace
        trace = trace.tb_next


def shortened(error: BaseException, *, is_raised_again: bool = False) -> TracebackType | None:
    """A copy of its traceback without Polars, this package, and the standard library below them."""
    if os.environ.get(FULL_TRACEBACKS) == "1":
        return error.__traceback__
    entries, kept, is_called_by_user = [*_entries(error.__traceback__)], [], False
    ends_here = bool(entries) and _is_ours(entries[-1].tb_frame) and not is_raised_again
    evidence = entries[-_FRAMES_OF_A_BUG:] if ends_here and isinstance(error, _BUGS) else []
    for entry in entries:
        if _is_users(entry.tb_frame):
            is_called_by_user = True
        elif package_of(entry.tb_frame) in OWN_PACKAGES:
            is_called_by_user = False
        if is_called_by_user or entry in evidence:
            kept.append(entry)
    trace = None
    for entry in reversed(kept):
        trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace


def _is_ours(frame: FrameType) -> bool:
    return package_of(frame) == "polars_spmd"


def passes_through_this_package(error: BaseException) -> bool:
    return any(_is_ours(entry.tb_frame) for entry in _entries(error.__traceback__))


def place_of(error: BaseException) -> str:
    """The user's innermost line, which stays the same as `error` travels up the stack."""
    if error.__traceback__ is None:
        return ""
    inwards = [*traceback.walk_tb(error.__traceback__)]
    outwards = [*reversed(inwards)]
    if caller := inwards[0][0].f_back:
        outwards += traceback.walk_stack(caller)
    return place_in(outwards)


def place_in(stack: Iterable[tuple[FrameType, int]]) -> str:
    """The first of the user's lines, as in "job.py:12", or no text."""
    for frame, line in stack:
        if _is_users(frame):
            return f"{os.path.basename(frame.f_code.co_filename)}:{line}"
    return ""


def causes_of(error: BaseException) -> Iterator[BaseException]:
    """Those that Python would print, nearest first."""
    seen = {id(error)}
    while True:
        cause = error.__cause__ if error.__suppress_context__ else error.__context__
        if cause is None or id(cause) in seen:
            return
        seen.add(id(cause))
        yield (error := cause)


def describe_origin(error: BaseException, rank: int) -> str:
    """The note for other ranks. It leaves out the message, which the exception itself has."""
    lines = traceback.format_tb(shortened(error))
    for cause in causes_of(error):
        if frames := traceback.format_tb(shortened(cause)):
            lines += ["After ", *traceback.format_exception_only(cause), *frames]
    return f"Raised on rank {rank}" + (f":\n{''.join(lines)}".rstrip() if lines else ".")
