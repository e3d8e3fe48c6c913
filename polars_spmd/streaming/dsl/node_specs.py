"""The kinds of plan node that the reader knows, and which of their fields are inputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from polars_spmd.streaming.dsl.document import Document, Node


@dataclass(frozen=True)
class Layout:
    inputs: str = ""
    others: str = ""
    frame: str = ""

    def knows(self, fields: Any) -> bool:
        inputs = self.inputs.split()
        known = {*inputs, *self.others.split(), self.frame}
        return isinstance(fields, dict) and set(inputs) <= fields.keys() <= known


# An unknown field may hold an input, so a node with one is never taken apart.
_LAYOUTS = {
    "Cache": Layout("input", "id"),
    "DataFrameScan": Layout("", "schema", frame="df"),
    "Distinct": Layout("input", "options"),
    "Filter": Layout("input", "predicate"),
    "Gather": Layout("input idxs", "null_on_oob"),
    "GroupBy": Layout("input", "keys aggs predicates maintain_order options apply"),
    "HConcat": Layout("inputs", "options"),
    "HStack": Layout("input", "exprs options"),
    "IR": Layout("dsl", "version"),
    "Join": Layout("input_left input_right", "condition options"),
    "MapFunction": Layout("input", "function"),
    "MatchToSchema": Layout("input", "match_schema per_column extra_columns"),
    "MergeSorted": Layout("input_left input_right", "key maintain_order"),
    "PipeWithSchema": Layout("input", "callback"),
    "Pivot": Layout(
        "input", "on index values agg maintain_order separator column_naming", frame="on_columns"
    ),
    "PythonScan": Layout("", "options"),
    "Scan": Layout("", "sources unified_scan_args scan_type"),
    "Select": Layout("input", "expr options"),
    "Sink": Layout("input", "payload"),
    "SinkMultiple": Layout("inputs"),
    "Slice": Layout("input", "slice offset len"),
    "Sort": Layout("input", "by_column slice sort_options"),
    "SQL": Layout("relations catalog_tables", "query"),
    "Union": Layout("inputs", "args"),
}


def layout_of(node: Node) -> Layout | None:
    ((kind, fields),) = node.items()
    layout = _LAYOUTS.get(kind)
    return layout if layout is not None and layout.knows(fields) else None


def input_nodes(document: Document, node: Node) -> Iterator[Node]:
    ((kind, fields),) = node.items()
    layout = layout_of(node)
    for name in layout.inputs.split() if layout else ():
        value = fields[name]
        if kind == "SQL":
            value = [key for *_, key in value]
        yield from map(document.node, value if isinstance(value, list) else [value])


def all_nodes(document: Document) -> Iterator[Node]:
    """With those that stand in place of a key."""
    pending = document.nodes
    seen = set(map(id, pending))
    while pending:
        node = pending.pop()
        yield node
        pending += [each for each in input_nodes(document, node) if id(each) not in seen]


def scans_in(document: Document) -> list[Node]:
    return [node["Scan"] for node in all_nodes(document) if "Scan" in node]
