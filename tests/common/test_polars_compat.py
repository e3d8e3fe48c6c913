"""Each private name of Polars that the package uses, and that no other module uses one."""

import ast
import dataclasses
import io
import pickle
import re
import subprocess
import sys
import threading
import types
from collections.abc import Callable
from pathlib import Path

import cloudpickle
import polars as pl
import pytest

import polars_spmd
from polars_spmd import SPMDError
from polars_spmd.common import polars_compat

ROWS = pl.DataFrame({"a": [2, 1]})
# Only Polars 2's `sink_iceberg` needs those of Iceberg.
INTERNALS = {
    name: path
    for name, path in polars_compat.INTERNALS.items()
    if not (polars_compat.IS_POLARS_1 and ".iceberg." in path)
}


@pytest.mark.parametrize("name", INTERNALS)
def test_internal_name_exists(name):
    owner, attribute = polars_compat.owner_and_name(name)
    kind = {"extension_types": dict, "storage_keys_of_polars": frozenset}.get(name, Callable)
    assert isinstance(getattr(polars_compat, name), kind)
    assert isinstance(vars(owner)[attribute], kind)


def test_in_process_query():
    query = ROWS.lazy().collect(background=True)
    query.fetch_blocking()  # Polars aborts the process if it is dropped unfetched.
    assert type(query) is polars_compat.InProcessQuery


def test_wrap_and_unwrap_df():
    inner = polars_compat.unwrap_df(ROWS)
    assert type(inner) is polars_compat.PyDataFrame
    assert polars_compat.wrap_df(inner).equals(ROWS)


def test_wrap_and_unwrap_ldf():
    assert polars_compat.wrap_ldf(polars_compat.unwrap_ldf(ROWS.lazy())).collect().equals(ROWS)


def test_unwrap_sql_context():
    assert polars_compat.unwrap_sql_context(pl.SQLContext(rows=ROWS)).get_tables() == ["rows"]


def test_is_eager():
    assert polars_compat.is_eager(pl.QueryOptFlags._eager())
    assert not polars_compat.is_eager(pl.QueryOptFlags())


def test_partition_options():
    options = polars_compat.partition_options(pl.PartitionBy("out", key="a"))
    assert (options.base_path, options.file_path_provider) == ("out", None)


def test_describe_plan():
    assert "DF [" in polars_compat.describe_plan(ROWS.lazy())


def test_serialize_binary():
    polars_compat.serialize_binary(ROWS.lazy(), file := io.BytesIO())
    assert pl.LazyFrame.deserialize(io.BytesIO(file.getvalue())).collect().equals(ROWS)


def test_sink_batches_refuses_a_sink(tmp_path):
    polars_compat.sink_batches(ROWS.lazy(), bool, True, None)
    sink = ROWS.lazy().sink_ipc(tmp_path / "out", lazy=True)
    with pytest.raises(pl.exceptions.InvalidOperationError):
        polars_compat.sink_batches(sink, bool, True, None)


@pytest.mark.parametrize("optimizations", [None, pl.QueryOptFlags.none()])
def test_visit(optimizations):
    node = polars_compat.visit(ROWS.lazy(), optimizations).view_current_node()
    assert polars_compat.wrap_df(node.df).equals(ROWS)


def test_visit_runs_nothing(tmp_path):
    plan = polars_compat.visit(ROWS.lazy().sink_ipc(tmp_path / "out", lazy=True))
    assert "File" in plan.view_current_node().payload
    assert not list(tmp_path.iterdir())
    with pytest.raises(pl.exceptions.ColumnNotFoundError):
        polars_compat.visit(ROWS.lazy().select("b"))


def test_sinked_path():
    fields = [field.name for field in dataclasses.fields(polars_compat.SinkedPath)]
    assert fields == ["path", "num_rows", "num_bytes"]


@pytest.mark.parametrize("value", [ROWS, [ROWS]])
def test_set_gevent_result(value):
    pytest.importorskip("gevent")
    polars_compat.set_gevent_result(result := polars_compat.GeventDataFrameResult(), value)
    assert repr(result.get()) == repr(value)


def test_provider_settings(tmp_path, monkeypatch):
    pytest.importorskip("boto3")
    (config := tmp_path / "config").write_text(
        "[profile own]\nendpoint_url = http://127.0.0.1:1\n"
        "aws_access_key_id = a\naws_secret_access_key = b\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    settings = polars_compat.provider_settings(pl.CredentialProviderAWS(profile_name="own"))
    assert settings == ({"endpoint_url": "http://127.0.0.1:1"}, True)
    assert polars_compat.provider_settings(None) == ({}, True)


def test_is_inside_sink_delta(tmp_path, monkeypatch):
    pytest.importorskip("deltalake")

    def stop(*args, **options):
        raise InterruptedError(polars_compat.is_inside_sink_delta())

    monkeypatch.setattr(pl.LazyFrame, "collect_batches", stop)
    with pytest.raises(InterruptedError, match="True"):
        ROWS.lazy().sink_delta(tmp_path, delta_write_options={"name": "rows"})
    assert not polars_compat.is_inside_sink_delta()


def test_is_inside_eager_method():
    # The search stops at the user's code, so its caller has to seem to be the package's.
    search = types.FunctionType(
        (lambda _: polars_compat.is_inside_eager_method()).__code__,
        {"polars_compat": polars_compat, "__name__": "polars_spmd.caller"},
    )
    assert ROWS.pipe(search)
    assert ROWS["a"].map_elements(search, pl.Boolean).all()
    assert not ROWS.lazy().pipe(search)
    assert not ROWS.pipe(lambda _: polars_compat.is_inside_eager_method())


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("select_engine", lambda: pl.collect_all([ROWS.lazy()])),
        ("select_engine_in_methods", lambda: ROWS.lazy().collect()),
    ],
)
def test_polars_selects_its_engine_through(name, call, monkeypatch):
    def stop(engine):
        raise InterruptedError(engine)

    monkeypatch.setattr(*polars_compat.owner_and_name(name), stop)
    with pytest.raises(InterruptedError, match="auto"):
        call()


