"""Translates a sink into its operator, and redirects Polars' sink to a staging folder."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.common.errors import SPMDError
from polars_spmd.common.polars_compat import variant
from polars_spmd.streaming.dsl.randomness import is_random
from polars_spmd.streaming.dsl.references import References, referenced
from polars_spmd.streaming.dsl.steps import Step, StepReader
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.fallback import Fallback
from polars_spmd.streaming.scans.unsplit import OpenFileQuery
from polars_spmd.streaming.sinks import targets
from polars_spmd.streaming.sinks.base import SinkGroup
from polars_spmd.streaming.sinks.partitioned import PartitionedSink
from polars_spmd.streaming.sinks.relay import StreamSink
from polars_spmd.streaming.sinks.single_file import FileSink
from polars_spmd.streaming.sinks.targets import Destination, PartsTarget, Provider, Report, Scan
from polars_spmd.streaming.storage.credentials import CloudOptions
from polars_spmd.streaming.storage.local import LOCAL
from polars_spmd.streaming.storage.objects import ObjectStore
from polars_spmd.streaming.storage.paths import is_stream, local_path
from polars_spmd.streaming.storage.store import Store
from polars_spmd.streaming.translate import probes
from polars_spmd.streaming.translate.context import choice, known
from polars_spmd.streaming.translate.rewrites import as_written
from polars_spmd.streaming.translate.sink_steps import OpaqueSinkStep, SinkStep

_COMMON = "mkdir maintain_order sync_on_close cloud_options sinked_paths_callback"
_PARTITIONED = """
    base_path file_path_provider partition_strategy file_format unified_sink_args
    max_rows_per_file approximate_bytes_per_file
"""


def translate_sink(step: Step, inputs: Sequence[Operator]) -> Operator:
    if not isinstance(step, SinkStep):
        raise pl.exceptions.InvalidOperationError(
            "a sink cannot be used as the input of another operation"
        )
    if isinstance(step, OpaqueSinkStep):
        refuse_unstaged(step.whole, step.reason)
        whole = _unchanged([], lambda: step.whole, step.reason)
        is_unchecked = step.outline is not None and step.outline.scans_open_file
        return OpenFileQuery(whole, "a sink with lazy=True") if is_unchecked else whole
    if step.attach is not None:
        in_order = step.fields["maintain_order"]
        return StreamSink(inputs[0], "a file object", step.attach, in_order=in_order)
    if step.original is None:
        return SinkGroup(inputs)
    try:
        return _translate(step.original, inputs[0])
    except Unsupported as reason:
        if step.fields.keys() & {"File", "Partitioned"}:
            raise _unstaged_error(str(reason)) from None
        return _unchanged(inputs, step.original.on, str(reason))


def _unstaged_error(reason: str) -> SPMDError:
    return SPMDError(
        f"this sink cannot be staged, so a failure could destroy the earlier output: {reason}. "
        "Nothing was written. If it has lazy=True, call it without, or give the query paths "
        "instead of open files; or write on one rank, with engine='streaming'"
    )


def refuse_unstaged(whole: pl.LazyFrame, reason: str) -> None:
    """Raise if a plan that has to run as it is writes to a path: it could leave half its output."""
    if writes_to_a_path(whole):
        raise _unstaged_error(reason)


def writes_to_a_path(whole: pl.LazyFrame) -> bool:
    if whole.collect_schema():
        return False
    for payload in _sink_payloads(whole):
        ((kind, options),) = json.loads(payload).items()
        path = local_path(options["target"]["inner"]) if kind == "File" else None
        if kind in ("File", "Partitioned") and not (path and is_stream(path)):
            return True
    return False


def _sink_payloads(whole: pl.LazyFrame) -> Iterator[str]:
    plan = polars_compat.visit(whole)
    for node in (plan.get_node(), *plan.get_inputs()):
        plan.set_node(node)
        # Polars shows neither a group of sinks, nor a sink to a file object.
        with suppress(NotImplementedError, ValueError), References().instead_of_pickles():
            if payload := getattr(plan.view_current_node(), "payload", None):
                yield payload


def _unchanged(
    inputs: Sequence[Operator], sink: Callable[..., pl.LazyFrame], reason: str
) -> Fallback:
    def write(*frames: pl.LazyFrame) -> pl.LazyFrame:
        return sink(*frames).collect(engine="streaming").lazy()

    return Fallback(inputs, {}, "sink", write, reason)


def _translate(sink: Step, source: Operator) -> Operator:
    kind, options = variant(sink.fields["payload"])
    # Polars checks the options, the extension and the keys, and writes nothing yet.
    sink.on(source.empty).collect_schema()
    if kind == "Callback":
        return StreamSink(source, "a callback", sink.on, in_order=options["maintain_order"])
    if kind == "File":
        known(options, "target file_format unified_sink_args")
        return FileSink(source, _destination(sink, options, options["target"]["inner"]))
    if kind == "Partitioned":
        return PartitionedSink(source, _parts_target(sink, known(options, _PARTITIONED), source))
    raise Unsupported(f"its kind {kind} is not known")


def destination_of(sink: Step) -> tuple[Destination, bool] | None:
    """For Polars' own sink to a path: where it writes, and whether that is a folder of parts."""
    kind, options = variant(sink.fields["payload"])
    with suppress(Unsupported):
        if field := {"File": "target", "Partitioned": "base_path"}.get(kind):
            return _destination(sink, options, options[field]["inner"]), kind == "Partitioned"
    return None


