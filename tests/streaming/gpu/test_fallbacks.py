"""What cuDF refuses runs on the CPU, and the user hears of it."""

import functools
import threading
import warnings
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from tests.streaming.gpu.support import cudf_polars
from tests.support.ranks import check, cut, on_ranks

c = pl.col
TABLE = pl.DataFrame({"k": [at % 5 for at in range(60)], "x": range(60)})


def with_udf(table, udf=lambda values: values * 2):
    """On the GPU, then on the CPU, then on the GPU again."""
    sums = table.filter(c("x") > 3).group_by("k").agg(c("x").sum())
    doubled = sums.with_columns(c("x").map_batches(udf, pl.Int64, is_elementwise=True))
    return doubled.filter(c("x") > 0).sort("x")


@pytest.mark.parametrize("strategy", ["by size", "spill"])
def test_a_refused_fragment_runs_on_the_cpu_with_a_warning(gpus, strategy):
    expected = r"select x = .*udf.* cannot run on the GPU: cuDF cannot translate it \(anonymous"
    with pytest.warns(spmd.FallbackWarning, match=expected) as caught:
        check(
            with_udf, cut(TABLE, 40, 0), strategies=[strategy], local_engine="gpu", fallback="warn"
        )
    assert len(caught) == 3
    assert {"Filter", "GroupBy", "Sort"} <= gpus.nodes


def test_silent(gpus):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check(with_udf, cut(TABLE, 40), local_engine="gpu", fallback="silent")


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"local_engine": "gpu", "fallback": "raise"}, "fallback='warn'"),
        ({"local_engine": pl.GPUEngine(raise_on_fail=True), "fallback": "silent"}, "raise_on_fail"),
    ],
)
def test_raising_comes_before_any_work(gpus, options, remedy):
    calls = []

    def work(engine):
        with pytest.raises(spmd.FallbackError, match=f"cannot run on the GPU.*{remedy}"):
            with_udf(TABLE.lazy(), calls.append).collect(engine=engine)

    on_ranks(work, **options)
    assert not calls
    assert not gpus.launches


def places(query):
    (text,) = on_ranks(lambda engine: engine.explain(query), 1, local_engine="gpu")
    return [line.partition(", on the ")[2] for line in text.splitlines() if line[0] != " "]


def test_explain_says_where_each_fragment_runs(gpus):
    assert places(with_udf(TABLE.lazy())) == [
        "GPU",
        "GPU",
        "CPU: cuDF cannot translate it (anonymousfunction)",
        "GPU",
        "CPU: it only sends or writes rows",
    ]
    assert not gpus.launches


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("csv", "only Parquet is read on the GPU, not CSV"),
        ("ipc", "only Parquet is read on the GPU, not IPC"),
        ("hive", "Hive-partitioned scans are not supported"),
        ("categorical", "Categorical conversion not supported"),
    ],
)
def test_a_scan_that_is_read_on_the_cpu_is_filtered_there_too(gpus, tmp_path, kind, reason):
    path = tmp_path / "table"
    if kind == "hive":
        TABLE.write_parquet(path, partition_by="k")
    elif kind == "categorical":
        TABLE.with_columns(c("k").cast(pl.String).cast(pl.Categorical)).write_parquet(path)
    else:
        getattr(TABLE, f"write_{kind}")(path)
    scan = getattr(pl, f"scan_{kind}", pl.scan_parquet)(path)
    query = scan.filter(c("k").cast(pl.String) != "3").select(c("x").sum())
    assert reason in places(query)[0]
    with pytest.warns(spmd.FallbackWarning, match=reason):
        check(lambda: query, strategies=["by size"], local_engine="gpu", fallback="warn")
    assert "Select" in gpus.nodes
    assert gpus.nodes.isdisjoint({"Scan", "PythonScan", "Filter"})


