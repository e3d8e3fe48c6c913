"""Saved work is reused only by the same job, and only for the same inputs and functions."""

import argparse
import dataclasses
import functools
import importlib
import math
import os
import shutil
import sqlite3
import string
import sys
import textwrap

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_spmd as spmd
from polars_spmd.common import version
from polars_spmd.streaming.udfs.identity import UnknownIdentity, identity_of
from polars_spmd.streaming.udfs.summary import UdfSummary
from tests.support.checkpoints import ROWS, count_call

pytestmark = pytest.mark.usefixtures("free_writes")


def scoring(job):
    return lambda engine: job.scored().collect(engine=engine)


@pytest.mark.parametrize("is_finished", [False, True])
def test_an_input_of_the_same_name_size_and_mtime_is_noticed(job, is_finished, caplog):
    other = job.rows.with_columns(pl.col("key").reverse())
    job.rows.write_parquet(job.input, compression="uncompressed", statistics=False)
    other.write_parquet(copy := job.folder / "copy", compression="uncompressed", statistics=False)
    before = job.input.stat()
    os.utime(copy, ns=(before.st_atime_ns, before.st_mtime_ns))
    (job.stop_after if is_finished else job.interrupt)(scoring(job))
    shutil.copy2(copy, job.input)
    assert (job.input.stat().st_size, job.input.stat().st_mtime) == (
        before.st_size,
        before.st_mtime,
    )

    assert_frame_equal(job.resume(scoring(job)), other.with_columns(score=3 * pl.col("id")))
    assert job.calls == ROWS
    assert "input.parquet has changed" in caplog.text


def test_a_new_file_under_a_glob_is_noticed(job):
    def program(engine):
        return pl.scan_parquet(job.folder / "*.parquet").select(pl.len()).collect(engine=engine)

    job.stop_after(program)
    shutil.copy(job.input, job.folder / "more.parquet")
    assert job.resume(program).item() == 2 * ROWS


def test_a_run_without_resume_reuses_nothing_and_says_how_to(job, caplog):
    model, folder = job.folder / "model", str(job.folder)

    def predict(value):
        count_call(folder)
        return value * int(model.read_text())

    def program(engine):
        scores = pl.scan_parquet(job.input).select(pl.col("id").map_elements(predict, pl.Int64))
        return scores.collect(engine=engine)

    model.write_text("2")
    job.interrupt(program)
    model.write_text("5")
    job.interrupt(program, after=50)
    assert "resume=True" in caplog.text

    # The later job is the one that is resumed, although the earlier one had come further.
    assert_frame_equal(job.resume(program), job.rows.select(pl.col("id") * 5))
    assert job.calls >= ROWS - 50 - 3
    assert len(job.leftovers()) == 1


