"""Renumbers SQL's temporary columns. Polars counts them for each process, so ranks disagree."""

import re
from typing import Any

from polars_spmd.streaming.dsl.document import Document

_PREFIX = "_POLARS_TMP_"
_NAME = re.compile(rf"{_PREFIX}(?:SQL_|SPMD_)?\d+")


def renumber_temporary_names(document: Document) -> None:
    """Number them, in place, in the order in which they appear."""
    if _PREFIX.encode() not in document.encoded:
        return
    numbers: dict[str, int] = {}

    def new_name(match: re.Match[str]) -> str:
        # Under a tag of its own, so that no name that Polars makes later is the same.
        return f"{_PREFIX}SPMD_{numbers.setdefault(match[0], len(numbers))}"

    def renamed(value: Any) -> Any:
        if isinstance(value, str):
            return _NAME.sub(new_name, value)
        if isinstance(value, list):
            return [renamed(each) for each in value]
        if isinstance(value, dict):
            return {renamed(key): renamed(each) for key, each in value.items()}
        return value

    for node in document.nodes:
        node.update(renamed(node))
