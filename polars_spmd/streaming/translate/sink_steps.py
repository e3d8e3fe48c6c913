"""Decodes the sinks at a query's root into steps that hold only what all ranks must agree on."""

import copyreg
import pickle
import threading
from collections.abc import Sequence
from typing import Any

import polars as pl

from polars_spmd.common import polars_compat, polars_tables
from polars_spmd.common.polars_compat import variant
from polars_spmd.common.secrets import redacted
from polars_spmd.streaming.dsl.fingerprint import is_self_describing
from polars_spmd.streaming.dsl.steps import Step, StepReader
from polars_spmd.streaming.dsl.unreadable import outline_of
from polars_spmd.streaming.lakehouse import calls
from polars_spmd.streaming.lakehouse.request import TableWrite, table_write_in
from polars_spmd.streaming.sinks.targets import Attach

TABLES = ("Delta", "Iceberg")
_CALLBACKS = ("function", "file_path_provider", "sinked_paths_callback")
# Credentials, and metadata, which may well hold the time.
_EACH_RANKS_OWN = ("cloud_options", "encryption", "key_value_metadata")


class SinkStep(Step):
    """A sink at the root of a query. Polars' own node, where there is one, is `original`."""

    def __init__(
        self,
        inputs: Sequence[Step],
        fields: dict[str, Any],
        *,
        original: Step | None = None,
        attach: Attach | None = None,
        is_private: bool = False,
    ) -> None:
        self.kind, self.inputs, self.known, self._spec = "Sink", tuple(inputs), True, None
        self.fields, self.is_random = fields, any(each.is_random for each in inputs)
        self.original = original
        self.attach = attach
        # Whether it involves an object that the plan does not identify.
        self.is_private = is_private


class TableWriteStep(SinkStep):
    """A write to a Delta or Iceberg table."""

    def __init__(self, source: Step, write: TableWrite) -> None:
        super().__init__([source], {write.call: write.compared()}, is_private=True)
        self.write = write
        # Of the steps that translation adds. Their Python objects last as long as these do.
        self.added: list[Step] = []


class OpaqueSinkStep(SinkStep):
    """A lazy sink that cannot be taken apart from its input."""

    def __init__(self, whole: pl.LazyFrame, reason: str) -> None:
        super().__init__([], {}, is_private=True)
        self.whole = whole
        self.reason = reason
        self.outline = outline_of(whole)


def read_root(reader: StepReader, frame: pl.LazyFrame) -> Step:
    """The last step of a query, which may be a lazy sink or several."""
    step = reader.read(frame)
    is_sink = step.kind in ("Sink", "SinkMultiple")
    if not step.known and not is_sink and not frame.collect_schema():
        is_sink = frame.explain(optimized=False).startswith("SINK")
    if not is_sink:
        return step
    if not step.known:
        return OpaqueSinkStep(frame, step.reason)
    sinks = _sinks_of(step)
    if not all(each.known and each.kind == "Sink" for each in sinks):
        return OpaqueSinkStep(frame, Step.reason)
    has_table = any(variant(each.fields["payload"])[0] in TABLES for each in sinks)
    originals = _sinks_of(_read_with_table_state(frame)) if has_table else sinks
    steps = [_sink_step(o, each.inputs[0]) for o, each in zip(originals, sinks, strict=True)]
    if step.kind == "Sink":
        return steps[0]
    return SinkStep(steps, {}, is_private=any(each.is_private for each in steps))


def read_with_sink(reader: StepReader, frame: pl.LazyFrame, attach: Attach) -> Step:
    """A query, and a sink that is read apart from it, in case the query cannot be serialised."""
    sink = reader.read(attach(pl.LazyFrame()))
    if not sink.known:
        return OpaqueSinkStep(attach(frame), sink.reason)
    return _sink_step(sink, reader.read(frame))


def read_with_file_object(
    reader: StepReader, frame: pl.LazyFrame, attach: Attach, *, in_order: bool
) -> Step:
    """A query, and a sink that only rank 0 ever builds."""
    fields = {"maintain_order": in_order}
    return SinkStep([reader.read(frame)], fields, attach=attach, is_private=True)


def has_private_sink(roots: Sequence[Step]) -> bool:
    return any(isinstance(root, SinkStep) and root.is_private for root in roots)


def _sinks_of(step: Step) -> Sequence[Step]:
    return step.inputs if step.kind == "SinkMultiple" else [step]


def _sink_step(original: Step, source: Step) -> SinkStep:
    kind, options = variant(original.fields["payload"])
    if kind in TABLES:
        return TableWriteStep(source, calls.of_polars_sink(kind, polars_tables.sink_state(options)))
    if write := table_write_in(original.objects.values()):
        return TableWriteStep(source, write)
    fields, is_private = {kind: _compared_options(options)}, not is_self_describing([original])
    return SinkStep([source], fields, original=original, is_private=is_private)


def _compared_options(options: Any) -> Any:
    if not isinstance(options, dict):
        return options
    if options.keys() == {"inner"}:
        return redacted(options["inner"])
    compared = {}
    for name, value in options.items():
        if name in _CALLBACKS:
            compared[name] = value is not None
        elif name not in _EACH_RANKS_OWN:
            compared[name] = value if name == "partition_strategy" else _compared_options(value)
    return compared


_reducer_lock = threading.Lock()


def _read_with_table_state(frame: pl.LazyFrame) -> Step:
    """Polars pickles a table's connection and the slot for its result as empty values.

    Refused by `pickle`, it turns to cloudpickle, which gives references to the real ones.
    """
    thread = threading.get_ident()

    def reduce(value: Any) -> Any:
        if threading.get_ident() == thread:
            raise pickle.PicklingError("this object must not be copied")
        return value.__reduce_ex__(2)

    with _reducer_lock:
        copyreg.pickle(polars_compat.NoPickleOption, reduce)
        try:
            return StepReader().read(frame)
        finally:
            del copyreg.dispatch_table[polars_compat.NoPickleOption]