@pytest.mark.parametrize(
    ("other", "options"),
    [
        (TABLE.drop("x"), {"missing_columns": "insert"}),
        (TABLE.with_columns(more=1), {"extra_columns": "ignore"}),
        (TABLE.cast(pl.Int32), {"cast_options": pl.ScanCastOptions(integer_cast="upcast")}),
        (TABLE, {"include_file_paths": "path"}),
    ],
)
def test_scan_options_that_cudf_accepts_but_does_not_follow(gpus, tmp_path, other, options):
    TABLE.write_parquet(tmp_path / "0.parquet")
    other.write_parquet(tmp_path / "1.parquet")
    query = pl.scan_parquet(tmp_path / "*.parquet", **options).filter(c("k") > 1)
    with pytest.warns(spmd.FallbackWarning, match=next(iter(options))):
        check(lambda: query, strategies=["by size"], local_engine="gpu", fallback="warn")
    assert not gpus.launches


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        (lambda rows: rows.filter(c("x").hash() % 3 == 0), "hash gives other values"),
        (lambda rows: rows.select(c("x").hash().max().over("k")), "hash gives other values"),
        (
            lambda rows: rows.select(
                c("x").cast(pl.Decimal(9, 1)).cast(pl.Decimal(2, 1), strict=False)
            ),
            "fits a lower precision",
        ),
        (lambda rows: rows.join(rows, how="cross", maintain_order="right_left"), "its left side"),
    ],
)
def test_what_cudf_would_answer_otherwise_runs_on_the_cpu(gpus, query, reason):
    with pytest.warns(spmd.FallbackWarning, match=reason) as caught:
        check(query, cut(TABLE, 40), strategies=["by size"], local_engine="gpu", fallback="warn")
    assert not [each for each in caught if "a step of the query" in str(each.message)]


@pytest.mark.parametrize("strategy", ["unforced", "shuffle", "prune", "hot keys"])
def test_unique_keeps_its_order_so_that_sorted_columns_stay_sorted(gpus, strategy):
    def query(rows):
        repeated = rows.join(rows.select("k"), on="k", how="semi")
        return repeated.unique(["k", "x"]).group_by("x").len()

    check(query, cut(TABLE, 40), ordered=False, strategies=[strategy], local_engine="gpu")
    assert "Distinct" in gpus.nodes


@pytest.mark.parametrize(
    ("before", "after"),
    [(pl.Decimal(9, 2), pl.Decimal(38, 2)), (pl.Datetime("us"), pl.Datetime("us", "Asia/Tokyo"))],
)
def test_a_cast_that_cudf_skips_is_made_up_for(gpus, monkeypatch, before, after):
    kernels = cudf_polars().callback._callback

    def skipping(*arguments, **options):
        return kernels(*arguments, **options).cast(before)

    monkeypatch.setattr(cudf_polars().callback, "_callback", skipping)
    check(lambda rows: rows.cast(after), cut(TABLE.cast(before), 40, 0), local_engine="gpu")
    assert gpus.launches


def test_types_that_cudf_lacks_may_pass_through(gpus):
    table = pl.DataFrame({"k": pl.Series(["a", "b", "a"], dtype=pl.Categorical)})
    check(lambda rows: rows.rename({"k": "name"}).head(2), cut(table, 1), local_engine="gpu")
    assert not gpus.launches


def test_a_refusal_that_only_one_rank_meets_follows_the_policy(gpus):
    def work(engine):
        own = TABLE.lazy()
        own = own.map_batches(lambda rows: rows) if engine.rank == 1 else own
        return engine.partitioned(own).select(c("x").sum()).collect(engine=engine).item()

    with pytest.warns(spmd.FallbackWarning, match="a step of the query cannot run on the GPU"):
        assert on_ranks(work, local_engine="gpu", fallback="warn") == [3 * TABLE["x"].sum()] * 3
    with pytest.raises(spmd.FallbackError, match="opaque python"):
        on_ranks(work, local_engine="gpu")


def test_a_filter_that_cudf_refuses_inside_a_cross_join_is_foreseen(gpus, monkeypatch):
    monkeypatch.setattr(cudf_polars().dsl.ir, "to_ast", lambda *_, **__: None)
    query = TABLE.lazy().join(TABLE.lazy(), how="cross").filter(c("x") < c("k_right"))
    with pytest.warns(spmd.FallbackWarning, match="^cross join cannot run on the GPU") as caught:
        (result,) = on_ranks(
            lambda engine: query.collect(engine=engine), 1, local_engine="gpu", fallback="warn"
        )
    assert len(caught) == 1
    assert_frame_equal(result, query.collect(), check_row_order=False)


def test_remote_files_are_not_left_to_cudfs_own_client(gpus, tmp_path):
    TABLE.write_parquet(tmp_path / "table.parquet")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/table.parquet"
            place, _ = places(pl.scan_parquet(url, schema=TABLE.schema))
        finally:
            server.shutdown()
    assert place == "CPU: only local files are read on the GPU"


def test_validate_is_checked_before_the_join_since_cudf_would_skip_it(gpus):
    query = TABLE.lazy().join(TABLE.lazy(), on="k", validate="1:1")
    with pytest.raises(pl.exceptions.ComputeError, match="1:1 validation"):
        on_ranks(lambda engine: query.collect(engine=engine), 1, "unforced", local_engine="gpu")
    assert "Join" not in gpus.nodes
