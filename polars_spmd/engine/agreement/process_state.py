"""Checks that ranks agree on what a query takes from its process: UDFs' variables, and settings."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import polars as pl

from polars_spmd.common.errors import CollectiveMismatchError
from polars_spmd.common.graph import inputs_first
from polars_spmd.streaming.dsl.steps import Step
from polars_spmd.streaming.planner.logical import LogicalPlan
from polars_spmd.streaming.udfs.summary import (
    ITEMS,
    ORDER,
    THIS_PROCESS,
    TIME_ZONES,
    UdfSummary,
    udfs_of,
)
from polars_spmd.streaming.udfs.time_zones import zones_in

# Polars prints values with these where it turns a struct into text, or a number into a label.
_FORMATTING = (
    "set_decimal_separator",
    "set_float_precision",
    "set_fmt_float",
    "set_thousands_separator",
    "POLARS_FMT_TABLE_CELL_LIST_LEN",
    "POLARS_FMT_TABLE_FORMATTING",
)
_ENVIRONMENT = (
    "POLARS_AUTO_STRUCTIFY",
    "POLARS_GEOPARQUET_READ",
    "POLARS_GEOPARQUET_WRITE",
    "POLARS_IGNORE_TIMEZONE_PARSE_ERROR",
    "POLARS_IMPORT_INTERVAL_AS_STRUCT",
    "POLARS_UNKNOWN_EXTENSION_TYPE_BEHAVIOR",
)

# In an encoded step: what names a column or a bin after a number, makes a struct, or makes text.
_LABELS = re.compile(rb"Hist|Cut|Bin(?!ary)|ToDummies")
_STRUCT = re.compile(rb"Struct")
_TEXT = re.compile(rb"String|Format")


def result_settings() -> dict[str, object]:
    """Those that can change a result, by the name of their `pl.Config` method or variable."""
    state = pl.Config.state()
    settings = {name: state[name] for name in (*_FORMATTING, "set_trim_decimal_zeros")}
    return {**settings, **{name: os.environ.get(name) for name in _ENVIRONMENT}}


class UdfHashes(NamedTuple):
    """Hashes of a UDF's code and variables. The values stay local, since one may be a secret."""

    name: str
    is_source: bool
    hashes: dict[str, bytes]
    hash_seed_use: str | None
    # Differs where the seed does.
    sample_hash: int


class ObservedState(NamedTuple):
    """One rank's Polars settings and UDF hashes for a query, which all ranks compare."""

    settings: dict[str, object]
    functions: list[UdfHashes]
    # Only for a query that draws random numbers: equal observations travel as one.
    process: bytes | None


def observe(
    roots: Sequence[Step], plan: LogicalPlan, settings: Mapping[str, object]
) -> ObservedState:
    steps = inputs_first(roots)
    udfs = [udf for step in steps for udf in udfs_of(step)]
    schemas = {id(each.schema): each.schema for each in plan.operators}
    every = [*itertools.chain.from_iterable(schema.values() for schema in schemas.values())]
    dtypes = [*dict(zip(map(id, every), every, strict=True)).values()]
    if not _may_format_values(steps, dtypes):
        settings = {name: value for name, value in settings.items() if name not in _FORMATTING}
    zones = {zone for dtype in dtypes for zone in zones_in(dtype)} if udfs else set()
    process = THIS_PROCESS if draws_random_numbers(roots) else None
    hashes = {udf: _observe(udf, zones) for udf in dict.fromkeys(udfs)}
    return ObservedState(dict(settings), [hashes[udf] for udf in udfs], process)


def draws_random_numbers(roots: Sequence[Step]) -> bool:
    udfs = (udf for step in inputs_first(roots) for udf in udfs_of(step))
    draws = any(udf.calls("sample") or udf.calls("shuffle") for udf in udfs)
    return draws or any(root.is_random for root in roots)


def _may_format_values(steps: Sequence[Step], dtypes: Sequence[pl.DataType]) -> bool:
    """If not, a rank may have its own way to print numbers."""
    if any(not step.known or step.kind == "Pivot" for step in steps):
        return True

    def has(words: re.Pattern[bytes]) -> bool:
        return any(words.search(step.encoded_fields) for step in steps if step.kind != "Scan")

    is_nested = has(_STRUCT) or any(each.is_nested() for each in dtypes)
    return has(_LABELS) or (is_nested and has(_TEXT))


def _observe(udf: UdfSummary, zones: set[str]) -> UdfHashes:
    use = udf.hash_seed_use
    return UdfHashes(udf.name, udf.is_source, udf.hashes(zones), use, hash("seed") if use else 0)


def require_agreement(by_rank: Sequence[ObservedState]) -> None:
    first = by_rank[0]
    if by_rank.count(first) == len(by_rank):  # Equal states arrive as one object, so it is quick.
        return
    for rank, state in enumerate(by_rank):
        if (name := _first_difference(first.settings, state.settings)) is not None:
            setting = name if name.isupper() else f"pl.Config.{name}"
            raise CollectiveMismatchError(
                f"{setting} is {first.settings.get(name)!r} on rank 0 but "
                f"{state.settings.get(name)!r} on rank {rank}, and it can change this query's "
                "result; set it on all ranks, or only around what one rank prints"
            )
        for ours, theirs in zip_longest(first.functions, state.functions):
            if ours != theirs:
                raise CollectiveMismatchError(_difference(ours or theirs, theirs or ours, rank))


def _first_difference(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str | None:
    return next((name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)), None)


def _difference(ours: UdfHashes, theirs: UdfHashes, rank: int) -> str:
    what = _first_difference(ours.hashes, theirs.hashes)
    if what is None and ours.sample_hash != theirs.sample_hash:
        return (
            f"the function {ours.name} {ours.hash_seed_use}, and rank {rank} has another hash seed "
            "than rank 0, so equal values would give different results. Start the job with "
            "`polars-spmd run`, or set PYTHONHASHSEED to one number on all ranks; if the result "
            "does not depend on it, wrap the function in polars_spmd.rank_local"
        )
    if what == ITEMS:
        return (
            f"from_map of the function {ours.name} has other items on rank {rank} than on rank 0, "
            "or has them in another order. Give every rank all of them: sort them, or make them "
            "on one rank and share them with comm.broadcast"
        )
    kind = "Python source" if ours.is_source else "function"
    cause = (
        f"in the {kind} {ours.name}, {what or 'the code'} differs between rank 0 and rank {rank}"
    )
    if ours.is_source:
        return (
            f"{cause}, and only rank 0 would read it. If each rank has rows of its own, use "
            "engine.partitioned(source); if rank 0's are meant, wrap the function in "
            "polars_spmd.rank_local"
        )
    remedy = "Make it on one rank and share it with comm.broadcast"
    if what is not None and what.startswith(TIME_ZONES):
        remedy = "Give all hosts the same TZ and time-zone data"
    elif what is not None and what.startswith(ORDER):
        remedy = "Sort it; or, if it comes from a set, give all ranks one PYTHONHASHSEED"
    return f"{cause}. {remedy}; if it is meant, wrap the function in polars_spmd.rank_local"
