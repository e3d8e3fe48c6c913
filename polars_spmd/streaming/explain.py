"""A plan as text."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from polars_spmd.streaming.exchanges import Exchange
from polars_spmd.streaming.fragments import fragments_of
from polars_spmd.streaming.graph import count_readers
from polars_spmd.streaming.planner import Plan


def explain(plan: Plan) -> str:
    """Fragments as written, each with the exchanges that may feed it."""
    readers = count_readers(stage.operator for stage in plan.stages)
    lines = []
    for fragment in fragments_of(plan):
        sources = ", ".join(map(str, fragment.sources))
        lines.append(f"fragment {fragment.number}" + (f", from {sources}" if sources else ""))
        lines += _exchange_lines(fragment.exchanges)
        for operator in fragment.operators:
            shared = f" (runs once for {readers[operator]} readers)" * (readers[operator] > 1)
            lines.append(f"  {operator.describe()}{shared}")
    return "\n".join(lines)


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