def _parts_target(sink: Step, options: Mapping[str, Any], source: Operator) -> PartsTarget:
    destination = _destination(sink, options, options["base_path"]["inner"])
    return PartsTarget(
        **vars(destination),
        extension=choice(destination.format, targets.EXTENSIONS),
        keys=_keys(options["partition_strategy"], source),
        provider=_callback(options["file_path_provider"], "Function"),
        scan=_scan_like(options["file_format"], options["unified_sink_args"]["cloud_options"]),
    )


def _destination(sink: Step, options: Mapping[str, Any], path: str) -> Destination:
    common = known(options["unified_sink_args"], _COMMON)
    file_format, format_options = variant(options["file_format"])
    store: Store = LOCAL
    if (store_path := local_path(path)) is None:
        found = ObjectStore.of(path, CloudOptions.from_polars(common["cloud_options"]))
        if found is None:
            raise Unsupported(
                "it writes to neither a file system, S3, Google Cloud Storage nor Azure"
            )
        store, store_path = found
    # Without its ID, which every process makes up, and in one order, since it holds hash maps.
    encryption = {k: v for k, v in (format_options.get("encryption") or {}).items() if k != "id"}
    return Destination(
        path,
        store,
        store_path,
        file_format,
        redirect=partial(_redirect, sink, store_path),
        mkdir=common["mkdir"],
        in_order=common["maintain_order"],
        callback=_callback(common["sinked_paths_callback"], "Callback"),
        encryption=msgspec.msgpack.encode(encryption, order="sorted") if encryption else None,
    )


def _keys(strategy: Any, source: Operator) -> list[pl.Expr]:
    if strategy == "FileSize":
        return []
    kind, options = variant(strategy)
    if kind != "Keyed":
        raise Unsupported(f"its way to partition, {kind}, is not known")
    known(options, "keys include_keys", keys_pre_grouped=False)
    keys = as_written(options["keys"], source)
    if is_random(options["keys"]) or not all(probes.is_row_wise(source, key) for key in keys):
        raise Unsupported("a key to partition by is random, or not row-wise")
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


def _redirect(
    sink: Step,
    target_path: str,
    frame: pl.LazyFrame,
    path: str,
    report: Report,
    naming: Provider | str | None,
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
    if path != target_path:  # Only a device or pipe is written in place, and cannot be synced.
        common["sync_on_close"] = "All"
    options = options | {"unified_sink_args": common}
    if kind == "File":
        options["target"] = {"inner": path}
    else:
        options["base_path"] = {"inner": path}
        hive = {"Hive": {"extension": naming}}
        options["file_path_provider"] = ours["file_path_provider"] or hive
    return sink.on(frame, payload={kind: options})


def _scan_like(file_format: Any, cloud_options: Any) -> Scan | None:
    kind, options = variant(file_format)
    if kind == "Csv" and options["include_header"]:
        dialect = options["serialize_options"]
        separator, quote = chr(dialect["separator"]), chr(dialect["quote_char"])
        frame = pl.scan_csv("", infer_schema=False, separator=separator, quote_char=quote)
    elif kind in ("Parquet", "Ipc"):
        frame = (pl.scan_parquet if kind == "Parquet" else pl.scan_ipc)("", hive_partitioning=False)
    else:
        return None

    def scan(urls: Sequence[str]) -> pl.LazyFrame:
        model = StepReader().read(frame)
        shared = model.fields["unified_scan_args"] | {"cloud_options": cloud_options, "glob": False}
        return model.on(sources={"Paths": [{"inner": e} for e in urls]}, unified_scan_args=shared)

    return scan