@pytest.mark.parametrize(
    ("call", "is_callback"),
    [
        (lambda note: ROWS.lazy().map_batches(note).collect(engine="in-memory"), True),
        (lambda note: ROWS.select(pl.col("a").map_batches(note, pl.Int64)), True),
        (lambda note: ROWS["a"].map_elements(note, pl.Int64), True),
        (lambda note: ROWS.map_rows(note), True),
        (lambda note: ROWS.lazy().pipe_with_schema(lambda lf, _: note(lf)).explain(), True),
        (lambda note: pl.defer(lambda: note(ROWS), schema=ROWS.schema).collect(), True),
        (
            lambda note: pl.defer(lambda: ROWS, schema=lambda: note(ROWS.schema)).collect_schema(),
            True,
        ),
        (lambda note: ROWS.pipe(note), False),
        (lambda note: ROWS.lazy().pipe(note), False),
        (lambda note: pl.concat(map(note, [ROWS])), False),
        (lambda note: pl.Series(note(each) for each in [1]), False),
    ],
)
def test_callback_depth(call, is_callback):
    seen = set()
    call(lambda value: seen.add(polars_compat.callback_depth() > 0) or value)
    assert seen == {is_callback}


@pytest.mark.parametrize(
    ("module", "patch", "function"),
    [
        (pickle, polars_compat.patch_pickle, hex),
        (cloudpickle, polars_compat.patch_cloudpickle, lambda value: value),
    ],
)
def test_polars_pickles_through_the_patch_on_this_thread_alone(module, patch, function):
    query, original, elsewhere = ROWS.lazy().map_batches(function), module.dumps, []
    with patch(lambda _: b"stand-in"):
        assert b"stand-in" in query.serialize()
        thread = threading.Thread(target=lambda: elsewhere.append(query.serialize()))
        thread.start()
        thread.join()
    assert b"stand-in" not in elsewhere[0]
    assert module.dumps is original


def test_a_missing_attribute_is_named(monkeypatch):
    monkeypatch.delattr(flags := pl.QueryOptFlags(), "_pyoptflags")
    with pytest.raises(SPMDError, match=r"needs QueryOptFlags\._pyoptflags\.eager, which Polars"):
        polars_compat.is_eager(flags)


WITHOUT_THE_NAMES = """
import importlib, pkgutil, sys
import polars, pytest

for path in sys.argv[1:]:
    module, _, name = f"polars.{path}".partition(":")
    delattr(importlib.import_module(module), name)

import polars_spmd, polars_spmd.testing.plugin, polars_spmd.engine.cli
from polars_spmd.common import polars_compat

for name in polars_compat.INTERNALS:
    with pytest.raises(polars_spmd.SPMDError, match="needs polars.*Upgrade polars-spmd"):
        getattr(polars_compat, name)
"""


def test_the_package_and_its_plugin_import_without_the_names():
    others = ["lazyframe.in_process:InProcessQuery", "lazyframe.query_result:QueryResult"]
    names = [*INTERNALS.values(), *others]
    subprocess.run([sys.executable, "-c", WITHOUT_THE_NAMES, *names], check=True)


PUBLIC_MODULES = ("polars", "polars.exceptions", "polars.io.plugins", "polars.testing")
INTERNAL_PATH = re.compile(r"(pl|polars)\.(_[a-z]|(dataframe|functions|io|lazyframe|series)\.)")
# Private attributes of Polars' objects. Those of `self` belong to our own classes.
PRIVATE = re.compile(
    r"_(l?df|s|py[a-z]+|ctxt|from_py[a-z]+|pl_\w+|callback_all|select_engine|row_encode"
    r"|storage_update_options|can_use_as_provider)"
)


def private_uses(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                paths = [each.name for each in names]
            case ast.ImportFrom(module=str(module), names=names):
                paths = [module, *(f"{module}.{x.name}" for x in names if x.name[0] == "_")]
            case ast.Attribute(value=owner, attr=name):
                text = ast.unparse(node)
                is_private = PRIVATE.fullmatch(name) and ast.unparse(owner) != "self"
                is_swap = name == "dumps" and isinstance(node.ctx, ast.Store)
                is_on_class = re.fullmatch(r"pl\.[\w.]+\._[a-z]\w*", text)
                if is_private or is_swap or is_on_class or INTERNAL_PATH.match(text):
                    yield text
                continue
            case ast.Constant(value=str(text)):
                if text.startswith("polars.") and INTERNAL_PATH.match(text):
                    yield text
                continue
            case _:
                continue
        yield from (x for x in paths if x.split(".")[0] == "polars" and x not in PUBLIC_MODULES)


@pytest.mark.parametrize(
    "source",
    [
        "import polars._warnings",
        "from polars import _plr",
        "from polars.lazyframe.in_process import InProcessQuery",
        "frame._ldf.visit()",
        "pl.DataFrame._from_arrow(table)",
        "pl.io.partition.SinkedPath",
        "pickle.dumps = own",
        "module.startswith('polars.dataframe.')",
    ],
)
def test_the_scan_finds(source):
    assert list(private_uses(source))


def test_no_other_module_uses_a_private_name():
    files = set(Path(polars_spmd.__file__).parent.rglob("*.py")) - {Path(polars_compat.__file__)}
    assert [(str(file), use) for file in files for use in private_uses(file.read_text())] == []
