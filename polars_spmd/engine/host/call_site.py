"""Finds the line of the user's program that has called into Polars or this package."""

import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from types import FrameType

from polars_spmd.common.text import escaped
from polars_spmd.common.tracebacks import OWN_PACKAGES, package_of

# Takes the text and the category.
Warn = Callable[[str, type[Warning]], None]


def users_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and package_of(frame) in OWN_PACKAGES:
        frame = frame.f_back
    return frame


def place_in_the_program() -> str:
    frame = users_frame()
    return place_at(frame.f_code.co_filename, frame.f_lineno)


def place_at(file: str, line: int) -> str:
    return escaped(f"{file.rpartition(os.sep)[2]}:{line}")


def warning_at_caller() -> Warn:
    """Warns, also later or from another thread, about the user's line that is running now."""
    frame = users_frame()
    return partial(
        warnings.warn_explicit,
        filename=frame.f_code.co_filename,
        lineno=frame.f_lineno,
        module=frame.f_globals.get("__name__", "<unknown>"),
        registry=frame.f_globals.setdefault("__warningregistry__", {}),
    )
