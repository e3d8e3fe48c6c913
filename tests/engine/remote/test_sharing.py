"""Many users' queries on one driver, and results of `execute` that outlive a rank."""

import gc

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.engine.remote.lineage import MOST_ANCESTORS
from tests.engine import sharing
from tests.engine.remote.support import kill_at, on_worker, wait_until
from tests.engine.sharing import FEW, ID


@pytest.fixture(scope="module")
def limited(new_engine):
    with new_engine(3, timeout=60, memory_limit=sharing.LIMIT, fallback="raise") as engine:
        yield engine


@pytest.mark.parametrize("case", sharing.CASES)
def test_case(limited, case, tmp_path):
    case(limited, tmp_path)


def test_run_has_a_name_and_a_time_limit(engine, tmp_path):
    with pytest.raises(spmd.QueryCancelledError, match="'job' was cancelled at its time_limit"):
        engine.with_options(name="job", time_limit=0.3).run(lambda rank: rank.comm.recv(0))
    limits = engine.with_options(memory_limit=1 << 20).run(lambda e: e._query_options.memory_limit)
    assert limits == [1 << 20] * 3


def test_an_engine_with_options_keeps_the_first_one_open(new_engine):
    named = new_engine(1).with_options(name="last")
    gc.collect()
    with named:
        assert FEW.sum().collect(engine=named).item() == 6


def tables_on(engine, rank):
    return on_worker(engine, rank, lambda worker: len(worker._tables))


@pytest.mark.filterwarnings("ignore::polars_spmd.FallbackWarning")
@pytest.mark.filterwarnings("ignore::polars.exceptions.PolarsInefficientMapWarning")
def test_results_are_computed_again_if_they_come_out_the_same(engine, table, rows, tmp_path):
    def kept(query):
        return query.execute(engine=engine).lazy()

    rows.write_parquet(changed := tmp_path / "changed.parquet", row_group_size=2500)
    rows.write_parquet(removed := tmp_path / "removed.parquet", row_group_size=2500)
    chain = [kept(table)]
    for _ in range(MOST_ANCESTORS + 1):
        chain.append(kept(chain[-1].with_columns(ID + 1)))
    # The results between the first and these two are freed, and are needed again.
    scanned, deepest, too_deep = chain[0], *chain[-2:]
    totals = kept(spmd.repartition(rows.lazy(), "key").group_by("key").agg(ID.sum()))
    groups = kept(kept(table.group_by("key").agg(ID.max())).filter(ID % 2 == 0))
    first_page = groups.collect(engine=engine)
    refused = {
        f"more than {MOST_ANCESTORS} earlier": too_deep,
        "Python function": kept(table.select(ID.map_elements(abs, pl.Int64))),
        "gives other rows or another order": kept(table.select(ID.shuffle())),
        "change to its files": kept(pl.scan_parquet(changed)),
        "raises FileNotFoundError": kept(pl.scan_parquet(removed)),
    }
    del chain, too_deep
    rows.with_columns(ID.replace(7, 8)).write_parquet(changed, row_group_size=2500)
    removed.unlink()
    kill_at(engine, 1, "polars_spmd.engine.spmd.query:Query.run")

    at_once = [scanned.collect(engine=engine, background=True) for _ in range(3)]
    for each in at_once:
        assert_frame_equal(each.fetch_blocking(), rows)
    assert_frame_equal(deepest.collect(engine=engine), rows.with_columns(ID + MOST_ANCESTORS))
    assert_frame_equal(groups.collect(engine=engine), first_page)
    heights = engine.run(lambda rank, lf: rank.collect_local(lf).height, totals)
    assert sum(heights) == 5000
    for reason, lost in refused.items():
        with pytest.raises(spmd.RankLostError, match=f"rank 1 was lost.*{reason}"):
            lost.collect(engine=engine)
    del scanned, deepest, totals, groups, refused, lost, at_once, each
    wait_until(
        lambda: gc.collect() is not None and tables_on(engine, 0) == tables_on(engine, 1) == 0
    )
