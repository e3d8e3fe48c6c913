"""Tells the user about the parts of a query that run on one rank, or not on the GPU."""

import warnings
from typing import Literal

from polars_spmd.common.errors import FallbackError, FallbackWarning
from polars_spmd.common.text import escaped
from polars_spmd.engine.host.call_site import levels_up_to_the_user
from polars_spmd.streaming.planner.labels import Labels
from polars_spmd.streaming.planner.plan import Plan

FallbackPolicy = Literal["warn", "raise", "silent"]


def report_fallbacks(plan: Plan, policy: FallbackPolicy) -> None:
    causes = (f"{each.label} cannot be distributed: {each.reason}" for each in plan.fallbacks)
    for cause in dict.fromkeys(map(escaped, causes)):
        if policy == "raise":
            raise FallbackError(
                f"{cause}. Rewrite it, or allow rank 0 to run it with fallback='warn'"
            )
        if policy == "warn":
            message = f"{cause}. Rank 0 runs it alone, on all its input"
            warnings.warn(message, FallbackWarning, stacklevel=levels_up_to_the_user())
    refusals = (each for each in plan.on_cpu.values() if each.refused is not None)
    for each in dict.fromkeys(refusals):
        assert each.refused is not None
        labels = Labels(stage.operator for stage in plan.stages)
        report_cpu_run(plan, policy, labels.describe(each.refused), each.reason)


def report_cpu_run(plan: Plan, policy: FallbackPolicy, what: str, reason: str) -> None:
    assert plan.settings.device is not None
    cause = escaped(f"{what} cannot run on the GPU: {reason}")
    if plan.settings.device.forbids_cpu:
        raise FallbackError(f"{cause}. Rewrite it, or allow the CPU with raise_on_fail=False")
    if policy == "raise":
        raise FallbackError(f"{cause}. Rewrite it, or allow the CPU with fallback='warn'")
    if policy == "warn":
        message = f"{cause}. Its fragment runs on the CPU"
        warnings.warn(message, FallbackWarning, stacklevel=levels_up_to_the_user())
