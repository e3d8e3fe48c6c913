"""Work goes to the device in pieces that fit, one at a time."""

import asyncio
import threading

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.common.sizes import bytes_of
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.gpu import device as device_module
from tests.support.ranks import check, cut, on_ranks

c = pl.col
ROWS = 3000
TABLE = pl.select(row=pl.int_range(ROWS)).with_columns(k=c("row") * 7 % 751, few=c("row") % 2)
SMALL = pl.LazyFrame({"few": [0, 1], "w": [10, 20]})
# Less than a rank's share of any two columns.
MEMORY = bytes_of(TABLE) // 4

QUERIES = {
    "row-wise": lambda t: t.filter(c("k") > 9).with_columns(z=c("k") + c("few")),
    "whole table": lambda t: t.select(c("k").mean(), c("row").last()),
    "count": lambda t: t.select(pl.len()),
    "validated": lambda t: t.join(t, on="row", validate="1:1").sort("row"),
    "values of the table": lambda t: t.with_columns(z=c("k") - c("k").max()),
    "few groups": lambda t: t.group_by("few", maintain_order=True).agg(
        c("row").sum(), c("k").last()
    ),
    "whole groups": lambda t: t.group_by("k").agg(c("row").median()).sort("k"),
    "unique": lambda t: t.unique("few", keep="last", maintain_order=True),
    "window": lambda t: t.with_columns(z=c("row").sum().over("k")),
    "small side": lambda t: t.join(SMALL, on="few", how="left", maintain_order="left"),
    "large sides": lambda t: t.join(t, left_on="k", right_on="row", maintain_order="left"),
    "cross": lambda t: t.join(SMALL, how="cross").sort("row", "w"),
    "top": lambda t: t.sort("k", "row").head(5),
    "neighbours": lambda t: t.with_columns(z=c("k").shift(2)),
    "moving": lambda t: pl.concat([t, t]).with_row_index().slice(5).filter(c("k") > 9),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    for number, part in enumerate(cut(TABLE, 500, 2000)):
        part.write_parquet(folder / f"{number}.parquet", row_group_size=250)
    return pl.scan_parquet(folder / "*.parquet")


@pytest.mark.parametrize("name", QUERIES)
@pytest.mark.parametrize(("ranks", "strategy"), [(1, "spill"), (2, "by size")])
def test_no_launch_exceeds_the_device(name, ranks, strategy, gpus, cpu_work, files):
    gpus.memory = MEMORY
    query = QUERIES[name](files)
    expected = query.collect()
    for result in on_ranks(lambda e: query.collect(engine=e), ranks, strategy, local_engine="gpu"):
        assert_frame_equal(result, expected)
    assert "Scan" in gpus.nodes
    assert not gpus.overflows
    # A concat only moves rows, which includes putting its tables back in their order.
    assert all(f'[col("{helper_name("part")}")]' in plan for plan in cpu_work)


def test_what_fits_is_one_launch(gpus, files):
    query = files.join(SMALL, on="few").group_by("w").len().sort("w").head(1)
    on_ranks(lambda engine: query.collect(engine=engine), 1, "unforced", local_engine="gpu")
    (launch,) = gpus.launches
    assert {"Scan", "Join", "GroupBy", "Sort"} <= launch.nodes


def test_a_piece_that_runs_out_of_memory_is_halved(gpus, cpu_work):
    gpus.capacity = bytes_of(TABLE) // 5
    check(QUERIES["row-wise"], cut(TABLE, 2500), strategies=["by size"], local_engine="gpu")
    assert gpus.overflows == 3
    assert not cpu_work


@pytest.mark.parametrize(
    "error", [MemoryError("out_of_memory"), OverflowError("exceeds the column size limit")]
)
@pytest.mark.parametrize("name", ["row-wise", "whole groups"])
def test_running_out_for_good_is_an_error_on_all_ranks(gpus, cpu_work, error, name):
    def fail():
        raise error

    def work(engine):
        query = QUERIES[name](engine.partitioned(TABLE.head(8)))
        with pytest.raises(spmd.SPMDError, match=f"does not fit on rank .'s GPU.*{error}"):
            query.collect(engine=engine)
        return SMALL.collect(engine=engine).height

    gpus.on_launch = fail
    assert on_ranks(work, local_engine="gpu") == [2, 2, 2]
    assert not cpu_work


def test_a_kernels_error_stops_the_pieces_of_all_ranks(gpus):
    def fail_once():
        gpus.on_launch = lambda: None
        raise pl.exceptions.InvalidOperationError("conversion failed")

    gpus.memory, gpus.on_launch = 1000, fail_once
    with pytest.raises(pl.exceptions.InvalidOperationError, match="conversion failed"):
        check(QUERIES["row-wise"], cut(TABLE, 1500), local_engine="gpu")
    assert len(gpus.launches) < ROWS // 5 // 2  # A piece has five rows.


def test_concurrent_queries_take_turns_on_one_device(gpus):
    """All ranks share the lock, so one that held it while it waited would stop the others."""
    gpus.memory, inside = MEMORY * 4, threading.Lock()

    def alone():
        assert device_module._IN_USE.locked()
        assert inside.acquire(blocking=False)
        inside.release()

    queries = [QUERIES[name](TABLE.lazy()) for name in ("large sides", "whole groups", "top")]

    async def all_at_once(engine):
        return await asyncio.gather(*(each.collect_async(engine=engine) for each in queries))

    gpus.on_launch = alone
    for results in on_ranks(lambda engine: asyncio.run(all_at_once(engine)), local_engine="gpu"):
        for result, query in zip(results, queries, strict=True):
            assert_frame_equal(result, query.collect())
    assert {"Join", "GroupBy", "Sort"} <= gpus.nodes


@pytest.mark.parametrize("call", ["sink", "batches", "execute"])
def test_the_other_calls_compute_on_the_gpu(gpus, tmp_path, call):
    query = QUERIES["row-wise"](TABLE.lazy())

    def work(engine):
        if call == "batches":
            return pl.concat(query.collect_batches(engine=engine))
        if call == "execute":
            return query.execute(engine=engine).lazy().collect(engine=engine)
        query.sink_parquet(tmp_path / "out.parquet", engine=engine)
        return pl.read_parquet(tmp_path / "out.parquet")

    for result in on_ranks(work, 2, local_engine="gpu"):
        assert_frame_equal(result, query.collect())
    assert sum("Filter" in launch.nodes for launch in gpus.launches) == 2


@pytest.mark.parametrize("name", QUERIES)
def test_in_pieces_on_a_device(name, device, files):
    query = QUERIES[name](files)
    for result in on_ranks(
        lambda e: query.collect(engine=e), 2, local_engine="gpu", memory_limit="128KiB"
    ):
        assert_frame_equal(result, query.collect())


def test_halving_on_a_device(device):
    import rmm

    table = pl.select(x=pl.int_range(1 << 22))
    resource = rmm.mr.LimitingResourceAdaptor(rmm.mr.CudaMemoryResource(), bytes_of(table) // 2)
    engine = pl.GPUEngine(memory_resource=resource)
    check(lambda t: t.select(c("x").sum()), [table], strategies=["by size"], local_engine=engine)
