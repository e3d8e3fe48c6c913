"""Compacts frames before they are copied to the GPU, and restores their types afterwards."""

import polars as pl

from polars_spmd.streaming.gpu.conditions import Differs


def compacted(rows: pl.DataFrame) -> pl.DataFrame:
    """cuDF uploads, for each chunk, all the buffers that its strings point into."""
    rows = rows.rechunk()
    return pl.DataFrame([_copied(each) if _has_slack(each) else each for each in rows])


def _has_slack(column: pl.Series) -> bool:
    if pl.String not in pl.datatypes.unpack_dtypes(column.dtype):
        return False
    held = column.to_arrow(compat_level=pl.CompatLevel.newest()).get_total_buffer_size()
    # `estimated_size` counts only the characters, and a view takes 16 bytes.
    return bool(held > 1.25 * (column.estimated_size() + 16 * len(column)))


def _copied(column: pl.Series) -> pl.Series:
    # Gathering leaves out the items of other lists, and the oldest layout those of other strings.
    own = column.gather(pl.int_range(len(column), eager=True))
    return pl.Series(column.name, own.to_arrow(compat_level=pl.CompatLevel.oldest()))


def relabelled(rows: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """cuDF's `rows`, with the precisions and time zones that Polars gives them.

    They are no part of cuDF's own types, so it skips a cast that changes nothing else.
    """
    if rows.columns == schema.names():
        names = [name for name, dtype in rows.schema.items() if dtype in (pl.Decimal, pl.Datetime)]
        rows = rows.with_columns(rows[name].cast(schema[name]) for name in names)
    if rows.schema != schema:
        raise Differs("cuDF has given other columns or types than Polars declares")
    return rows
