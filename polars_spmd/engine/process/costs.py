"""Estimates whether a query would be over on the driver before it could be sent to the ranks."""

import dis
import functools
import inspect
import math
import os
import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import chain
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.engine.remote.user_modules import nested_code
from polars_spmd.streaming.dsl.document import frames_in
from polars_spmd.streaming.dsl.portable import PortablePlans
from polars_spmd.streaming.dsl.references import is_polars_own, wrapped
from polars_spmd.streaming.udfs.state import is_immutable
from polars_spmd.streaming.udfs.variables import captured_variables, global_variable

# About what sending a query costs, and as many values as Polars reads in that time.
SENDING_SECONDS = 0.03
_SENDING_VALUES = 1 << 22
# A value of text takes this many times as long to read.
_TEXT_FACTOR = 4
_BYTES_PER_VALUE = 8
_QUICK_CALL_SECONDS = 1e-6
_MOST_REMEMBERED = 1024

# In Polars' description of a plan. It is made in a fraction of the time of a small query.
_SCAN = re.compile(r" SCAN \[(.*)\]$", re.M)
_COLUMNS = re.compile(r"PROJECT (\*|\d+)/(\d+)")
_ROWS = re.compile(r"ESTIMATED ROWS: (\d+)")
_HEAD = re.compile(r"SLICE: Positive \{ offset: (\d+), len: (\d+)")
# Their functions neither wait nor take long on one value.
_QUICK_MODULES = ("builtins", "datetime", "json", "math", "operator", "os", "posix", "re", "string")
_SLOW_NAMES = frozenset(
    ["eval", "exec", "factorial", "input", "open", "popen", "range", "read", "system", "wait"]
)


class ScanCost(NamedTuple):
    """What a plan reads from files. In-memory frames take longer to send than to compute on."""

    values: float
    rows: float
    calls_python: bool
    has_sink: bool = False

    @property
    def is_large(self) -> bool:
        return self.values >= _SENDING_VALUES


def cost_as_written(frame: pl.LazyFrame) -> ScanCost:
    return _cost_in(polars_compat.describe_plan(frame))


def scan_cost(frame: pl.LazyFrame, flags: pl.QueryOptFlags) -> ScanCost:
    cost = cost_as_written(frame)
    if not cost.is_large:
        return cost
    # Only now is it worth asking which columns and rows are needed.
    return _cost_in(frame.explain(engine="streaming", optimizations=flags))


def _cost_in(text: str) -> ScanCost:
    values = rows = 0.0
    scans = list(_SCAN.finditer(text))
    for at, scan in enumerate(scans, 1):
        details = text[scan.end() : scans[at].start() if at < len(scans) else None]
        read, width = found.groups() if (found := _COLUMNS.search(details)) else ("*", "1")
        before = text[max(0, scan.start() - 8) : scan.start()]
        if found := _ROWS.search(details):
            height = float(found[1])
        elif before.endswith("PYTHON"):  # One process reads it, wherever the query runs.
            height = 0.0
        else:
            height = _stored_bytes(scan[1]) / _BYTES_PER_VALUE / max(1, int(width))
        if found := _HEAD.search(details):
            height = min(height, int(found[1]) + int(found[2]))
        is_text = before.endswith(("Csv", "NDJson"))
        columns = int(width) * _TEXT_FACTOR if is_text else int(width if read == "*" else read)
        values, rows = values + height * max(1, columns), max(rows, height)
    calls_python = "python_udf" in text or "PYTHON" in text or "MAP_GROUPS" in text
    return ScanCost(values, rows, calls_python, text.startswith("SINK"))


def _stored_bytes(sources: str) -> float:
    """From the first of them. A table whose size is not known here counts as large."""
    first, _, others = sources.partition(", ... ")
    with suppress(OSError, ValueError):
        return os.path.getsize(first) * (1 + int(others.partition(" ")[0] or 0))
    return 0 if "in-mem bytes" in sources or "open-file" in sources else math.inf


class UdfWork(NamedTuple):
    """A query's UDFs, by their code, and the most rows that a source gives them."""

    code: Hashable
    rows: float
    looks_quick: bool


def udf_work(frames: Sequence[pl.LazyFrame], plans: PortablePlans, scanned: float) -> UdfWork:
    udfs = (each for key, each in plans.udfs.items() if key not in plans.sources)
    own = [layer for udf in udfs for layer in wrapped(udf) if not is_polars_own(layer)]
    heights = (rows.height for frame in frames for rows in frames_in(frame))
    code = frozenset(getattr(each, "__code__", None) or _name_of(each) for each in own)
    return UdfWork(code, max(scanned, *heights, 0), all(map(_looks_quick, own)))


def _name_of(function: Any) -> str:
    return str(getattr(function, "__qualname__", type(function).__qualname__))


class UdfTimes:
    """What UDFs have taken for a row. Calling one just to time it would repeat its effects."""

    def __init__(self) -> None:
        self._per_row: dict[Hashable, float] = {}

    def is_worth_sending(self, work: UdfWork) -> bool:
        """One that has not run yet is, unless its code is plainly quick."""
        guess = _QUICK_CALL_SECONDS if work.looks_quick else math.inf
        return work.rows > 1 and work.rows * self._per_row.get(work.code, guess) > SENDING_SECONDS

    def note(self, work: UdfWork, seconds: float) -> None:
        if len(self._per_row) >= _MOST_REMEMBERED:
            self._per_row.clear()
        self._per_row[work.code] = max(0.0, seconds) / max(1, work.rows)


def _looks_quick(function: Any, depth: int = 0) -> bool:
    """Whether it has no loop, and uses only values and Python's simplest functions."""
    if not isinstance(function, FunctionType) or function.__module__ in _QUICK_MODULES:
        return _is_simple(function)
    names = _names_without_loops(function.__code__)
    if names is None or names & _SLOW_NAMES or depth > 3:
        return False
    used = (global_variable(function, name) for name in names & function.__globals__.keys())
    return all(
        _looks_quick(each.value, depth + 1) for each in (*used, *captured_variables(function))
    )


def _is_simple(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__ in _QUICK_MODULES
    if inspect.isroutine(value) or isinstance(value, type):
        owner = getattr(value, "__objclass__", None) or value
        return owner.__module__ in _QUICK_MODULES and value.__name__ not in _SLOW_NAMES
    return is_immutable(value) or isinstance(value, dict | list | set | re.Pattern)


@functools.lru_cache(_MOST_REMEMBERED)
def _names_without_loops(code: CodeType) -> frozenset[str] | None:
    names = set[str]()
    for each in chain.from_iterable(map(dis.get_instructions, nested_code(code))):
        is_slow_import = each.opname == "IMPORT_NAME" and each.argval not in _QUICK_MODULES
        if "BACKWARD" in each.opname or is_slow_import:
            return None
        if each.opcode in dis.hasname:
            names.add(each.argval)
    return frozenset(names)