MODULE = """
    from tests.support.checkpoints import count_call
    FACTOR = 2
    def helper(value):
        return value + 1
    def score(value):
        count_call({folder!r})
        return helper(value) * FACTOR - 7
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [("- 7", "- 70"), ("+ 1", "+ 10"), ("= 2", "= 20"), ("FACTOR =", "\n\nFACTOR =")],
)
def test_an_edit_of_a_udf_its_helper_or_its_global_is_noticed(job, monkeypatch, old, new):
    monkeypatch.syspath_prepend(job.folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    source = textwrap.dedent(MODULE).format(folder=str(job.folder))

    def query(text):
        (job.folder / "scoring.py").write_text(text)
        sys.modules.pop("scoring", None)
        module = importlib.import_module("scoring")
        value = pl.col("id").map_elements(lambda each: module.score(each), pl.Int64)
        return pl.scan_parquet(job.input).select(value)

    first = query(source)
    job.interrupt(lambda engine: first.clone().collect(engine=engine))
    job.fail_after(None)
    second = query(source.replace(old, new))
    expected = second.collect()

    assert_frame_equal(job.resume(lambda engine: second.clone().collect(engine=engine)), expected)
    assert (job.calls == ROWS) == (new.strip() != old)  # Moving a line changes nothing.


def times(factor):
    return pl.col("id").map_elements(lambda each: math.prod([each, factor]), pl.Int64)


@pytest.mark.parametrize(
    "make",
    [
        lambda rows, a, b, chosen: rows.with_columns(a=a, b=b, best=chosen),
        lambda rows, a, b, chosen: rows.select((a - b) / chosen),
        lambda rows, a, b, chosen: rows.filter((a > b) & (chosen > 0)),
        lambda rows, a, b, chosen: rows.with_columns(
            a.alias("x" if chosen is a else "y"), b.alias("y" if chosen is a else "x")
        ).select("x"),
    ],
)
def test_udfs_of_one_name_are_told_apart_by_their_places(job, make):
    a, b = times(2), times(-1)

    def choosing(chosen):
        def program(engine):
            job.rows.lazy().sort("id").collect(engine=engine)
            return make(pl.scan_parquet(job.input), a, b, chosen).collect(engine=engine)

        return program

    job.stop_after(choosing(a))
    assert_frame_equal(job.resume(choosing(b)), make(job.rows.lazy(), a, b, b).collect())


def identity(function):
    return identity_of(UdfSummary(function, is_source=False))


def with_a_model(value):
    class Model:
        def __init__(self):
            self.layers = [{"weights": np.full(3, value)}]

        def predict(self, row):
            return self.layers[0]["weights"] @ row

    models = {"only": Model()}
    return lambda row: models["only"].predict(row)


def with_a_method(value):
    namespace = {"dataclasses": dataclasses, "__name__": __name__}
    exec(f"@dataclasses.dataclass\nclass A:\n  def f(self): return {value}", namespace)
    held = [namespace["A"]()]
    return lambda _: held[0].f()


def with_a_factory(value):
    load = spmd.once_per_rank(lambda: value)
    return lambda _: load()


def with_a_library_object(value):
    template = string.Template(f"$x and {value}")
    return lambda row: template.substitute(x=row)


def with_a_cached_helper(value):
    helper = functools.cache(lambda row: row + value)
    return lambda row: helper(row)


def with_an_expression(value):
    expression = pl.first().map_elements(lambda row: row + value, pl.Int64)
    return lambda frame: frame.select(expression)


def with_an_order(value):
    ranks = dict.fromkeys("ab" if value == 1 else "ba")
    return lambda row: list(ranks).index(row)


@pytest.mark.parametrize(
    "make",
    [
        *(with_a_model, with_a_method, with_a_factory, with_a_library_object),
        *(
            with_a_cached_helper,
            with_an_expression,
            with_an_order,
            lambda value: np.poly1d([value, 1]),
        ),
        lambda value: functools.partial(pow, exp=value),
    ],
)
def test_whatever_a_udf_can_reach_is_part_of_its_identity(make):
    assert identity(make(1)) == identity(make(1)) != identity(make(2))


def test_a_log_is_no_part_of_a_udfs_identity():
    log = []

    def noting(value):
        log.append(value)
        return value

    before = identity(noting)
    noting(1)
    assert identity(noting) == before


def test_only_the_options_that_a_udf_reads_are_part_of_its_identity():
    def reading(**given):
        options = argparse.Namespace(**given)
        return identity(lambda value: value * options.factor)

    assert reading(factor=2, ranks=2) == reading(factor=2, ranks=3) != reading(factor=3, ranks=2)


def test_the_command_line_is_part_of_a_udf_that_reads_it(monkeypatch):
    def given(factor):
        monkeypatch.setattr(sys, "argv", ["job.py", factor])
        return identity(lambda value: value * int(sys.argv[1]))

    assert given("2") == given("2") != given("3")


@pytest.mark.parametrize("search", [lambda name: globals()[name], lambda text: eval(text)])
def test_a_udf_that_looks_names_up_has_no_identity(search):
    with pytest.raises(UnknownIdentity, match="may find anything"):
        identity(search)


def test_a_udf_with_what_cannot_be_compared_has_no_identity():
    database = sqlite3.connect(":memory:")
    with pytest.raises(UnknownIdentity, match=r"Connection.*once_per_rank"):
        identity(lambda value: database.execute(value))
    database.close()


@pytest.mark.parametrize("what", ["package", "release", "Polars"])
def test_another_version_recomputes(job, monkeypatch, what, caplog):
    monkeypatch.syspath_prepend(job.folder)
    (installed := job.folder / "model-1.0.dist-info").mkdir()
    job.stop_after(scoring(job))
    if what == "package":
        installed.rename(job.folder / "model-1.1.dist-info")
    else:
        owner, name = (version, "VERSION") if what == "release" else (pl, "__version__")
        monkeypatch.setattr(owner, name, getattr(owner, name) + ".1")

    assert_frame_equal(job.resume(scoring(job)), job.expected)
    assert job.calls == ROWS
    assert ("installed package" if what == "package" else "another release") in caplog.text


BY_RANK = {
    "partitioned": lambda job, engine: engine.partitioned(job.rows[: ROWS * (engine.rank == 0)]),
    "rank_local": lambda job, _: pl.scan_parquet(job.input).with_columns(
        pl.col("key").map_elements(spmd.rank_local(lambda key: key), pl.Int64)
    ),
    "map_partitions": lambda job, _: spmd.map_partitions(
        pl.scan_parquet(job.input), lambda rows, _: rows, schema=job.rows.schema
    ),
    "repartition": lambda job, _: spmd.repartition(pl.scan_parquet(job.input), to=pl.lit(0)),
}


@pytest.mark.parametrize("name", BY_RANK)
def test_work_that_depends_on_the_rank_is_redone(job, name, caplog):
    def program(engine):
        return BY_RANK[name](job, engine).with_columns(score=job.tripled()).collect(engine=engine)

    job.stop_after(program)

    assert_frame_equal(job.resume(program, 3), job.expected)
    assert job.calls == ROWS
    assert name in caplog.text


def test_rows_that_the_user_has_placed_by_key_stay_together(job):
    def program(engine):
        placed = spmd.repartition(pl.scan_parquet(job.input), "key")
        own = engine.collect_local(placed.with_columns(score=job.tripled()))
        return engine.comm.allgather(own)

    job.stop_after(program)
    parts = job.resume(program, 4)

    assert sum(each["key"].n_unique() for each in parts) == job.rows["key"].n_unique()
    assert_frame_equal(pl.concat(parts).sort("id"), job.expected)
