"""A resumed job gets the batches of the first run, from its saved steps."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal


@pytest.mark.parametrize("is_grouped", [False, True])
def test_a_seed_gives_the_same_order_after_a_resume_on_fewer_ranks(job, free_writes, is_grouped):
    def program(engine):
        rows = job.scored()
        rows = rows.group_by("key").agg(pl.col("score").sum()) if is_grouped else rows
        own = pl.concat(engine.local_batches(rows, 8, shuffle=True, seed=3))
        return pl.concat(engine.comm.allgather(own))

    first = job.stop_after(program)
    assert first["score"].sum() == job.expected["score"].sum()
    assert_frame_equal(job.resume(program), first)
    assert job.calls == 0
