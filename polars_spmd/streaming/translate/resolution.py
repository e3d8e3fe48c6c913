"""What rank 0 looks up once for all ranks: the versions and files of a query's tables.

A resolution is pickled, and holds no credentials. Where none is handed to a step, as in `explain`
or on one rank, translation looks it up itself.
"""

from collections.abc import Sequence
from typing import Any

from polars_spmd.common.graph import inputs_first
from polars_spmd.streaming.dsl.steps import Step
from polars_spmd.streaming.translate import tables


def steps_to_resolve(roots: Sequence[Step]) -> list[Step]:
    """The same on all ranks whose plans are equal."""
    return [step for step in inputs_first(roots) if tables.is_table_step(step)]


def resolve(roots: Sequence[Step]) -> list[Any]:
    """Look up the steps that have no resolution yet, inputs first. Returns those of all."""
    steps = steps_to_resolve(roots)
    for step in steps:
        if step.resolution is None:
            step.resolution = tables.resolve(step, roots)
    return [step.resolution for step in steps]


def adopt(roots: Sequence[Step], resolutions: Sequence[Any]) -> None:
    for step, found in zip(steps_to_resolve(roots), resolutions, strict=True):
        step.resolution = found
