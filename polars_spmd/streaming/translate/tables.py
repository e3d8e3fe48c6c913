"""Resolves and translates the steps that read or write Delta and Iceberg tables."""

from collections.abc import Sequence
from typing import Any

from polars_spmd.streaming.dsl.steps import Step, TableScanStep


def is_table_step(step: Step) -> bool:
    return isinstance(step, TableScanStep)


def resolve(step: Step, roots: Sequence[Step]) -> Any:
    return True
