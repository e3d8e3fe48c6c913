"""What a UDF does to the script's variables is never lost in silence."""

import io
import os
import threading

import numpy as np
import polars as pl
import pytest

import polars_spmd as spmd
from tests.engine.remote.support import wait_until

CALLS = 0


def mapped(frame, function):
    return frame.select(pl.col("id").map_elements(function, pl.Int64))


def counting(value):
    global CALLS
    CALLS += 1
    return value


def test_a_udf_with_state_runs_on_the_driver_unless_it_is_rank_local(engine, table):
    codes = {}

    def numbered(wrap):
        code = wrap(lambda key: codes.setdefault(key, len(codes)))
        return mapped(table, code).unique().collect(engine=engine).height

    assert numbered(spmd.rank_local) < 30_000  # Each rank begins at 0.
    assert not codes
    with pytest.warns(spmd.FallbackWarning, match="`codes`"):
        assert numbered(lambda function: function) == 30_000
    assert len(codes) == 30_000


def test_a_list_and_a_counter_get_all_their_rows(engine, table, tmp_path):
    seen, before = [], CALLS
    logged = mapped(table, lambda value: seen.append(value) or value)
    with pytest.warns(spmd.FallbackWarning, match=r"`seen`.*rank_local.*driver runs it"):
        logged.sink_parquet(tmp_path / "out", engine=engine)
    with pytest.warns(spmd.FallbackWarning, match=r"`CALLS`.*rank_local"):
        batches = list(mapped(table, counting).collect_batches(engine=engine))
    assert sorted(seen) == pl.read_parquet(tmp_path / "out")["id"].to_list() == [*range(30_000)]
    assert CALLS - before == sum(map(len, batches)) == 30_000
    assert "on the driver" in engine.explain(logged)


@pytest.mark.filterwarnings("ignore::polars_spmd.FallbackWarning")
def test_sinks_beside_such_a_udf_still_take_effect_all_or_none(engine, table, tmp_path):
    seen = []
    logged = mapped(table, lambda value: seen.append(value) or value)
    first = logged.sink_csv(tmp_path / "a", lazy=True)
    failing = table.cast(pl.Int8).sink_csv(tmp_path / "b", lazy=True)
    with pytest.raises(pl.exceptions.InvalidOperationError):
        pl.collect_all([first, failing], engine=engine)
    assert list(tmp_path.iterdir()) == []
    pl.collect_all([first, table.sink_csv(tmp_path / "b", lazy=True)], engine=engine)
    assert [pl.read_csv(tmp_path / name).height for name in "ab"] == [30_000] * 2


def test_on_the_rows_of_execute_it_is_an_error(engine, table):
    kept = table.execute(engine=engine).lazy()
    with pytest.raises(spmd.SPMDError, match=r"execute\(\).*`CALLS`.*rank_local"):
        mapped(kept, counting).collect(engine=engine)


def test_a_change_that_a_library_makes_fails_the_query_before_its_commit(engine, table, tmp_path):
    counts = np.zeros(3, int)

    def tally(ids):
        np.add.at(counts, ids.to_numpy() % 3, 1)
        return ids

    query = table.select(pl.col("id").map_batches(tally, pl.Int64, is_elementwise=True))
    with pytest.raises(spmd.SPMDError, match=r"`counts`.*rank_local"):
        query.sink_csv(tmp_path / "out", engine=engine)
    assert list(tmp_path.iterdir()) == []


def test_a_buffer_and_an_objects_array_are_variables_too(engine, table):
    class Totals:
        pass

    text, totals = io.StringIO(), Totals()
    totals.counts = np.zeros(1, int)
    with pytest.warns(spmd.FallbackWarning, match="`text`"):
        mapped(table.head(3), lambda value: print(value, file=text)).collect(engine=engine)
    assert sorted(text.getvalue().split()) == ["0", "1", "2"]
    with pytest.raises(spmd.SPMDError, match=r"`totals\.counts`"):
        mapped(table, lambda _: np.add.at(totals.counts, 0, 1)).collect(engine=engine)


def model_that_logs_to(folder):
    class Model:
        def __init__(self):
            self.lock = threading.Lock()  # So that it cannot be pickled.
            with open(folder / "built", "a") as file:
                print(os.getpid(), file=file)

        def __del__(self):
            (folder / f"freed {os.getpid()}").touch()

    return spmd.once_per_rank(Model)


def test_once_per_rank_lasts_across_queries_until_it_is_defined_anew(engine, table, tmp_path):
    def builds():
        query = mapped(table, lambda _: model() and os.getpid())
        pids = set(query.collect(engine=engine)["id"])
        assert len(pids) == 3
        return sorted(map(int, (tmp_path / "built").read_text().split())), sorted(pids)

    model = model_that_logs_to(tmp_path)
    built, pids = builds()
    assert built == pids == builds()[0]
    assert not list(tmp_path.glob("freed*"))
    model = model_that_logs_to(tmp_path)
    assert builds()[0] == sorted(pids * 2)
    wait_until(lambda: len(list(tmp_path.glob("freed*"))) == 3)
