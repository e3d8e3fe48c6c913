"""Finds the line of the user's program that has called into Polars or this package."""

import os
import sys
from itertools import count
from types import FrameType

from polars_spmd.common.text import escaped
from polars_spmd.common.tracebacks import OWN_PACKAGES, package_of


def users_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and package_of(frame) in OWN_PACKAGES:
        frame = frame.f_back
    return frame


def place_in_the_program() -> str:
    frame = users_frame()
    return escaped(f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}")


def levels_up_to_the_user() -> int:
    """The `stacklevel` for a warning that the caller gives."""
    user = users_frame()
    return next(level for level in count() if sys._getframe(level + 1) is user)
