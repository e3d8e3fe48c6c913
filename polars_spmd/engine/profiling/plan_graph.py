"""Draws a plan with Graphviz, for `show_graph`."""

import shutil
import textwrap
from collections.abc import Iterable, Iterator

from polars_spmd.common.text import displayable
from polars_spmd.streaming.operators.fallback import Fallback
from polars_spmd.streaming.planner.labels import Labels
from polars_spmd.streaming.planner.physical import Fragment, PhysicalPlan

_LINE_WIDTH = 72
# Graphviz reads backslashes and HTML entities even in a quoted label.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
_OPERATOR, _EXCHANGE, _FALLBACK = "white", "#dbe9f9", "#fbd5cf"


def to_dot(plan: PhysicalPlan) -> str:
    return "\n".join(_statements(plan))


def require_graphviz() -> None:
    if shutil.which("dot") is None:
        raise ImportError(
            "show_graph needs Graphviz, whose `dot` program is not on the PATH. Install it, as "
            "with `apt install graphviz`, `brew install graphviz` or `conda install graphviz`, or "
            "use raw_output=True for the graph's source, or engine.explain() for text"
        )


def _statements(plan: PhysicalPlan) -> Iterator[str]:
    """Rows flow upwards, as in Polars' own graphs."""
    yield "digraph plan {"
    yield '  graph [rankdir=BT, fontname="Helvetica", fontsize=11, ranksep=0.3, ordering=in];'
    yield '  node [shape=box, style=filled, fontname="Helvetica", fontsize=11, width=2.2];'
    yield '  edge [fontname="Helvetica", fontsize=10];'
    fragments = plan.fragments()
    labels = Labels(plan.operators)
    for fragment in fragments:
        yield from _cluster(fragment, labels)
        entrance = f"f{fragment.number}_0"
        if lines := list(map(labels.show, _exchange_lines(fragment))):
            yield f"  {_node(f'x{fragment.number}', lines, _EXCHANGE, rounded=True)}"
            yield f"  x{fragment.number} -> {entrance};"
            entrance = f"x{fragment.number}"
        for position, source in enumerate(fragment.sources):
            label = f' [label=" input {position + 1}"]' if len(fragment.sources) > 1 else ""
            yield f"  f{source}_{len(fragments[source].operators) - 1} -> {entrance}{label};"
    yield "}"


def _cluster(fragment: Fragment, labels: Labels) -> Iterator[str]:
    number = fragment.number
    yield f"  subgraph cluster_{number} {{"
    yield f'    label="fragment {number}"; labelloc=b; labeljust=l;'
    yield '    style=filled; fillcolor="#f2f2f2"; color="#bbbbbb";'
    for at, operator in enumerate(fragment.operators):
        colour = _FALLBACK if isinstance(operator, Fallback) else _OPERATOR
        yield f"    {_node(f'f{number}_{at}', [labels.describe(operator)], colour)}"
        if at:
            yield f"    f{number}_{at - 1} -> f{number}_{at};"
    yield "  }"


def _exchange_lines(fragment: Fragment) -> Iterator[str]:
    for each in fragment.stage.exchanges:
        if not each.is_minor:
            yield f"exchange {each.index}, {each.kind.value}: {each.purpose}"


def _node(name: str, texts: Iterable[str], colour: str, *, rounded: bool = False) -> str:
    lines = (
        line
        for text in texts
        for line in textwrap.wrap(displayable(text), _LINE_WIDTH, subsequent_indent="    ")
    )
    label = "".join(f"{line.translate(_ESCAPES)}\\l" for line in lines)
    style = ', style="filled,rounded"' if rounded else ""
    return f'{name} [label="{label}", fillcolor="{colour}"{style}];'
