"""Refuses a sink to a path that cannot be redirected, and so could leave half its output."""

import json
from collections.abc import Iterator
from contextlib import suppress

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.common.errors import SPMDError
from polars_spmd.streaming.dsl.references import References
from polars_spmd.streaming.storage.paths import is_stream, local_path


def unstaged_error(reason: str) -> SPMDError:
    return SPMDError(
        f"this sink cannot be staged, so a failure could destroy the earlier output: {reason}. "
        "Nothing was written. If it has lazy=True, call it without, or give the query paths "
        "instead of open files; or write on one rank, with engine='streaming'"
    )


def refuse_unstaged(whole: pl.LazyFrame, reason: str) -> None:
    """For a plan that has to run as it is. File objects, devices and callbacks may."""
    if whole.collect_schema():
        return
    for payload in _sinks_of(whole):
        ((kind, options),) = json.loads(payload).items()
        path = local_path(options["target"]["inner"]) if kind == "File" else None
        if kind in ("File", "Partitioned") and not (path and is_stream(path)):
            raise unstaged_error(reason)


def _sinks_of(whole: pl.LazyFrame) -> Iterator[str]:
    plan = polars_compat.visit(whole)
    for node in (plan.get_node(), *plan.get_inputs()):
        plan.set_node(node)
        # Polars shows neither a group of sinks, nor a sink to a file object.
        with suppress(NotImplementedError, ValueError), References().instead_of_pickles():
            if payload := getattr(plan.view_current_node(), "payload", None):
                yield payload
