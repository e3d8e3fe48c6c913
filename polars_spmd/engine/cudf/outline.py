"""Describes a cudf-polars plan for ranks to compare, without its literals, frames and paths."""

import dataclasses
import enum
from typing import Any

from cudf_polars.containers import DataType
from cudf_polars.dsl import expr, ir
from cudf_polars.dsl.traversal import post_traversal

# What each rank may have its own of. A cache's key is drawn at random.
_OWN = {
    ir.Cache: {"key"},
    ir.DataFrameScan: {"df", "projection"},
    ir.PythonScan: {"options"},
    ir.Scan: {"cloud_options", "paths"},
    ir.Sink: {"cloud_options", "path"},
}


def outline(plan: ir.IR) -> list[str]:
    """A line for each step, after those of its inputs."""
    numbers: dict[ir.IR, int] = {}
    lines = []
    for number, step in enumerate(post_traversal([plan])):
        numbers[step] = number
        inputs = "".join(f" from step {numbers[child]}" for child in step.children)
        lines.append(f"{type(step).__name__}({', '.join(_fields(step))}){inputs}")
    return lines


def _fields(node: Any) -> list[str]:
    own = _OWN.get(type(node), set())
    shown = (name for name in node._non_child if name not in own and name != "dtype")
    return [f"{name}={_text(getattr(node, name))}" for name in shown]


def _text(value: Any) -> str:
    """The same in every process. Text is quoted, so a name cannot pass for anything else."""
    match value:
        case expr.Col():
            return f"col({value.name!r})"
        case expr.Literal() | expr.LiteralColumn():
            return "literal"
        case expr.Expr():
            parts = [*_fields(value), *map(_text, value.children)]
            return f"{type(value).__name__}({', '.join(parts)}): {_text(value.dtype)}"
        case expr.NamedExpr():
            return f"{value.name!r} = {_text(value.value)}"
        case DataType():
            return repr(value.polars_type)
        case enum.Enum():
            return value.name
        case dict():
            return f"{{{', '.join(f'{_text(k)}: {_text(v)}' for k, v in value.items())}}}"
        case set() | frozenset():
            return f"{{{', '.join(sorted(map(_text, value)))}}}"
        case list() | tuple():
            return f"[{', '.join(map(_text, value))}]"
    if hasattr(value, "id"):  # A libcudf type, whose `repr` is its address.
        return str(value.id().name)
    return type(value).__name__ if dataclasses.is_dataclass(value) else repr(value)
