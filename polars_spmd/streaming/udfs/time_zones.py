"""Hashes the time-zone data that Python takes from its host. Polars carries its own."""

import datetime as dt
import functools
import hashlib
import os
import time
import zoneinfo
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import polars as pl

from polars_spmd.common.dtypes import nested_types

# Functions and methods whose result depends on the host's own zone.
LOCAL_TIME = {
    "astimezone",
    "ctime",
    "fromtimestamp",
    "localtime",
    "mktime",
    "now",
    "timestamp",
    "today",
}

_DAY = 24 * 60 * 60
_DAYS = range(0, 70 * 365 * _DAY, _DAY)


def zones_in(dtype: Any) -> Iterator[str]:
    return (e.time_zone for e in nested_types(dtype) if isinstance(e, pl.Datetime) and e.time_zone)


def rules_of(key: str) -> bytes:
    """A hash of the zone's daily offsets from 1970 on. Its file can differ where they do not."""
    try:
        return _rules(zoneinfo.ZoneInfo(key))
    except (zoneinfo.ZoneInfoNotFoundError, ValueError):
        return b""


@functools.lru_cache(1024)
def _rules(zone: zoneinfo.ZoneInfo) -> bytes:
    return _hashed([dt.datetime.fromtimestamp(day, zone).utcoffset() for day in _DAYS])


def local_rules() -> bytes:
    return _local_rules(os.environ.get("TZ"), time.tzname)


@functools.lru_cache(8)
def _local_rules(*_settings: object) -> bytes:
    return _hashed([time.localtime(day).tm_gmtoff for day in _DAYS])


def _hashed(offsets: list[Any]) -> bytes:
    return hashlib.sha256(repr(offsets).encode()).digest()


def database_version() -> bytes:
    """Of the data that `zoneinfo` finds first, for code that picks a zone by a value."""
    for index in (Path(folder, "tzdata.zi") for folder in zoneinfo.TZPATH):
        if index.exists():
            with index.open("rb") as file:
                return file.readline()
    return next((each.version.encode() for each in metadata.distributions(name="tzdata")), b"")
