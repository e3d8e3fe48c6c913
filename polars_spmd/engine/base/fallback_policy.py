"""Tells the user about the parts of a query that run on one rank, or not on the GPU."""

from typing import Literal

from polars_spmd.common.errors import FallbackError, FallbackWarning
from polars_spmd.common.text import escaped
from polars_spmd.engine.host.call_site import Warn
from polars_spmd.streaming.planner.logical import LogicalPlan
from polars_spmd.streaming.runtime.settings import Device

FallbackPolicy = Literal["warn", "raise", "silent"]


def report_fallback(policy: FallbackPolicy, warn: Warn, cause: str, allow: str, then: str) -> None:
    """An error says what the user may `allow`; a warning says what happens `then`."""
    if policy == "raise":
        raise FallbackError(f"{cause}. Rewrite it, or allow {allow} with fallback='warn'")
    if policy == "warn":
        warn(f"{cause}. {then}", FallbackWarning)


def report_gather(policy: FallbackPolicy, warn: Warn, label: str, reason: str) -> None:
    cause = escaped(f"{label} cannot be distributed: {reason}")
    then = "Rank 0 runs it alone, on all its input"
    report_fallback(policy, warn, cause, "rank 0 to run it", then)


def report_fallbacks(plan: LogicalPlan, policy: FallbackPolicy, warn: Warn) -> None:
    for label, reason in dict.fromkeys((each.label, each.reason) for each in plan.fallbacks):
        report_gather(policy, warn, label, reason)


def report_cpu_run(
    device: Device, policy: FallbackPolicy, warn: Warn, what: str, reason: str
) -> None:
    cause = escaped(f"{what} cannot run on the GPU: {reason}")
    if device.forbids_cpu:
        raise FallbackError(f"{cause}. Rewrite it, or allow the CPU with raise_on_fail=False")
    report_fallback(policy, warn, cause, "the CPU", "Its fragment runs on the CPU")
