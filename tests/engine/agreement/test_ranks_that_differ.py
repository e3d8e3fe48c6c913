"""Ranks that meet under one ID agree on all that decides the answer, or all raise."""

import contextlib
import datetime as dt
import inspect
import io
import itertools
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pyarrow.dataset
import pytest
from polars.io.plugins import register_io_source
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.engine.agreement import process_state
from polars_spmd.streaming.exchange import balancing
from polars_spmd.streaming.udfs.summary import THIS_PROCESS
from tests.engine.support import assert_usable, own_numbers
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::polars.exceptions.PolarsInefficientMapWarning")

A = pl.col("a")
FRAME = pl.DataFrame({"a": range(30), "b": [*"xyz"] * 10})


@pytest.fixture
def no_stealing(monkeypatch):
    """Otherwise a pause on one rank decides where a row is computed."""
    monkeypatch.setattr(balancing, "_QUICK_WORK", 3600)


def mapped(function, column=A):
    return FRAME.lazy().select(column.map_elements(function, pl.Int64))


def errors_of(query, error=spmd.CollectiveMismatchError, **options):
    """The message that all ranks raise for `query(engine)`. The engine goes on."""

    def work(engine):
        with pytest.raises(error) as raised:
            query(engine).collect(engine=engine)
        assert_usable(engine)
        return str(raised.value)

    (message,) = set(on_ranks(work, fallback="silent", **options))
    return message


def results_of(query, **options):
    results = on_ranks(lambda engine: query(engine).collect(engine=engine), **options)
    for each in results:
        assert_frame_equal(each, results[0])
    return results[0]


def adding(offset):
    return lambda x: x + offset


