"""A true claim about order changes no result, whichever operators and rewrites follow it."""

import itertools
import os

import polars as pl
from polars.testing import assert_frame_equal

from tests.support.ranks import check, cut, on_ranks

c = pl.col
ROWS = pl.select(v=pl.int_range(40)).with_columns(k=(c("v") * 17 + 5) % 23, g=c("v") % 3)
OTHER = pl.LazyFrame({"g": [2, 0, 1, 0], "w": [1, 2, 3, 4]})
SORTED = ROWS.sort("k", "v")

CLAIMS = {
    "expression": lambda _: ROWS.lazy().sort("k", "v").with_columns(c("k").set_sorted()),
    "descending": lambda _: (
        ROWS.lazy().sort("k", "v", descending=True).with_columns(c("k").set_sorted(descending=True))
    ),
    "frame": lambda _: ROWS.lazy().sort("k", "v").set_sorted("k"),
    "flag": lambda _: SORTED.lazy(),
    # Each part is sorted, and flagged so, but the table is not.
    "flagged parts": lambda spread: spread([each.sort("k", "v") for each in cut(ROWS, 25, 0)]),
}
STEPS = {
    "nothing": lambda q: q,
    "filter": lambda q: q.filter(c("v") % 5 > 0),
    "slice": lambda q: q.slice(3, 30),
    "reverse": lambda q: q.reverse(),
    "sort": lambda q: q.sort("v"),
    "top-k": lambda q: q.sort("v").head(20),
    "concat": lambda q: pl.concat([q, q]),
    "join": lambda q: q.join(OTHER, on="g"),
    "join in order": lambda q: q.join(OTHER, on="g", maintain_order="left"),
    "join on it": lambda q: q.join(q.select("k", w="v"), on="k"),
    "unique": lambda q: q.unique("v"),
    "group-by": lambda q: q.group_by("k", "g").agg(c("v").median()),
    "window": lambda q: q.with_columns(c("v").sum().over("g")),
    "rank": lambda q: q.with_columns(c("v").rank()),
    "shift": lambda q: q.with_columns(c("k").shift(2)),
    "claim in groups": lambda q: q.sort("k").group_by("g").agg(c("k").set_sorted().max()),
    "claim in a key": lambda q: q.sort("k").group_by(c("k").set_sorted()).len(),
    "claim in a filter": lambda q: q.sort("k").filter(c("k").set_sorted() > 7),
    "windows in time": lambda q: (
        q.sort("k").group_by_dynamic("k", every="4i", group_by="g").agg(c("v").sum())
    ),
}
# Each trusts a flag.
OBSERVERS = {
    "ends": lambda q: q.select(low=c("k").min(), high=c("k").max(), count=c("k").n_unique()),
    "groups": lambda q: q.group_by("k").len(),
    "comparison": lambda q: q.select("k").filter(c("k") > 11),
    "order": lambda q: q.select("k").sort("k").with_row_index(),
}


def test_the_ends_of_a_column_whose_sort_is_skipped():
    claimed = pl.LazyFrame({"k": [2, 3, 1]}).sort("k").with_columns(c("k").set_sorted())
    query = claimed.select(low=c("k").min(), high=c("k").max())
    assert on_ranks(lambda engine: query.collect(engine=engine).row(0), 3, "unforced")[0] == (1, 3)


def test_claims_around_every_operator():
    cases, strategies = list(itertools.product(CLAIMS, STEPS, OBSERVERS)), ["by size"]
    if "ALL_SORTED_FLAGS" in os.environ:
        strategies += ["shuffle", "spill"]
    else:
        cases = cases[::7]

    def query(spread, claim, step, observer):
        return OBSERVERS[observer](STEPS[step](CLAIMS[claim](spread)))

    def work(engine):
        def spread(parts):
            return engine.partitioned(parts[engine.rank])

        return [query(spread, *case).collect(engine=engine) for case in cases]

    for strategy in strategies:
        for case, found in zip(cases, on_ranks(work, 3, strategy)[0], strict=True):
            # Polars' own optimiser also drops some sorts under `set_sorted`.
            plain = query(lambda parts: pl.concat(parts).lazy(), *case)
            expected = plain.collect(engine="in-memory", optimizations=pl.QueryOptFlags.none())
            assert_frame_equal(found, expected, check_row_order=False)


def test_a_claim_inside_a_udf():
    def query(rows):
        claimed = rows.sort("k").map_batches(lambda batch: batch.set_sorted("k"), streamable=True)
        return claimed.select(pl.col("k").max())

    table = cut(pl.DataFrame({"k": [2, 9, 1, 4, 3]}), 3, 0)
    assert check(query, table, fallback="silent").item() == 9
