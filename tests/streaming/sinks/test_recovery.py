"""Sinks of the engine that are killed, and the scans, sinks and command that come next."""

import contextlib
import itertools
import shutil
from functools import partial

import duckdb
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from polars_spmd.engine.cli import main
from tests.streaming.sinks.support import contents
from tests.streaming.storage.support import failing_at, killed_at
from tests.support.ranks import on_ranks

ROWS = pl.DataFrame({"n": range(12), "k": [0, 1, 2] * 4, "v": 0})


def start(root, kind="parquet"):
    shutil.rmtree(root, ignore_errors=True)
    getattr(ROWS.lazy(), f"sink_{kind}")(pl.PartitionBy(root / "t", key="k", max_rows_per_file=1))
    return root / "t"


def add_one(base, kind="parquet"):
    query = getattr(pl, f"scan_{kind}")(base).with_columns(pl.col("v") + 1)
    target = pl.PartitionBy(base, key="k")
    on_ranks(lambda engine: getattr(query, f"sink_{kind}")(target, engine=engine))


def runs_in(rows):
    """How often the rows were changed, if all are there and were changed equally often."""
    assert sorted(rows["n"]) == list(range(12))
    (count,) = set(rows["v"])
    return count


def is_tidy(root):
    return not [path for path in contents(root) if ".spmd" in path or "INCOMPLETE" in path]


def scan(base):
    return on_ranks(lambda engine: pl.scan_parquet(base).collect(engine=engine))[0]


def read_by_others(base, kind):
    readers = [
        lambda: getattr(pl, f"scan_{kind}")(base).collect(),
        lambda: getattr(pl, f"scan_{kind}")(base / f"*/*.{kind}").collect(),
        lambda: getattr(pl, f"scan_{kind}")(base / f"*/0*.{kind}").collect(),
        lambda: getattr(pl, f"scan_{kind}")(base.parent / "**/*").collect(),
        lambda: duckdb.sql(f"select n, v from '{base}/*/*.{kind}'").pl(),
    ]
    for read in readers:
        try:
            yield runs_in(read())
        except (pl.exceptions.PolarsError, OSError, duckdb.Error):
            yield None


@pytest.mark.timeout(300)
def test_a_kill_at_each_call_of_a_sink_over_its_own_input(tmp_path, caplog, capsys):
    seen, results = set(), []
    for number in itertools.count():
        if not killed_at(number, partial(add_one, base := start(tmp_path / "root"))):
            break
        seen.update(before := list(read_by_others(base, "parquet")))
        if number % 3 == 0:
            runs = runs_in(scan(base))
        elif number % 3 == 1:
            add_one(base)
            runs = runs_in(pl.read_parquet(base)) - 1
        else:
            assert main(["recover", str(base)]) == 0
            runs = runs_in(pl.read_parquet(base))
        assert is_tidy(base.parent)
        assert runs >= max(filter(None, before), default=0)  # What was seen is not taken back.
        results.append(runs)
    assert [runs for runs, _ in itertools.groupby(results)] == [0, 1]
    assert seen == {0, 1, None}
    for text in (caplog.text, capsys.readouterr().out):
        assert f"finished the commit of a killed job at {base}" in text
        assert f"undid the commit of a killed job at {base}" in text


@pytest.mark.timeout(300)
def test_an_error_in_each_call(tmp_path):
    for number in itertools.count():
        base, runs = start(tmp_path / "root"), 1
        with failing_at(number) as calls:
            try:
                add_one(base)
            except OSError:
                runs = 0
        if len(calls) <= number:
            break
        assert runs_in(scan(base)) == runs
        assert is_tidy(base.parent)


def kill_in_the_midst(root, kind="parquet"):
    for number in itertools.count(20, 2):
        base = start(root, kind)
        assert killed_at(number, partial(add_one, base, kind))
        if len([*base.glob("*/*INCOMPLETE*")]) == 3 and len([*base.glob("*/????????.*")]) < 12:
            return base
    raise AssertionError


def test_no_program_reads_half_a_csv_table(tmp_path):
    base = kill_in_the_midst(tmp_path / "root", "csv")
    assert list(read_by_others(base, "csv")) == [None] * 5
    with pytest.raises(pl.exceptions.PolarsError, match="run-polars-spmd-recover"):
        pl.scan_csv(base).collect_schema()
    with pytest.raises(OSError, match="frame"):
        pl.scan_csv(base / "*/*.csv", ignore_errors=True, truncate_ragged_lines=True).collect()


SCANS = {
    "a glob": lambda engine, base: pl.scan_parquet(base / "*/0*.parquet"),
    "from above": lambda engine, base: pl.scan_parquet(base.parent / "**/*.parquet"),
    "a partition": lambda engine, base: pl.scan_parquet(base / "k=2"),
    "a file": lambda engine, base: pl.scan_parquet(base / "k=2/00000000.parquet"),
    "a URL": lambda engine, base: pl.scan_parquet(base.as_uri()),
    "a schema that is asked for": lambda engine, base: pl.scan_parquet(base).pipe_with_schema(
        lambda lf, _: lf
    ),
    "partitioned": lambda engine, base: engine.partitioned(pl.scan_parquet(base)),
}


def test_any_scan_that_touches_the_table_recovers_it(tmp_path):
    kill_in_the_midst(tmp_path / "killed")
    for name, source in SCANS.items():
        shutil.copytree(tmp_path / "killed", root := tmp_path / name, symlinks=True)
        rows = on_ranks(lambda e, f=source, r=root: f(e, r / "t").collect(engine=e))[0]
        assert set(rows["v"]) == {1}, name
        assert runs_in(pl.read_parquet(root / "t")) == 1
        assert is_tidy(root)


@pytest.mark.parametrize("has_link", [False, True])
def test_a_file_that_is_written_over_itself(tmp_path, has_link):
    path, results = tmp_path / "root" / "t.csv", []

    def add():
        query = pl.scan_csv(path).with_columns(pl.col("v") + 1)
        on_ranks(lambda engine: query.sink_csv(path, engine=engine))

    for number in itertools.count():
        shutil.rmtree(path.parent, ignore_errors=True)
        path.parent.mkdir()
        ROWS.write_csv(path)
        if has_link:
            (path.parent / "link.csv").hardlink_to(path)
        if not killed_at(number, add):
            break
        try:
            runs_in(pl.read_csv(path))
        except OSError:
            assert has_link
        add()
        results.append(runs_in(pl.read_csv(path)))
        assert set(contents(path.parent).values()) == {path.read_bytes()}
    assert [runs for runs, _ in itertools.groupby(results)] == [1, 2]


def test_a_new_target_is_whole_or_not_there(tmp_path):
    base = tmp_path / "root" / "a" / "t"

    def write():
        on_ranks(lambda e: ROWS.lazy().sink_parquet(pl.PartitionBy(base, key="k"), engine=e))

    for number in itertools.count(0, 2):
        shutil.rmtree(tmp_path / "root", ignore_errors=True)
        (tmp_path / "root").mkdir()
        if not killed_at(number, write):
            break
        with contextlib.suppress(pl.exceptions.PolarsError):
            assert pl.read_parquet(tmp_path / "root").height == ROWS.height
        assert main(["recover", str(base)]) == 0
        if contents(tmp_path / "root"):
            assert_frame_equal(pl.read_parquet(base).sort("n"), ROWS)
            assert is_tidy(tmp_path)
