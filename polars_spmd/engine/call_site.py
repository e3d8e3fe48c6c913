"""Finds the line of the user's program that has called into Polars or this package."""

import os
import sys
from types import FrameType

_OWN_PACKAGES = ("polars", "polars_spmd")


def users_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _OWN_PACKAGES:
        frame = frame.f_back
    return frame


def place_in_the_program() -> str:
    frame = users_frame()
    return f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}"
