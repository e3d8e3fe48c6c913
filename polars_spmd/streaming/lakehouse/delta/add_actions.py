"""Describes a data file for Delta's log: its partition values and statistics."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import quote

import msgspec
import polars as pl

from polars_spmd.common.text import escaped
from polars_spmd.streaming.lakehouse.delta.scan import NULL_PARTITION
from polars_spmd.streaming.lakehouse.target import Layout, WrittenFile
from polars_spmd.streaming.scans.pruning import UNUSABLE

_INDEXED_COLUMNS = 32
_LONGEST_FOLDER_NAME = 255
_INFINITIES = {"inf": "Infinity", "-inf": "-Infinity"}
_JSON = msgspec.json.Encoder(decimal_format="number")


def partition_values(names: Sequence[str], keys: pl.DataFrame) -> dict[str, str | None]:
    values = dict(zip(names, map(_partition_text, keys.iter_columns()), strict=True))
    for name, text in values.items():
        if text == "":
            raise ValueError(
                f"the partition column {escaped(name)} has an empty string, which Delta's readers "
                "give back as null. Replace it with null or another text"
            )
    return values


def _partition_text(value: pl.Series) -> str | None:
    if isinstance(value.dtype, pl.Datetime):  # If it has a time zone, that is UTC.
        value = value.dt.to_string("%Y-%m-%d %H:%M:%S%.6f")
    text: str | None = value.cast(pl.String).item()
    return _INFINITIES.get(text or "", text) if value.dtype.is_float() else text


def hive_folder(values: Mapping[str, str | None]) -> str:
    """Readers take the values from the log, but for Polars 1, which takes them from here."""
    names = (
        f"{quote(name, safe='')}={NULL_PARTITION if text is None else quote(text, safe='')}"
        for name, text in values.items()
    )
    return "".join(f"{name}/" for name in names if len(name) <= _LONGEST_FOLDER_NAME)


def indexed_columns(layout: Layout, configuration: Mapping[str, str]) -> list[str]:
    """The top-level columns that get statistics."""
    names = layout.file_schema.names
    if chosen := configuration.get("delta.dataSkippingStatsColumns"):
        wanted = {each.strip().strip("`") for each in chosen.split(",")}
        names = [name for name in names if name in wanted]
    elif (
        count := int(configuration.get("delta.dataSkippingNumIndexedCols", _INDEXED_COLUMNS))
    ) >= 0:
        names = names[:count]
    return [name for name in names if not layout.schema[name].is_nested()]


def statistics_of(file: WrittenFile, layout: Layout, columns: Sequence[str]) -> str:
    """Bounds that could leave a value out are not given, and then no reader skips the file."""
    footer = file.footer
    groups = [footer.row_group(at) for at in range(footer.num_row_groups)]
    leaves = map(footer.schema.column, range(footer.num_columns))
    positions = {leaf.name: at for at, leaf in enumerate(leaves) if leaf.name == leaf.path}
    lows, highs, nulls = {}, {}, {}
    for name in columns:
        chunks = [group.column(positions[name]).statistics for group in groups]
        if not all(each and each.has_null_count for each in chunks):
            continue
        nulls[name] = sum(each.null_count for each in chunks)
        if name not in file.with_nan and layout.schema[name] != pl.Binary:
            with suppress(*UNUSABLE):
                lows[name], highs[name] = _bounds([each for each in chunks if each.num_values])
    counts = {"numRecords": footer.num_rows, "nullCount": nulls}
    return _JSON.encode(counts | {"minValues": lows, "maxValues": highs}).decode()


def _bounds(chunks: Sequence[Any]) -> Iterator[Any]:
    """A `ValueError` if there are none that JSON can hold."""
    if not all(each.has_min_max for each in chunks):
        raise ValueError("no bounds")
    low, high = min(each.min for each in chunks), max(each.max for each in chunks)
    if isinstance(low, float) and not (math.isfinite(low) and math.isfinite(high)):
        raise ValueError("not finite")
    if isinstance(low, datetime):  # The protocol has milliseconds, so the maximum is rounded up.
        return map(_milliseconds, (low, high + timedelta(microseconds=999)))
    return iter((low, high))


def _milliseconds(time: datetime) -> str:
    text = time.replace(tzinfo=None).isoformat(timespec="milliseconds")
    return f"{text}Z" if time.tzinfo else text
