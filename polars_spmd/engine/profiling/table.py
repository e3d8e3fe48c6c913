"""Turns profiles into a DataFrame with a row for each step."""

from collections.abc import Iterable
from operator import itemgetter

import polars as pl
from msgspec.structs import asdict

from polars_spmd.streaming.runtime.records import DRIVER, Profile

_SCHEMA = pl.Schema(
    {
        "query": pl.String(),
        "name": pl.String(),
        "call": pl.String(),
        "location": pl.String(),
        "status": pl.String(),
        "error": pl.String(),
        "rank": pl.Int64(),
        "step": pl.String(),
        "fragment": pl.Int64(),
        "exchange": pl.Int64(),
        "description": pl.String(),
        "strategy": pl.String(),
        "start": pl.Datetime("us", "UTC"),
        "seconds": pl.Float64(),
        "waiting_seconds": pl.Float64(),
        "rows": pl.Int64(),
        "bytes": pl.Int64(),
        "sent_rows": pl.Int64(),
        "sent_bytes": pl.Int64(),
        "spilled_bytes": pl.Int64(),
    }
)


def profile_table(profiles: Iterable[Profile]) -> pl.DataFrame:
    rows = [
        asdict(profile)
        | asdict(step)
        | {
            "rank": None if profile.rank == DRIVER else profile.rank,
            "step": step.kind,
            "strategy": "; ".join(step.strategy) or None,
            "start": round((profile.began + step.start) * 1e6),
        }
        for profile in profiles
        for step in profile.steps
    ]
    return pl.DataFrame(list(map(itemgetter(*_SCHEMA), rows)), schema=_SCHEMA, orient="row")
