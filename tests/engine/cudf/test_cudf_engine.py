"""`cudf_engine` on thread ranks, with the real cudf-polars and stand-ins for the device."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import polars as pl
import pytest

import polars_spmd as spmd
from polars_spmd.engine.cudf import device, supervisor
from tests.collectives.support import PATIENCE, on_another_thread, wait_for

cudf_polars = pytest.importorskip("cudf_polars", reason="needs the gpu extra: make test-gpu")

from cudf_polars.engine import core  # noqa: E402
from cudf_polars.engine import spmd as cudf_spmd  # noqa: E402

from tests.engine.cudf import cudf_stand_ins  # noqa: E402
from tests.engine.cudf.cudf_stand_ins import GROUPED, JOINED, ROWS, open_engine  # noqa: E402

VALUE = pl.col("value")
ROW_WISE = ROWS.filter(pl.col("key") > 1).with_columns(total=pl.col("value") + 1)
UNTRANSLATABLE = ROWS.select(pl.col("value").map_batches(lambda s: s, pl.Int64))


def hooks():
    return core.ReserveOpIDs, core.allgather_stats, core.reserve_op_id, cudf_spmd.reserve_op_id


@pytest.fixture
def kernels(monkeypatch):
    before = hooks()
    cudf_stand_ins.replace_ucxx(monkeypatch)
    yield cudf_stand_ins.replace_the_device(monkeypatch)
    assert hooks() == before


def on_engines(program, ranks=2):
    def run(comm):
        with open_engine(comm) as engine:
            return program(engine)

    return spmd.run_threads(run, ranks)


def error_of(function, *args, **options):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        function(*args, **options)
    return caught.value


def in_scope(engine, name, query):
    with spmd.collective_id_scope(engine.spmd_comm, name):
        return query.collect(engine=engine)


@pytest.mark.parametrize("ranks", [1, 3])
def test_every_collective_call_takes_its_ids_from_leases(kernels, ranks, tmp_path):
    def program(engine):
        # cudf-polars' own pool counts down from the top.
        with spmd.lease_op_ids(engine.spmd_comm, 1000) as held:
            frames = pl.collect_all([GROUPED, ROWS], engine=engine)
            engine.execute(JOINED).release()
            ROWS.sink_parquet(tmp_path / "out", engine=engine)
        ids = kernels.ids[engine.rank]
        assert ids["value"] == []
        assert ids["a sink"]
        assert len(ids["total"]) >= 2
        assert len(ids["other"]) >= 6
        assert all(held.stop <= op_id < held.stop + 100 for each in ids.values() for op_id in each)
        assert frames[0].schema == GROUPED.collect_schema()
        assert len(engine.gather_cluster_info()) == engine.size == engine.nranks == ranks
        assert engine.gather_io_summary() == {}
        return ids

    first, *others = on_engines(program, ranks)
    assert all(ids == first for ids in others)


def test_concurrent_queries_in_opposite_orders_get_equal_disjoint_ids(kernels):
    has_begun = [threading.Event(), threading.Event()]
    all_running = threading.Barrier(4, timeout=PATIENCE)
    kernels.while_running = lambda rank, column: all_running.wait()

    def program(engine):
        def first_query(name, query):
            with spmd.collective_id_scope(engine.spmd_comm, name):
                has_begun[engine.rank].set()
                query.collect(engine=engine)

        first, second = [("a", GROUPED), ("b", JOINED)][:: -1 if engine.rank else 1]
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(first_query, *first)
            for event in has_begun:
                wait_for(event)
            in_scope(engine, *second)
            running.result()

    on_engines(program)
    ids = kernels.ids[0]
    assert ids == kernels.ids[1]
    assert ids["total"]
    assert len({*ids["total"], *ids["other"]}) == len(ids["total"]) + len(ids["other"])


def test_engines_on_two_communicators_share_no_id_and_close_independently(kernels):
    all_running = threading.Barrier(3, timeout=PATIENCE)

    def program(comm):
        alone = comm.split(None if comm.rank else 0)
        with open_engine(comm) as engine, ThreadPoolExecutor(1) as pool:
            running = pool.submit(in_scope, engine, "a", GROUPED)
            if alone is not None:
                with open_engine(alone) as other:
                    JOINED.collect(engine=other)
            running.result()
            ids = dict(kernels.ids[comm.rank])
            ROWS.sort("value").collect(engine=engine)
        return ids

    kernels.while_running = lambda rank, column: column == "value" or all_running.wait()
    first, second = spmd.run_threads(program, 2)
    assert first["total"] == second["total"]
    assert set(first["total"]).isdisjoint(first["other"])
    assert kernels.ids[0]["value"] == kernels.ids[1]["value"] != []


def test_other_threads_keep_cudf_polars_own_pool_while_a_query_runs(kernels):
    def reserve():
        with core.reserve_op_id() as op_id:
            return op_id

    seen = []
    kernels.while_running = lambda rank, column: seen.append(on_another_thread(reserve))
    on_engines(lambda engine: GROUPED.collect(engine=engine), 1)
    assert seen == [reserve()]


@pytest.mark.parametrize(
    ("other", "kind", "text"),
    [
        (JOINED, spmd.CollectiveMismatchError, "the ranks run different queries. Their sources"),
        (ROW_WISE, spmd.CollectiveMismatchError, "rank 1: Filter("),
        (UNTRANSLATABLE, pl.exceptions.ComputeError, "unsupported operations"),
    ],
    ids=["other sources", "no IDs", "not translated"],
)
def test_a_rank_that_reserves_otherwise_fails_the_query_on_all(kernels, other, kind, text):
    def program(engine):
        error = error_of((other if engine.rank else GROUPED).collect, engine=engine)
        GROUPED.collect(engine=engine)
        return type(error), text in str(error)

    assert on_engines(program) == [(kind, True)] * 2


@pytest.mark.parametrize(
    ("first", "other", "text"),
    [
        (ROWS.group_by("key").min(), ROWS.group_by("key").max(), "name='max'"),
        (GROUPED, ROWS.group_by("key").agg(total=(VALUE * pl.col("key")).sum()), "MUL"),
        (GROUPED, ROWS.group_by("key").agg(all=VALUE.sum()), "'all'"),
        (ROWS.sort("key"), ROWS.sort("value"), "col('value')"),
        (ROWS.sort("key"), ROWS.sort("key", descending=True), "DESCENDING"),
        (ROWS.filter(VALUE > 1), ROWS.filter(VALUE < 1), "LESS"),
        (ROWS.unique("key"), ROWS.unique("value"), "subset={'value'}"),
        (ROWS.join(ROWS, on="key"), ROWS.join(ROWS, on="key", how="left"), "'Left'"),
        (ROWS.select(VALUE.cast(pl.Int8)), ROWS.select(VALUE.cast(pl.Int16)), "Int16"),
        (ROWS.select(VALUE.sum().over("key")), ROWS.select(VALUE.min().over("key")), "'min'"),
    ],
)
def test_two_different_queries_of_one_shape_are_not_paired(kernels, first, other, text):
    def program(engine):
        error = error_of((other if engine.rank == 2 else first).collect, engine=engine)
        return type(error), text in str(error).partition("rank 2: ")[2]

    assert on_engines(program, 3) == [(spmd.CollectiveMismatchError, True)] * 3
    assert not kernels.ids


def test_literals_frames_and_file_names_may_differ(kernels, tmp_path):
    def program(engine):
        rank = engine.rank
        own = pl.LazyFrame({"key": range(rank), "value": rank}, schema=ROWS.collect_schema())
        own = own.filter(pl.col("value") > rank, pl.col("key").is_in(range(rank + 2))).cache()
        own.join(own, on="key").with_columns(name=pl.lit(f"rank {rank}")).collect(engine=engine)
        ROWS.sink_parquet(tmp_path / f"out {rank}", engine=engine)
        ROWS.collect().head(rank + 1).write_csv(tmp_path / f"{rank}.csv")
        pl.scan_csv(tmp_path / f"{rank}.csv").collect(engine=engine)
        return [*kernels.ids[rank]]

    assert on_engines(program, 3) == [["name", "a sink", "value"]] * 3


def test_a_rank_that_falls_back_to_its_cpu_alone_fails_the_query_on_all(kernels):
    def program(comm):
        with open_engine(comm, raise_on_fail=False) as engine:
            return type(error_of((UNTRANSLATABLE if comm.rank else GROUPED).collect, engine=engine))

    assert spmd.run_threads(program, 2) == [spmd.CollectiveMismatchError] * 2


def test_a_failure_in_the_kernels_reaches_all_ranks_and_retires_its_ids(kernels):
    def fail_on_rank_1(rank, column):
        if (rank, column) == (1, "total"):
            raise MemoryError("the device is full")

    def program(engine):
        error = error_of(GROUPED.collect, engine=engine)
        JOINED.collect(engine=engine)
        with pytest.raises(spmd.SPMDError, match="out of operation IDs"):
            spmd.lease_op_ids(engine.spmd_comm, 2**20).__enter__()
        return type(error), "Raised on rank 1" in error.__notes__[0]

    kernels.while_running = fail_on_rank_1
    assert on_engines(program) == [(MemoryError, True)] * 2


def test_a_rank_that_is_stuck_in_rapidsmpf_raises_instead_of_waiting(kernels, monkeypatch):
    is_stuck, may_go_on = threading.Event(), threading.Event()
    threads = []

    def wait_for_a_failed_rank(rank, column):
        threads.append(threading.current_thread())
        if rank == 1:
            wait_for(is_stuck)
            raise MemoryError("the device is full")
        is_stuck.set()
        wait_for(may_go_on)

    def program(engine):
        errors = [error_of(GROUPED.collect, engine=engine) for _ in range(2)]
        return type(errors[0]), "is still inside an earlier call" in str(errors[1])

    monkeypatch.setattr(supervisor, "_GRACE", 0.01)
    kernels.while_running = wait_for_a_failed_rank
    assert on_engines(program) == [(MemoryError, True)] * 2
    may_go_on.set()
    for thread in threads:
        thread.join(PATIENCE)


def test_leaving_the_engine_through_an_exception_fails_the_others(kernels):
    def program(comm):
        with pytest.raises(KeyError), open_engine(comm) as engine:
            {}["missing"] if comm.rank else GROUPED.collect(engine=engine)
        return engine.config, str(error_of(GROUPED.collect, engine=engine))

    assert spmd.run_threads(program, 2) == [({}, "the engine is closed")] * 2


def test_calls_that_cannot_run_across_gpus_say_what_to_do(kernels):
    def program(engine):
        for call in (
            partial(GROUPED.collect, background=True),
            GROUPED.collect_async,
            GROUPED.collect_batches,
            GROUPED.execute,
            partial(pl.collect_all_async, [GROUPED]),
        ):
            with pytest.raises(NotImplementedError, match="cudf-polars cannot run"):
                call(engine=engine)
        with pytest.raises(spmd.ScopeError, match=r"collective_id_scope\(engine.spmd_comm"):
            on_another_thread(lambda: GROUPED.collect(engine=engine))

    on_engines(program, 1)


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"colour": 1}, TypeError, "no option 'colour'; it takes timeout, "),
        ({"timeout": -1}, ValueError, "timeout must be a positive number"),
        ({"broadcast_limit": 5}, spmd.CollectiveMismatchError, "unset on rank 0 but 5 on rank 1"),
        ({"num_py_executors": 0}, ValueError, "max_workers must be greater than 0"),
    ],
)
def test_a_wrong_option_on_one_rank_raises_on_all(kernels, options, kind, text):
    def program(comm):
        error = error_of(open_engine, comm, **(options if comm.rank else {}))
        comm.barrier()
        return type(error), text in str(error)

    assert spmd.run_threads(program, 2) == [(kind, True)] * 2


def test_ranks_with_different_problems_raise_one_error(kernels):
    def program(comm):
        return type(error_of(open_engine, comm, **({"colour": 1}, {"timeout": -1})[comm.rank]))

    assert len(set(spmd.run_threads(program, 2))) == 1


def test_another_version_is_refused(kernels, monkeypatch):
    monkeypatch.setattr(cudf_polars, "__version__", "26.12.00")
    with pytest.raises(spmd.SPMDError, match=r"cudf_polars 26\.10, but this is 26\.12\.00"):
        spmd.run_threads(open_engine, 1)


def test_one_rank_without_a_gpu_is_an_error_on_all(kernels, monkeypatch):
    def activate():
        if threading.current_thread().name.endswith("1"):
            raise RuntimeError("cudaErrorNoDevice")

    monkeypatch.setattr(device, "activate", activate)
    for error in spmd.run_threads(lambda comm: error_of(open_engine, comm), 2):
        assert type(error) is spmd.SPMDError
        assert "no usable GPU (RuntimeError: cudaErrorNoDevice)" in str(error)


@pytest.mark.parametrize(
    ("local_rank", "visible", "expected"),
    [(0, "3,5,7", "3,5,7"), (1, "3,5,7", "5,7,3"), (5, "3, 5,7", "7,3,5"), (2, "GPU-a", "GPU-a")],
)
def test_a_rank_moves_its_own_device_to_the_front(monkeypatch, local_rank, visible, expected):
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_RANK", str(local_rank))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    choose = device._move_own_device_first.__wrapped__
    if expected != visible:
        monkeypatch.setattr(device, "_has_cuda_started", lambda: True)
        with pytest.raises(spmd.SPMDError, match="CUDA has already started"):
            choose()
    monkeypatch.setattr(device, "_has_cuda_started", lambda: False)
    choose()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == expected
