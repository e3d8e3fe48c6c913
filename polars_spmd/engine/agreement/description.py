"""Describes a query as text, so that a mismatch is reported by the first line that differs."""

from collections.abc import Iterator, Sequence
from typing import Any

from polars_spmd.collectives.protocol.ids import PLACE
from polars_spmd.common.graph import inputs_first
from polars_spmd.common.text import escaped
from polars_spmd.streaming.dsl import fingerprint
from polars_spmd.streaming.dsl.steps import Step
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.planner.labels import Labels
from polars_spmd.streaming.translate import translate


def describe_query(roots: Sequence[Step], options: str, place: str) -> str:
    """First each step as `explain` shows it, then the details that it leaves out."""
    steps = inputs_first(roots)
    shown = dict(zip(steps, _as_explained(steps), strict=True))
    details = (
        f"{shown[step][:100]}, with {escaped(detail)}"
        for step, parts in fingerprint.parts_by_step(roots).items()
        for detail in _leaves(parts, "")
    )
    return "\n".join([PLACE + place, *shown.values(), "(the end of the query)", *details, options])


def _as_explained(steps: Sequence[Step]) -> Iterator[str]:
    """Translated again, since the optimiser lets a later step change an earlier one."""
    results = translate(steps)
    labels = Labels(inputs_first(results))
    seen: set[Operator] = set()
    for result in results:
        own, pending = [], [result]
        while pending:
            if (operator := pending.pop()) not in seen:
                seen.add(operator)
                own.append(operator)
                pending += operator.inputs
        yield escaped("; ".join(map(labels.describe, reversed(own or [result]))))


def _leaves(value: Any, name: str) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for key, each in value.items():
            yield from _leaves(each, key)
    elif isinstance(value, list) and value:
        for each in value:
            yield from _leaves(each, name)
    else:
        yield f"{name} = {value!r}"
