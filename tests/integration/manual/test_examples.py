"""Every program in the manual works."""

import http.client
import importlib.util
import json
import re
import runpy
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.common.polars_compat import IS_POLARS_1
from tests.integration.manual.pages import PAGES, examples_of
from tests.streaming.lakehouse.support import same_rows, upserted
from tests.support.local_ray import started_ray
from tests.support.mpi_launch import PROJECT, environment, run_command, run_python

# A program that holds none of these texts runs on MPI ranks.
KINDS = {
    "ProcessEngine(": "driver",
    "RayEngine(": "ray_engine",
    "create_collective_group(": "ray_group",
    "pytest.mark.spmd": "pytest",
    'local_engine="gpu"': "gpu",
    "cudf_engine(": "cudf",
}
EXAMPLES = [example for page in PAGES for example in examples_of(page)]
NO_DEVICE = r"CUDA says \".*\" with CUDA_VISIBLE_DEVICES=''"


def kind_of(example):
    return next((kind for text, kind in KINDS.items() if text in example.source), "mpi")


def for_each(kind):
    examples = [example for example in EXAMPLES if kind_of(example) == kind]
    assert examples, f"the manual has no example of the kind {kind}"
    return pytest.mark.parametrize("script", examples, ids=lambda each: each.name, indirect=True)


@pytest.fixture
def script(request, tmp_path, monkeypatch):
    """An example, saved in a working folder that has the manual's sample table."""
    monkeypatch.chdir(tmp_path)
    runpy.run_path(PROJECT / "examples" / "sales.py")
    path = tmp_path / "test_example.py"
    path.write_text(request.param.source)
    return path


@for_each("mpi")
def test_example_runs_on_two_ranks(script):
    job = run_python([script], 2)
    assert "Warning" not in job.stderr


@for_each("driver")
def test_driver_example_runs(script):
    job = run_command([sys.executable, script])
    assert job.stdout
    assert "Warning" not in job.stderr


@for_each("ray_engine")
def test_ray_engine_example_runs(script, capsys):
    started_ray()
    runpy.run_path(script, run_name="__main__")
    assert "shape: (2, 2)" in capsys.readouterr().out


@for_each("ray_group")
def test_ray_group_example_runs(script, capsys):
    started_ray()
    runpy.run_path(script, run_name="__main__")
    assert "[42, 42]" in capsys.readouterr().out


@for_each("pytest")
def test_testing_example_passes(script, pytester):
    pytester.runpytest_subprocess(script).assert_outcomes(passed=3)


def assert_refused_without_a_gpu(script, message):
    job = run_python([script], 2, env={"CUDA_VISIBLE_DEVICES": ""}, check=False)
    assert job.returncode != 0
    assert re.search(rf"SPMDError: {message}$", job.stderr, re.M), job.stderr


@for_each("gpu")
def test_gpu_example_runs_up_to_its_missing_gpu(script):
    if not IS_POLARS_1:
        cause = r"it has Polars 2\.\S+, and cudf-polars works only with Polars 1"
    elif not importlib.util.find_spec("cudf_polars"):
        cause = r"cudf-polars cannot be imported \(No module named 'cudf_polars'\)"
    else:
        cause = NO_DEVICE
    remedy = r'Nor can 1 other rank\(s\)\. To run on the CPU, use local_engine="streaming"'
    assert_refused_without_a_gpu(script, rf"rank 0 on \S+ cannot use a GPU: {cause}\. .*{remedy}")


@for_each("cudf")
def test_cudf_example_runs_up_to_its_missing_gpu(script):
    if importlib.util.find_spec("cudf_polars"):
        message = rf"cudf_engine found no usable GPU for a rank: {NO_DEVICE}\. It needs an .*"
    else:
        message = r"cudf_engine cannot load cuda\.bindings \(No module named 'cuda.*'\): .*"
    assert_refused_without_a_gpu(script, message)