def test_a_captured_value_that_differs_is_named():
    message = errors_of(lambda engine: mapped(adding(engine.rank // 2)))
    assert "`offset` differs between rank 0 and rank 2" in message
    assert "rank_local" in message


def test_functions_of_one_name_are_told_apart_by_their_places():
    def query(engine):
        a, b = (A.map_elements(adding(each), pl.Int64) for each in (1, 2))
        return FRAME.lazy().select(a=a, b=b, best=b if engine.rank else a)

    assert "`offset` differs between rank 0 and rank 1" in errors_of(query)


@pytest.mark.parametrize(
    ("column", "expected"), [(A + 1, {None}), (pl.concat_list(A, A).list.sample(1), {THIS_PROCESS})]
)
def test_only_a_random_query_tells_the_processes_apart(column, expected, monkeypatch):
    """Otherwise every rank would receive, decode and compare every other rank's state."""
    states = []
    monkeypatch.setattr(process_state, "require_agreement", states.extend)
    results_of(lambda _: pl.LazyFrame({"a": range(9)}).select(column))
    assert {each.process for each in states} == expected


def test_a_captured_secret_is_not_shown():
    def query(engine):
        token = f"hunter{engine.rank}"
        return mapped(lambda x: len(token))

    assert "hunter" not in errors_of(query)


def _shifted(columns):
    return columns[0] + 1


def test_a_function_of_a_module_is_seen_where_polars_could_pickle_it():
    query = FRAME.lazy().select(pl.map_batches(["a"], _shifted, pl.Int64, is_elementwise=True))

    def work(engine):
        with ThreadPoolExecutor(1) as pool, pytest.raises(spmd.ScopeError):
            pool.submit(query.collect, engine=engine).result()

    on_ranks(work)


@pytest.mark.usefixtures("no_stealing")
def test_rank_local_lets_state_differ_and_stay():
    def work(engine):
        rank, seen = engine.rank, []

        @spmd.rank_local
        def tagged(x):
            seen.append(x)
            return rank + 0 * len(seen)

        return mapped(tagged).collect(engine=engine)["a"].to_list(), sorted(seen)

    results, seen = zip(*on_ranks(work), strict=True)
    assert results == ([0] * 10 + [1] * 10 + [2] * 10,) * 3
    assert seen == ([*range(10)], [*range(10, 20)], [*range(20, 30)])


@pytest.mark.usefixtures("no_stealing")
def test_a_log_is_no_difference_in_the_next_query_either():
    def work(engine):
        log = []
        query = mapped(lambda x: log.append(x) or x)
        for _ in range(2):
            assert_frame_equal(query.collect(engine=engine), FRAME.select("a"))
        return len(log)

    assert on_ranks(work) == [20] * 3


def numbering(_engine=None):
    codes = {}
    return mapped(lambda x: codes.setdefault(x, len(codes)), A // 4)


def test_a_function_that_reads_what_it_changes_runs_on_one_rank():
    with pytest.warns(spmd.FallbackWarning, match="`codes`.*rank_local"):
        result = results_of(numbering, fallback="warn")
    assert result["a"].n_unique() == 8
    assert result["a"].rle_id().max() == 7


def test_such_a_function_is_refused_where_fallbacks_are():
    def work(engine):
        with pytest.raises(spmd.FallbackError, match=r"`codes`.*rank_local"):
            numbering().group_by("a").len().collect(engine=engine)

    on_ranks(work)


def test_such_a_function_is_refused_as_the_key_of_a_sink(tmp_path):
    codes = {}
    key = A.map_elements(lambda x: codes.setdefault(x, len(codes)), pl.Int64).alias("key")

    def work(engine):
        with pytest.raises(spmd.SPMDError, match=r"`codes`.*rank_local"):
            FRAME.lazy().sink_parquet(pl.PartitionBy(tmp_path, key=key), engine=engine)

    on_ranks(work)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("look", [pl.LazyFrame.collect_schema, pl.LazyFrame.explain])
@pytest.mark.parametrize("dtype", [pl.Int64, pl.dtype_of("a"), None])
def test_looking_at_a_query_on_one_rank_changes_nothing(look, dtype):
    def query(engine):
        first = FRAME.lazy().select(A.map_elements(abs, dtype))
        built = pl.concat([first, first.with_columns(A.map_batches(lambda s: s, dtype))])
        if engine.rank == 0:
            look(first), look(built)
        return built

    assert results_of(query, fallback="silent")["a"].to_list() == [*range(30)] * 2


def own_order(engine):
    return (FRAME.reverse() if engine.rank == 2 else FRAME).lazy()


LOOKUP = pl.LazyFrame({"b": [*"xyz"], "c": [1, 2, 3]})


@pytest.mark.parametrize(
    "step",
    [
        lambda rows: rows,
        lambda rows: rows.select(A * 2),
        lambda rows: rows.select(A.sum().over("b"), share=A / A.sum()),
        lambda rows: rows.select(A.rank("random", seed=1)),
        lambda rows: rows.join(LOOKUP, on="b", how="left", maintain_order="left"),
        lambda rows: rows.filter(A >= 0).with_row_index(),
    ],
)
@pytest.mark.parametrize("strategy", ["by size", "unforced"])
def test_a_result_that_would_not_line_up_with_a_ranks_own_copy_is_refused(step, strategy):
    message = errors_of(lambda engine: step(own_order(engine)), strategy=strategy)
    assert "row order" in message
    assert "Sort the frame" in message


@pytest.mark.parametrize(
    "step",
    [
        lambda rows, _: rows.with_row_index().sort("a").with_columns(A.cum_sum()).sort("index"),
        lambda rows, _: rows.reverse().with_columns(A.cum_sum()).reverse(),
        lambda rows, engine: rows.execute(engine=engine).lazy(),
    ],
)
def test_so_it_is_if_the_order_is_restored_or_kept_on_the_ranks(step):
    assert "row order" in errors_of(lambda engine: step(own_order(engine), engine))


def test_so_it_is_in_a_named_scope_and_in_batches():
    def work(engine):
        refused = pytest.raises(spmd.CollectiveMismatchError, match="row order")
        with refused, spmd.collective_id_scope(engine.comm, "named"):
            own_order(engine).collect(engine=engine)
        with pytest.raises(spmd.CollectiveMismatchError, match="row order"):
            list(own_order(engine).collect_batches(engine=engine))

    on_ranks(work)


@pytest.mark.parametrize(
    "step",
    [
        lambda rows: rows.head(3),
        lambda rows: rows.filter(A > 3),
        lambda rows: rows.sort("a"),
        lambda rows: rows.sort("b", maintain_order=True),
        lambda rows: rows.reverse(),
        lambda rows: rows.group_by("b", maintain_order=True).first(),
    ],
)
def test_otherwise_rank_0s_copy_is_used(step):
    result = results_of(lambda engine: step(own_order(engine)))
    assert_frame_equal(result, step(FRAME.lazy()).collect())


def test_frames_that_differ_in_the_sign_of_a_zero_differ():
    message = errors_of(lambda e: pl.LazyFrame({"a": [0.0 if e.rank else -0.0]}).select(1 / A))
    assert "other rows on rank 1" in message


@pytest.fixture
def open_csv(tmp_path):
    numbers = itertools.count()
    with contextlib.ExitStack() as files:

        def scan(frame):
            frame.write_csv(path := tmp_path / f"{next(numbers)}.csv")
            return pl.scan_csv(files.enter_context(path.open("rb")))

        yield scan


def test_open_files_with_other_rows_are_an_error(open_csv):
    def query(engine):
        return open_csv(FRAME.with_columns(A.replace(15, 15 + engine.rank // 2))).select(A.sum())

    assert "other rows on rank 2 than on rank 0" in errors_of(query)


def test_their_floats_are_compared_exactly_unless_they_are_added_up(open_csv):
    errors_of(lambda engine: open_csv(pl.DataFrame({"time": [1.7e9 + engine.rank]})))


def test_equal_open_files_give_polars_answer(open_csv):
    def step(rows):
        return rows.group_by("b").agg((A / 7).mean(), n=pl.len()).cast({"b": pl.Categorical})

    result = results_of(lambda _: step(open_csv(FRAME)), fallback="silent")
    assert_frame_equal(result, step(FRAME.lazy()).collect(), check_row_order=False)


def test_a_udf_is_not_called_on_every_rank_to_check_an_open_file(open_csv):
    calls = []
    udf = A.map_elements(calls.append, pl.Int64)
    assert "scan its path" in errors_of(lambda _: open_csv(FRAME).select(udf), spmd.SPMDError)
    assert calls == []


def test_a_lazy_sink_to_a_file_object_is_compared_though_polars_cannot_serialise_it(open_csv):
    def sink(rows):
        return rows.lazy().sink_csv(io.BytesIO(), lazy=True)

    errors_of(lambda engine: sink(FRAME.with_columns(A + engine.rank)))
    errors_of(lambda engine: sink(FRAME.lazy().filter(engine.rank < A)))
    assert "lazy=True" in errors_of(lambda _: sink(open_csv(FRAME)), spmd.SPMDError)


def _too_deep(rows, last):
    total = A
    for _ in range(250):
        total += 1
    return rows.lazy().select(total + last)


def test_a_query_that_cannot_be_taken_apart_is_compared_all_the_same():
    errors_of(lambda engine: _too_deep(FRAME, engine.rank))
    errors_of(lambda engine: _too_deep(FRAME.with_columns(A + engine.rank), 0))
    result = results_of(lambda _: _too_deep(FRAME, 0), fallback="silent")
    assert_frame_equal(result, FRAME.select(A + 250))


class _Reader:
    def __init__(self, start):
        self.start = start

    def __call__(self, *_options):
        yield FRAME.slice(self.start)


def _deferred(function):
    return pl.defer(function, schema=FRAME.schema)


def _yielding(rows):
    return register_io_source(lambda *_: iter([rows]), schema=FRAME.schema)


def _draining(frames):
    def source(*_options):
        while frames:
            yield frames.pop()

    return register_io_source(source, schema=FRAME.schema)


def _passing_on(iterator):
    def source(*_options):
        yield from iterator

    return register_io_source(source, schema=FRAME.schema)


def _reading(file):
    return _deferred(lambda: pl.read_ipc(file))


def _filtered(n):
    return pyarrow.dataset.dataset(FRAME.to_arrow()).filter(pyarrow.dataset.field("a") >= n)


SOURCES = {
    "list": lambda engine, n: _draining([FRAME[n:]]),
    "iterator": lambda engine, n: _passing_on(iter([FRAME[n:]])),
    "generator": lambda engine, n: _passing_on(FRAME[n:].iter_slices()),
    "buffer": lambda engine, n: _reading(io.BytesIO(FRAME[n:].write_ipc(None).getvalue())),
    "filter": lambda engine, n: pl.scan_pyarrow_dataset(_filtered(n)),
    "frame": lambda engine, n: _yielding(FRAME.slice(n)),
    "number": lambda engine, n: _deferred(lambda: FRAME.slice(n)),
    "query": lambda engine, n: _deferred(FRAME.lazy().slice(n).collect),
    "object": lambda engine, n: register_io_source(_Reader(n), schema=FRAME.schema),
    "dataset": lambda e, n: pl.scan_pyarrow_dataset(pyarrow.dataset.dataset(FRAME[n:].to_arrow())),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_python_source_that_differs_is_an_error(source):
    message = errors_of(lambda engine: SOURCES[source](engine, engine.rank))
    assert "engine.partitioned" in message
    result = results_of(lambda engine: SOURCES[source](engine, 1), fallback="silent")
    assert_frame_equal(result, FRAME.slice(1))


@pytest.mark.skipif(not hasattr(pl, "scan_arrow_c_stream"), reason="new in Polars 2")
@pytest.mark.parametrize("strategy", ["by size", "unforced"])
def test_each_ranks_arrow_stream_is_read_to_compare_it(strategy):
    def scan(n):
        return pl.scan_arrow_c_stream(FRAME[n:].to_arrow().to_reader()).filter(A < 20)

    assert "other rows on rank 2" in errors_of(lambda e: scan(e.rank // 2), strategy=strategy)
    result = results_of(lambda _: scan(1), fallback="silent", strategy=strategy)
    assert_frame_equal(result, FRAME[1:20])


def test_a_python_source_whose_rows_depend_on_the_rank_is_an_error():
    assert "`engine.rank`" in errors_of(lambda engine: _deferred(lambda: FRAME[engine.rank :]))
    assert "comm.rank`" in errors_of(lambda engine: _deferred(lambda: FRAME[engine.comm.rank :]))


def test_other_delta_tables_or_versions_are_an_error(tmp_path):
    for name in ("first", "second"):
        FRAME.write_delta(tmp_path / name)
    FRAME.write_delta(tmp_path / "first", mode="append")
    errors_of(lambda engine: pl.scan_delta(tmp_path / ("second" if engine.rank else "first")))
    errors_of(lambda engine: pl.scan_delta(tmp_path / "first", version=engine.rank // 2))


def test_the_first_step_that_differs_is_shown_as_by_explain_with_both_call_sites():
    line = inspect.currentframe().f_lineno

    def work(engine):
        query = own_numbers(engine).filter(pl.col("n") > 5 + engine.rank // 2).sort("n")
        try:
            if engine.rank == 2:
                query.collect(engine=engine)
            else:
                query.collect(engine=engine)
        except spmd.CollectiveMismatchError as error:
            (step,) = (each for each in engine.explain(query).splitlines() if "filter" in each)
            return str(error), step.strip()

    (message, first), _, (_, other) = on_ranks(work)
    assert f"{first}  (called at test_ranks_that_differ.py:{line + 8})" in message
    assert f"rank 2: {other}  (called at test_ranks_that_differ.py:{line + 6})" in message
    assert "{" not in message


def test_a_difference_that_explain_does_not_show_is_named(tmp_path):
    FRAME.write_csv(path := tmp_path / "rows.csv")
    message = errors_of(lambda engine: pl.scan_csv(path, ignore_errors=engine.rank == 1))
    assert "with ignore_errors = True" in message


def test_times_are_compared_as_instants():
    def query(engine):
        zone = dt.timezone(dt.timedelta(hours=engine.rank))
        return FRAME.lazy().select(pl.lit(dt.datetime(2020, 1, 1, tzinfo=zone)))

    errors_of(query)


@pytest.mark.parametrize(
    ("wrong", "right", "error"),
    [
        (lambda e: e.partitioned(None), lambda e: e.partitioned(FRAME), TypeError),
        (
            lambda e: e.partitioned(pl.LazyFrame().select("missing")),
            lambda e: e.partitioned(FRAME),
            pl.exceptions.ColumnNotFoundError,
        ),
        (lambda e: e.collect_local(FRAME), lambda e: e.collect_local(FRAME.lazy()), TypeError),
        (
            lambda e: FRAME.lazy().collect_batches(engine=e, chunk_size="many"),
            lambda e: list(FRAME.lazy().collect_batches(engine=e, chunk_size=2)),
            TypeError,
        ),
    ],
)
def test_a_wrong_argument_on_one_rank_fails_that_call_on_all(wrong, right, error):
    def work(engine):
        with pytest.raises(error):
            (wrong if engine.rank == 1 else right)(engine)
        assert_usable(engine)

    on_ranks(work)
