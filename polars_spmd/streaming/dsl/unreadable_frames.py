"""Finds and replaces the in-memory frames that Polars can serialise but not deserialise."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import polars as pl

from polars_spmd.collectives.serialization.frame_encoding import converted, needs_stand_in, stand_in
from polars_spmd.common import polars_compat
from polars_spmd.common.graph import dicts_in
from polars_spmd.common.polars_compat import IS_POLARS_1


def unreadable_scans(nodes: list[dict[str, Any]], encoded: bytes) -> list[dict[str, Any]]:
    """The nodes that scan such a frame, among `nodes` or inside them."""
    if b"Array" not in encoded and not (IS_POLARS_1 and b"Extension" in encoded):
        return []
    scans = (each for each in dicts_in(nodes) if isinstance(each.get("DataFrameScan"), dict))
    return [scan for scan in scans if any(map(_is_unreadable, dicts_in(scan)))]


def frames_to_replace(plan: pl.LazyFrame) -> Iterator[pl.DataFrame]:
    """Only Polars' resolved plan gives a frame without reading it from bytes."""
    visitor = polars_compat.visit(plan, pl.QueryOptFlags.none())
    pending, seen = [visitor.get_node()], set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        visitor.set_node(node)
        if inputs := visitor.get_inputs():
            pending += inputs
            continue
        with suppress(NotImplementedError):  # Another kind of scan, which it cannot show.
            if (rows := getattr(visitor.view_current_node(), "df", None)) is not None:
                frame = polars_compat.wrap_df(rows)
                if any(map(needs_stand_in, frame.dtypes)):
                    yield frame


def from_stand_ins(frame: pl.DataFrame) -> pl.LazyFrame:
    """A plan that gives `frame`: one `select` on a frame that Polars can read back."""
    there, back = [], []
    for at, (name, dtype) in enumerate(frame.schema.items()):
        readable = stand_in(dtype) if needs_stand_in(dtype) else dtype
        there.append(converted(pl.nth(at), dtype, readable).alias(str(at)))
        back.append(converted(pl.col(str(at)), readable, dtype).alias(name))
    return frame.lazy().select(there).collect(engine="in-memory").lazy().select(back)


def _is_unreadable(dtype: dict[str, Any]) -> bool:
    array = dtype.get("Array")
    return (isinstance(array, list) and array[-1] == 0) or (IS_POLARS_1 and "Extension" in dtype)