def test_visits_example_writes_plain_polars_answer(tmp_path):
    example = PROJECT / "examples" / "visits.py"
    job = run_python([example, tmp_path], 3)
    assert job.stdout.count("search ad") == 1

    expected = runpy.run_path(example)["visits"](tmp_path).collect()
    assert_frame_equal(pl.read_parquet(tmp_path / "visits"), expected)


def test_daily_upsert_example_gives_plain_polars_table_when_a_day_is_repeated(tmp_path):
    example = PROJECT / "examples" / "daily_upsert.py"
    for _ in range(2):
        run_python([example, tmp_path, "2027-01-01"], 2)

    job = runpy.run_path(example)
    first = job["first_accounts"]()
    changes = job["changes"](first, date(2027, 1, 1)).collect()
    expected = upserted(first.collect(), changes, "account", deleted=pl.col("closes"))
    same_rows(pl.read_delta(str(tmp_path / "accounts")), expected)


def test_kmeans_example_finds_the_clusters_of_one_process():
    example = PROJECT / "examples" / "kmeans.py"
    printed = json.loads(run_python([example], 3).stdout)

    # In a process of its own, since importing the example starts MPI.
    dump = f"import runpy; print(runpy.run_path({str(example)!r})['simulate']().write_json())"
    rows = pl.DataFrame(json.loads(run_python(["-c", dump], 1).stdout))
    points = rows.filter("is_valid").select("x", "y").to_numpy()
    centres = points[:4]
    for _ in range(100):
        nearest = ((points[:, None] - centres) ** 2).sum(axis=2).argmin(axis=1)
        centres = np.array([points[nearest == each].mean(axis=0) for each in range(4)])

    clusters = pl.DataFrame(printed["clusters"])
    assert printed["read"] == rows.height
    assert clusters["points"].to_list() == np.bincount(nearest).tolist()
    np.testing.assert_allclose(clusters.select("x", "y").to_numpy(), centres, atol=1e-6)


SQL_SERVICE = PROJECT / "examples" / "sql_service.py"


