"""Hashes and names the items of `from_map`, which may be any objects and may hold secrets."""

import datetime as dt
import inspect
import numbers
import os
import re
from functools import partial
from pathlib import PurePath
from typing import Any

from polars_spmd.common.text import one_line
from polars_spmd.streaming.udfs.packages import is_in_library, is_users_function
from polars_spmd.streaming.udfs.plain_values import Hasher, is_plain
from polars_spmd.streaming.udfs.variables import captured_variables

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
# A URL's user or query, or a connection string.
_MAY_BE_SECRET = re.compile(r"[@?=]")
_HARMLESS = (numbers.Number, dt.date, dt.time, dt.timedelta, range, PurePath, type(None))


class ItemHasher(Hasher):
    """Also looks into objects: ranks with other items would lose some rows and repeat others."""

    def hash(self, value: Any) -> bytes:
        if isinstance(value, partial):
            return super().hash([value.func, value.args, value.keywords])
        return super().hash(value)

    def _leaf(self, value: Any) -> bytes:
        if is_plain(value) or isinstance(value, type) or inspect.ismodule(value):
            return super()._leaf(value)
        if is_users_function(value):
            return self.hash([value.__code__, [each.value for each in captured_variables(value)]])
        if inspect.ismethod(value):
            return self.hash([value.__func__, value.__self__])
        if isinstance(value, os.PathLike):
            return self.hash(os.fspath(value))
        if not is_in_library(type(value)):
            return self.hash([type(value), object.__getstate__(value)])
        # Another package's attributes may be caches, which differ between ranks.
        return self.hash(_ADDRESS.sub("", repr(value)))


def item_name(position: int, item: object) -> str:
    """With its value, unless that could hold a password."""
    parts = item if isinstance(item, tuple | list) else [item]
    is_shown = isinstance(item, str) or all(isinstance(each, _HARMLESS) for each in parts)
    if not is_shown or _MAY_BE_SECRET.search(" ".join(map(str, parts))):
        return f"item {position}"
    return f"item {position} ({one_line(repr(item))})"
