"""What rank 0 looks up once for all ranks: the versions and files of a query's tables and objects.

A resolution is pickled, and holds no credentials. Where none is handed to a step, as in `explain`,
translation looks up a table itself, and Polars lists a scan.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from polars_spmd.common import polars_tables
from polars_spmd.common.graph import inputs_first
from polars_spmd.streaming.dsl.steps import Step, TableScanStep
from polars_spmd.streaming.scans.listing import ListedScan
from polars_spmd.streaming.storage.leases import Check
from polars_spmd.streaming.storage.objects import in_parallel
from polars_spmd.streaming.storage.paths import local_path
from polars_spmd.streaming.translate import remote_scans, tables


def steps_to_resolve(roots: Sequence[Step]) -> list[Step]:
    """The same on all ranks whose plans are equal."""
    steps = inputs_first(roots)
    return [e for e in steps if tables.is_table_step(e) or remote_scans.is_remote_step(e)]


def resolve(roots: Sequence[Step], check: Check | None = None) -> list[Any]:
    """Look up the steps that have no resolution yet, inputs first. Returns those of all.

    Scans of files are listed only with a `check`, which can end their wait for a commit.
    """
    steps = steps_to_resolve(roots)
    scans = [e for e in steps if e.resolution is None and not tables.is_table_step(e)]
    if scans and check is not None:
        for step, listed in zip(scans, remote_scans.resolve(scans, check), strict=True):
            step.resolution = listed

    def resolve_table(step: Step) -> None:
        if step.resolution is None and tables.is_table_step(step):
            step.resolution = tables.resolve(step, roots)

    # Each takes several round trips. Two threads could load two versions into one handle.
    remote = {id(e.handle): e for e in steps if isinstance(e, TableScanStep) and _is_remote(e)}
    in_parallel(resolve_table, [*remote.values()])
    for step in steps:
        resolve_table(step)
    return [step.resolution for step in steps]


def _is_remote(step: TableScanStep) -> bool:
    return local_path(polars_tables.location_of(step.handle)) is None


def guess(roots: Sequence[Step]) -> remote_scans.Guess | None:
    """For a query that has only scans of files to look up."""
    steps = steps_to_resolve(roots)
    is_plain = all(each.resolution is None and not tables.is_table_step(each) for each in steps)
    return remote_scans.guess(steps) if is_plain else None


def for_other_ranks(resolutions: Sequence[Any]) -> list[Any]:
    return [replace(e, scan=None) if isinstance(e, ListedScan) else e for e in resolutions]


def listed_scans(roots: Sequence[Step]) -> list[Step]:
    """The steps whose objects have been listed."""
    steps = inputs_first(roots)
    return [e for e in steps if isinstance(e.resolution, ListedScan) and e.resolution.urls]


def adopt(roots: Sequence[Step], resolutions: Sequence[Any]) -> None:
    for step, found in zip(steps_to_resolve(roots), resolutions, strict=True):
        step.resolution = found
        if isinstance(step, TableScanStep):
            polars_tables.pin(step.handle, found.loaded_version)
