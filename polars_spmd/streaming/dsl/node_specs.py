"""The kinds of plan node that can be translated, and which of their fields are inputs."""

from dataclasses import dataclass
from typing import Any

from polars_spmd.common.caching import cached_property

PlanNode = dict[str, Any]


@dataclass(frozen=True)
class NodeSpec:
    """The names of a plan node's fields, separated by spaces: inputs, the rest, and its frame."""

    inputs: str = ""
    others: str = ""
    frame: str = ""

    @cached_property
    def _required_and_known(self) -> tuple[set[str], set[str]]:
        inputs = set(self.inputs.split())
        return inputs, {*inputs, *self.others.split(), self.frame}

    def knows(self, fields: Any) -> bool:
        required, known = self._required_and_known
        return isinstance(fields, dict) and required <= fields.keys() <= known


# An unknown field may hold an input, so a node with one is never taken apart.
_SPECS = {
    "Cache": NodeSpec("input", "id"),
    "DataFrameScan": NodeSpec("", "schema", frame="df"),
    "Distinct": NodeSpec("input", "options"),
    "Filter": NodeSpec("input", "predicate"),
    "Gather": NodeSpec("input idxs", "null_on_oob"),
    "GroupBy": NodeSpec("input", "keys aggs predicates maintain_order options apply"),
    "HConcat": NodeSpec("inputs", "options"),
    "HStack": NodeSpec("input", "exprs options"),
    "IR": NodeSpec("dsl", "version"),
    "Join": NodeSpec("input_left input_right", "condition options"),
    "MapFunction": NodeSpec("input", "function"),
    "MatchToSchema": NodeSpec("input", "match_schema per_column extra_columns"),
    "MergeSorted": NodeSpec("input_left input_right", "key maintain_order"),
    "PipeWithSchema": NodeSpec("input", "callback"),
    "Pivot": NodeSpec(
        "input", "on index values agg maintain_order separator column_naming", frame="on_columns"
    ),
    "PythonScan": NodeSpec("", "options"),
    "Resolver": NodeSpec("", "resolver resolver_schema"),
    "Scan": NodeSpec("", "sources unified_scan_args scan_type"),
    "Select": NodeSpec("input", "expr options"),
    "Sink": NodeSpec("input", "payload"),
    "SinkMultiple": NodeSpec("inputs"),
    "Slice": NodeSpec("input", "slice offset len"),
    "Sort": NodeSpec("input", "by_column slice sort_options"),
    "SQL": NodeSpec("relations catalog_tables", "query"),
    "Union": NodeSpec("inputs", "args"),
}


def spec_of(node: PlanNode) -> NodeSpec | None:
    ((kind, fields),) = node.items()
    spec = _SPECS.get(kind)
    if spec is None or not spec.knows(fields):
        return None
    return spec if kind != "Resolver" or _is_database(fields) else None


def _is_database(fields: dict[str, Any]) -> bool:
    """Any other resolver may stand for a plan of any steps."""
    match fields:
        case {"resolver": {"variant": {"Ffi": {"package": "polars_database"}}}}:
            return True
    return False
