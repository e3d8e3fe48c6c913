"""Joins are placed on the GPU after they have been reordered."""

import polars as pl
from polars.testing import assert_frame_equal

from tests.support.ranks import on_ranks

c = pl.col
SALES = pl.select(v=pl.int_range(600)).with_columns(k=c("v") % 60).lazy()
NAMES = pl.select(k=pl.int_range(60)).with_columns(g=c("k") % 7).lazy()
FEW = pl.select(g=pl.int_range(7), label=pl.int_range(7)).lazy().filter(c("label") == 3)
# cuDF refuses the last step.
QUERY = (
    SALES.join(NAMES, on="k")
    .join(FEW, on="g")
    .sort("v")
    .select(c("v").map_batches(lambda values: values * 2, pl.Int64, is_elementwise=True))
)


def fragments(strategy, **options):
    """What `explain` says, and rank 0's fragments that ran."""

    def work(engine):
        assert_frame_equal(QUERY.collect(engine=engine), QUERY.collect())
        return engine.explain(QUERY), engine.profiles().filter(step="fragment", rank=0)

    text, profile = on_ranks(work, 2, strategy, fallback="silent", **options)[0]
    own = c("description").str.replace("; with fragment.*", "")
    return text, profile.select("fragment", own, "strategy").sort("fragment")


def test_joins_are_reordered_as_on_the_cpu_although_a_step_is_refused(gpus):
    on_cpu, on_gpu = (
        fragments("sampled", local_engine=each)[1].filter(c("description").str.contains("join"))
        for each in ("streaming", "gpu")
    )
    assert on_gpu["description"].to_list() == on_cpu["description"].to_list()
    assert on_gpu["strategy"].str.contains("reordered; on the GPU").to_list() == [True, True]
    assert "Join" in gpus.nodes


def test_explain_places_and_numbers_the_fragments_that_run(gpus):
    text, ran = fragments("by size", local_engine="gpu")
    explained = f"\n{text}".split("\nfragment ")[1:]
    assert ran["fragment"].to_list() == list(range(len(explained)))
    for (_, description, strategy), lines in zip(ran.rows(), explained, strict=True):
        assert all(f"  {each}" in lines for each in description.split("; "))
        assert ("on the GPU" in (strategy or "")) == lines.splitlines()[0].endswith("on the GPU")
