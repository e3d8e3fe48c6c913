"""With checkpoints, a driver's lost rank costs only its unsaved work."""

import logging
import os

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from tests.engine.remote.support import die, kill_at
from tests.support.checkpoints import count_call

ROWS = 4000


def scoring(folder, *, fatal_call=ROWS * 10):
    def score(value):
        count_call(folder)
        if os.path.getsize(f"{folder}/calls") >= fatal_call and os.path.exists(f"{folder}/armed"):
            os.rename(f"{folder}/armed", f"{folder}/fired")
            die()
        return 3 * value

    return pl.col("id").map_elements(score, pl.Int64)


def adding_one(path, engine, value=None):
    total = pl.col("n") + 1 if value is None else value
    pl.scan_parquet(path).select(total).sink_parquet(path, engine=engine)


def test_a_lost_rank_costs_only_its_unsaved_work(new_engine, rows, tmp_path):
    rows, counter = rows.head(ROWS), tmp_path / "counter"
    pl.select(n=0).write_parquet(counter)
    (tmp_path / "armed").touch()
    with new_engine(2, checkpoint_dir=tmp_path / "saved") as engine:
        adding_one(counter, engine)
        scores = rows.lazy().with_columns(scoring(str(tmp_path), fatal_call=0.8 * ROWS))
        assert_frame_equal(scores.collect(engine=engine), rows.with_columns(pl.col("id") * 3))
        assert (tmp_path / "fired").exists()
        assert (tmp_path / "calls").stat().st_size <= 1.15 * ROWS

        (tmp_path / "fired").rename(tmp_path / "armed")
        score = scoring(str(tmp_path), fatal_call=0)
        items = spmd.from_map(
            lambda n: pl.select(id=n).select(score), range(9), schema={"id": pl.Int64}
        )
        assert items.collect(engine=engine)["id"].to_list() == list(range(0, 27, 3))

        # A new rank 0 must not take an equal query for one that the job has run already.
        kill_at(engine, 0, "polars_spmd.streaming.storage.writer:Writer.prepare")
        adding_one(counter, engine)
        adding_one(counter, engine)

    assert pl.read_parquet(counter).item() == 3
    assert [*tmp_path.glob("saved/*"), *tmp_path.glob(".spmd-*")] == []


@pytest.mark.filterwarnings("ignore::polars_spmd.FallbackWarning")
def test_a_new_driver_resumes(new_engine, table, tmp_path, caplog):
    counter, seen = tmp_path / "counter", []
    pl.select(n=0).write_parquet(counter)

    def on_the_driver(value):
        seen.append(value)
        return value + 1

    def program(ranks, **options):
        with new_engine(ranks, checkpoint_dir=tmp_path / "saved", **options) as engine:
            adding_one(counter, engine)
            adding_one(counter, engine, pl.col("n").map_elements(on_the_driver, pl.Int32))
            engine.run(lambda own: adding_one(counter, own))
            held = table.head(500).execute(engine=engine).lazy()
            total = held.select(scoring(str(tmp_path)).sum()).collect(engine=engine).item()
            return total / len(options)

    with pytest.raises(ZeroDivisionError):
        program(3)
    with caplog.at_level(logging.INFO, "polars_spmd"):
        assert program(2, resume=True) == 3 * sum(range(500))

    assert (pl.read_parquet(counter).item(), (tmp_path / "calls").stat().st_size) == (3, 500)
    assert caplog.text.count("an earlier run has finished this query") == 5
    assert [*tmp_path.glob("saved/*"), *tmp_path.glob(".spmd-*")] == []
