"""Profiles as a DataFrame."""

from collections.abc import Iterable

import polars as pl

from polars_spmd.streaming.runtime.records import Profile

_SCHEMA = pl.Schema(
    {
        "query": pl.String(),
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
        (
            profile.query,
            profile.call,
            profile.location,
            profile.status,
            profile.error,
            profile.rank,
            step.kind,
            step.fragment,
            step.exchange,
            step.description,
            "; ".join(step.strategy) or None,
            round((profile.began + step.start) * 1e6),
            step.seconds,
            step.waiting_seconds,
            step.rows,
            step.bytes,
            step.sent_rows,
            step.sent_bytes,
            step.spilled_bytes,
        )
        for profile in profiles
        for step in profile.steps
    ]
    return pl.DataFrame(rows, schema=_SCHEMA, orient="row")
