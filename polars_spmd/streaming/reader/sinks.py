"""Reads a sink's options, and writes Polars' node again with another target."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import polars as pl
from polars.io.partition import SinkedPathsCallbackArgs

from polars_spmd.streaming.dsl.expansion import expand
from polars_spmd.streaming.dsl.expression import variant
from polars_spmd.streaming.dsl.references import referenced
from polars_spmd.streaming.dsl.steps import Step, StepReader
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.fallback import Fallback
from polars_spmd.streaming.reader import probes
from polars_spmd.streaming.reader.reading import choice, known
from polars_spmd.streaming.reader.sink_steps import TABLES, OpaqueSinkStep, SinkStep
from polars_spmd.streaming.sinks.base import SinkGroup
from polars_spmd.streaming.sinks.object_storage import ObjectSink, PartitionedObjectSink
from polars_spmd.streaming.sinks.partitioned import PartitionedSink
from polars_spmd.streaming.sinks.single_file import FileSink
from polars_spmd.streaming.sinks.streams import StreamSink
from polars_spmd.streaming.sinks.tables import TableSink
from polars_spmd.streaming.sinks.targets import (
    Attach,
    FileTarget,
    PartsTarget,
    Provider,
    Report,
    local_path,
)

_EXTENSIONS = {"Parquet": "parquet", "Ipc": "ipc", "Csv": "csv", "NDJson": "jsonl"}
_COMMON = "mkdir maintain_order sync_on_close cloud_options sinked_paths_callback"
_NO_LIMIT = (1 << 64) - 1


def read_sink(step: Step, inputs: Sequence[Operator]) -> Operator:
    if not isinstance(step, SinkStep):
        raise pl.exceptions.InvalidOperationError(
            "a sink cannot be used as the input of another operation"
        )
    if isinstance(step, OpaqueSinkStep):
        return _unchanged([], lambda: step.whole, step.reason)
    if step.attach is not None:
        in_order = step.fields["maintain_order"]
        return StreamSink(inputs[0], "a file object", step.attach, in_order=in_order)
    if step.original is None:
        return SinkGroup(inputs)
    try:
        return _read(step.original, inputs[0])
    except Unsupported as reason:
        return _unchanged(inputs, step.original.on, str(reason))


def _unchanged(
    inputs: Sequence[Operator], sink: Callable[..., pl.LazyFrame], reason: str
) -> Operator:
    def write(*frames: pl.LazyFrame) -> pl.LazyFrame:
        return sink(*frames).collect(engine="streaming").lazy()

    return Fallback(inputs, {}, "sink", write, reason)


def _read(sink: Step, source: Operator) -> Operator:
    kind, options = variant(sink.fields["payload"])
    if kind in TABLES:  # Not checked here: resolving it reads the table, and may create it.
        result = _object(options["commit_result_df"])
        return TableSink(source, f"to the {kind} table", sink.on, result)
    # Polars checks the options, the extension and the keys, and writes nothing yet.
    sink.on(source.empty).collect_schema()
    if kind == "Callback":
        attach: Attach = sink.on
        return StreamSink(source, "a callback", attach, in_order=options["maintain_order"])
    if kind == "File":
        return _read_file(sink, options, source)
    if kind == "Partitioned":
        return _read_partitioned(sink, options, source)
    raise Unsupported(f"its kind {kind} is not known")


def _read_file(sink: Step, options: Mapping[str, Any], source: Operator) -> Operator:
    known(options, "target file_format unified_sink_args")
    common = known(options["unified_sink_args"], _COMMON)
    target = FileTarget(
        path=options["target"]["inner"],
        format=variant(options["file_format"])[0],
        redirect=partial(_redirect, sink),
        mkdir=common["mkdir"],
        report=_report(common),
    )
    if (path := local_path(target.path)) is None:
        return ObjectSink(source, target, in_order=common["maintain_order"])
    return FileSink(source, target, path, in_order=common["maintain_order"])


def _read_partitioned(sink: Step, options: Mapping[str, Any], source: Operator) -> Operator:
    known(
        options,
        "base_path file_path_provider partition_strategy file_format unified_sink_args "
        "max_rows_per_file approximate_bytes_per_file",
    )
    common = known(options["unified_sink_args"], _COMMON)
    file_format = variant(options["file_format"])[0]
    target = PartsTarget(
        path=options["base_path"]["inner"],
        format=file_format,
        redirect=partial(_redirect, sink),
        report=_report(common),
        extension=choice(file_format, _EXTENSIONS),
        keys=_keys(options["partition_strategy"], source),
        provider=_callback(options["file_path_provider"], "Function"),
        max_rows=options["max_rows_per_file"],
        max_bytes=options["approximate_bytes_per_file"],
        find_objects=partial(_find_objects, common["cloud_options"]),
    )
    if (path := local_path(target.path)) is None:
        return PartitionedObjectSink(source, target, in_order=common["maintain_order"])
    return PartitionedSink(source, target, path, in_order=common["maintain_order"])


def _keys(strategy: Any, source: Operator) -> list[pl.Expr]:
    if strategy == "FileSize":
        return []
    kind, options = variant(strategy)
    if kind != "Keyed":
        raise Unsupported(f"its way to partition, {kind}, is not known")
    known(options, "keys include_keys", keys_pre_grouped=False)
    keys = expand(options["keys"], source.empty, None)
    probes.refuse_category_codes(source, keys)
    return [key.polars for key in keys]


def _object(pickled: Any) -> Any:
    objects = list(referenced(bytes(pickled)).values())
    if len(objects) != 1:
        raise Unsupported("Polars has copied one of its Python objects")
    return objects[0]


def _callback(encoded: Any, expected: str) -> Any:
    if encoded is None:
        return None
    kind, pickled = variant(encoded)
    if kind != expected:
        raise Unsupported(f"its callback of the kind {kind} is not known")
    return _object(pickled)


def _report(common: Mapping[str, Any]) -> Report | None:
    callback = _callback(common["sinked_paths_callback"], "Callback")
    if callback is None:
        return None
    return lambda paths: callback(SinkedPathsCallbackArgs(paths=paths))


def _redirect(
    sink: Step,
    frame: pl.LazyFrame,
    path: str,
    report: Report,
    *,
    naming: Provider | str | None = None,
    rows_per_file: int | None = None,
) -> pl.LazyFrame:
    # Polars encodes our callbacks in a sink of its own. Closures, so that it cannot copy them.
    provider = (lambda part: naming(part)) if callable(naming) else None
    model = StepReader().read(
        pl.LazyFrame().sink_parquet(
            pl.PartitionBy("model", file_path_provider=provider, max_rows_per_file=1),
            sinked_paths_callback=lambda written: report(written.paths),
            lazy=True,
        )
    )
    ours = variant(model.fields["payload"])[1]
    kind, options = variant(sink.fields["payload"])
    callback = ours["unified_sink_args"]["sinked_paths_callback"]
    common = options["unified_sink_args"] | {"sinked_paths_callback": callback, "mkdir": False}
    options = options | {"unified_sink_args": common}
    if kind == "File":
        options["target"] = {"inner": path}
    else:
        options["base_path"] = {"inner": path}
        options["file_path_provider"] = ours["file_path_provider"] or {
            "Hive": {"extension": naming}
        }
    if rows_per_file is not None:
        options |= {"max_rows_per_file": rows_per_file, "approximate_bytes_per_file": _NO_LIMIT}
    return sink.on(frame, payload={kind: options})


def _find_objects(cloud_options: Any, pattern: str) -> list[str]:
    """A scan is Polars' only way to list objects. With a schema given, it opens none."""
    model = StepReader().read(pl.scan_csv("model", schema={"line": pl.String}))
    scan = model.on(
        sources={"Paths": [{"inner": pattern}]},
        unified_scan_args=model.fields["unified_scan_args"] | {"cloud_options": cloud_options},
    )
    scan.collect_schema()  # Lists them without the GIL, which `visit` would hold meanwhile.
    return list(getattr(scan._ldf.visit().view_current_node(), "paths", ()))
