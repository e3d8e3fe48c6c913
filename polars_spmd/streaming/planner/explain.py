"""Shows a physical plan as text."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from polars_spmd.common.graph import count_readers
from polars_spmd.common.text import escaped
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.planner.labels import Labels
from polars_spmd.streaming.planner.physical import PhysicalPlan
from polars_spmd.streaming.runtime.exchanges import Exchange


def explain(plan: PhysicalPlan) -> str:
    """Fragments as written, each with the exchanges that may feed it."""
    readers = count_readers(plan.operators)
    labels = Labels(plan.operators)
    lines = []
    for fragment in plan.fragments():
        sources = f", from {', '.join(map(str, fragment.sources))}" if fragment.sources else ""
        lines.append(f"fragment {fragment.number}{sources}{_place(plan, fragment.operators[0])}")
        if len(fragment.stage.strategies) > 1:
            lines.append(f"  strategies: {', '.join(fragment.stage.strategies)}")
        lines += map(labels.show, _exchange_lines(fragment.stage.exchanges))
        for operator in fragment.operators:
            count = readers[operator]
            shared = f" (runs once for {count} readers)" if count > 1 else ""
            lines.append(f"  {labels.describe(operator)}{shared}")
    return "\n".join(map(escaped, lines))


def _place(plan: PhysicalPlan, operator: Operator) -> str:
    if plan.logical.settings.device is None:
        return ""
    on_cpu = plan.on_cpu.get(operator)
    return ", on the GPU" if on_cpu is None else f", on the CPU: {on_cpu.reason}"


def _exchange_lines(exchanges: Sequence[Exchange]) -> Iterator[str]:
    minor: defaultdict[str, list[str]] = defaultdict(list)
    for each in exchanges:
        if each.is_minor:
            minor[each.purpose].append(str(each.index))
        else:
            yield f"  exchange {each.index}, {each.kind.value}: {each.purpose}"
    if minor:
        uses = (f"{purpose} ({', '.join(indexes)})" for purpose, indexes in minor.items())
        yield f"  exchanges if needed: {', '.join(uses)}"