def ask(port, path, body=None, **headers):
    """The status and the answer. A body that is not yet text is sent as JSON."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        text = body if isinstance(body, str | None) else json.dumps(body)
        headers = {"Content-Type": "application/json", **headers}
        connection.request("GET" if body is None else "POST", path, text, headers)
        response = connection.getresponse()
        return response.status, json.load(response)
    finally:
        connection.close()


def test_sql_service_starts_from_the_command_line_and_ends_on_ctrl_c(tmp_path):
    pl.DataFrame({"shop": [1, 2, 1], "amount": [3, 4, 5]}).write_parquet(tmp_path / "a.parquet")
    command = [sys.executable, SQL_SERVICE, f"sales={tmp_path}/*.parquet", "--ranks", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as server:
        try:
            port = int(server.stdout.readline().removeprefix("http://127.0.0.1:"))
            sql = "SELECT shop, sum(amount) AS total FROM sales GROUP BY shop ORDER BY shop"
            options = {"name": "panel", "time_limit": 50, "memory_limit": "64MiB", "priority": 1}
            rows = [{"shop": 1, "total": 8}, {"shop": 2, "total": 4}]
            answer = ask(port, "/query", {"sql": sql, **options})
            assert answer == (200, {"rows": rows, "truncated": False})
            server.send_signal(signal.SIGINT)
            assert server.wait(30) == 0
        finally:
            server.kill()


@pytest.fixture(scope="module")
def service():
    """The port of a service whose table `endless` never gives a row."""
    numbers = pl.LazyFrame({"n": range(10_001)}).with_columns(text=pl.format("a{}", "n"))

    def wait(_, comm):
        comm.recv((comm.rank + 1) % comm.size)

    tables = {"t": numbers, "endless": spmd.map_partitions(numbers, wait, schema={"n": pl.Int64})}
    with (
        spmd.ProcessEngine(2, fallback="raise", progress=False) as engine,
        runpy.run_path(SQL_SERVICE)["Service"](engine, tables) as server,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_sql_service_takes_strings_as_values_and_bounds_the_rows(service):
    sql = """WITH some_rows AS (SELECT * FROM t WHERE text IN ('a1', 'a2') OR text LIKE 'a999_')
        SELECT count(*) AS n FROM some_rows WHERE text <> 'read_csv(--'"""
    assert ask(service, "/query", {"sql": sql}) == (200, {"rows": [{"n": 12}], "truncated": False})
    status, answer = ask(service, "/query", {"sql": "SELECT n FROM t"})
    assert (status, len(answer["rows"]), answer["truncated"]) == (200, 10_000, True)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM read_csv('{path}')",
        "SELECT * FROM READ_CSV\n('{path}')",
        "SELECT * FROM read_csv/**/('{path}')",
        "SELECT * FROM read_csv--\n('{path}')",
        "SELECT * FROM \"read_csv\"('{path}')",
        "SELECT * FROM 'read_csv'('{path}')",
        r"SELECT * FROM E'read\x5fcsv'('{path}')",
        "SELECT * FROM read_csv . in('{path}')",
        "SELECT * FROM read_csv(DATE '{path}')",
        "SELECT * FROM '{path}'",
        "SELECT * FROM ('{path}')",
        "SELECT * FROM t, '{path}'",
        "SELECT * FROM t CROSS JOIN '{path}'",
        "WITH a AS (SELECT * FROM '{path}') SELECT * FROM a",
        "SELECT * FROM private.csv",
        "COPY t TO '{path}'",
        "SELECT 1; COPY t TO '{path}'",
        "DROP TABLE t",
    ],
)
def test_sql_service_reaches_only_its_tables(service, sql, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "private.csv").write_text("secret\n7\n")
    status, answer = ask(service, "/query", {"sql": sql.format(path=path)})
    assert status == 400
    assert re.search("send one SELECT|not allowed|must follow|was not found", answer["error"])
    assert path.read_text() == "secret\n7\n"


GOOD = {"sql": "SELECT n FROM t LIMIT 1"}


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        ({"sql": "SELECT FROM WHERE"}, {}, 400),
        ({"sql": "SELECT missing FROM t"}, {}, 400),
        ({}, {}, 400),
        ("[]", {}, 400),
        ("{", {}, 400),
        (GOOD | {"colour": 1}, {}, 400),
        (GOOD | {"priority": "high"}, {}, 400),
        (GOOD | {"memory_limit": "much"}, {}, 400),
        (GOOD | {"time_limit": 61}, {}, 400),
        (GOOD, {"Host": "rebound.invalid"}, 403),
        ("", {"Content-Length": "2049"}, 413),
        ("", {"Content-Type": "text/plain"}, 415),
        ({"sql": "SELECT * FROM endless", "memory_limit": "64KiB"}, {}, 503),
        ({"sql": "SELECT * FROM endless", "time_limit": 0.2}, {}, 504),
    ],
)
def test_sql_service_answers_with_the_status_of_the_error(service, body, headers, status):
    got, answer = ask(service, "/query", body, **headers)
    assert (got, [*answer]) == (status, ["error"])
    assert ask(service, "/query", GOOD)[0] == 200


@pytest.mark.parametrize("column", ["query", "name"])
def test_sql_service_lists_and_cancels(service, column):
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(ask, service, "/query", {"sql": "SELECT * FROM endless", "name": "slow"})
        while not (listed := ask(service, "/queries")[1]):
            assert not slow.done()
        assert [each["name"] for each in listed] == ["slow"]
        assert ask(service, "/query", GOOD)[0] == 200
        assert ask(service, "/cancel", {"query": listed[0][column]}) == (202, {})
        assert slow.result() == (409, {"error": "the query 'slow' was cancelled"})
    assert ask(service, "/queries") == (200, [])
