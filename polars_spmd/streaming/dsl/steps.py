"""Decodes a query into steps: the nodes of Polars' logical plan, with equal subplans merged."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import polars as pl

from polars_spmd.common import polars_tables
from polars_spmd.common.caching import cached_property
from polars_spmd.streaming.dsl.document import (
    Assembly,
    Document,
    call_pipe,
    document_of,
    read_frame_slot,
)
from polars_spmd.streaming.dsl.held_frames import HeldFrame, can_be_held, held_frame_in
from polars_spmd.streaming.dsl.node_specs import PlanNode, spec_of
from polars_spmd.streaming.dsl.normalization import renumber_temporary_names, settle_order
from polars_spmd.streaming.dsl.randomness import is_random
from polars_spmd.streaming.dsl.references import References, referenced
from polars_spmd.streaming.dsl.sql_resolution import resolve_sql, table_behind
from polars_spmd.streaming.dsl.unreadable import OpaquePlan, outline_of
from polars_spmd.streaming.dsl.unsupported import Unsupported


class Step:
    """One node of the user's plan. A step that is not `known` hides everything under it."""

    reason = "the translator does not know this step, or one of its fields"
    # The step that Polars wrote, if this one stands in for it.
    original: "Step | None" = None
    # Whether it has a random function without a seed.
    draws = False
    # What rank 0 has looked up for it: see `translate/resolution.py`.
    resolution: Any = None

    def __init__(self, document: Document, node: PlanNode, inputs: Sequence["Step"]) -> None:
        self.document = document
        self.node = node
        self.inputs = tuple(inputs)
        ((self.kind, self._all_fields),) = node.items()
        self._spec = spec_of(node)
        self.known = self._spec is not None
        self.draws = is_random(self.fields)
        # Whether it or a step under it draws, and no `cache` has fixed the result.
        self.is_random: bool = any(each.is_random for each in inputs) or self.draws

    @cached_property
    def fields(self) -> dict[str, Any]:
        """Everything but the inputs and the in-memory frame."""
        if self._spec is None:
            return {}
        # Polars fills in a resolver's schema once anyone has asked for it.
        hidden = {*self._spec.inputs.split(), self._spec.frame, "resolver_schema"}
        fields = {name: value for name, value in self._all_fields.items() if name not in hidden}
        if self.kind == "SQL":
            fields["tables"] = [name for name, _ in self._all_fields["relations"]]
            fields["catalog_names"] = [names for *names, _ in self._all_fields["catalog_tables"]]
        return fields

    @cached_property
    def encoded_fields(self) -> bytes:
        return msgspec.msgpack.encode(self.fields)

    @cached_property
    def objects(self) -> dict[bytes, Any]:
        """The UDFs, Python sources and callbacks of this step, by key."""
        return referenced(self.encoded_fields if self.known else self.document.encoded)

    @cached_property
    def outline(self) -> OpaquePlan | None:
        """What stands in for the fields and inputs of a step that is not known."""
        return None if self.known else outline_of(self.subplan())

    @cached_property
    def frame(self) -> pl.DataFrame | None:
        """The in-memory frame that this step holds."""
        if self._frame_bytes is None:
            return None
        return read_frame_slot(self._frame_bytes)

    @property
    def _frame_bytes(self) -> msgspec.Raw | None:
        if self._spec is None or not self._spec.frame:
            return None
        return self.document.frame_bytes(self._all_fields[self._spec.frame])

    def on(self, *frames: pl.LazyFrame, **changes: Any) -> pl.LazyFrame:
        """This step, unchanged but for the fields in `changes`, reading from `frames`."""
        assert self._spec is not None
        assembly = Assembly()
        stand_ins = map(assembly.stand_in, frames)

        def replace(old: dict[str, Any]) -> Any:
            return assembly.add_node(next(stand_ins)) if "idx" in old else next(stand_ins)

        fields = {**self._all_fields, **changes}
        for name in self._spec.inputs.split():
            old = fields[name]
            if self.kind == "SQL":
                fields[name] = [[*names, replace(key)] for *names, key in old]
            else:
                fields[name] = list(map(replace, old)) if isinstance(old, list) else replace(old)
        if self._frame_bytes is not None:
            fields[self._spec.frame] = assembly.add_frame(self._frame_bytes)
        return assembly.finish({self.kind: fields})

    def subplan(self, swaps: Mapping[bytes, bytes] | None = None) -> pl.LazyFrame:
        """This step with its own inputs; `swaps` exchanges the keys of Python objects."""
        return self.document.subplan(self.node, swaps)

    def identity(self) -> tuple[Any, ...]:
        if not self.known:
            return (id(self.node),)
        frame = None if self._frame_bytes is None else hashlib.sha256(self._frame_bytes).digest()
        return (self.kind, self.encoded_fields, frame, *map(id, self.inputs))


class HeldFrameStep(Step):
    """The scan of an in-memory frame that was kept out of the serialised plan."""

    def __init__(self, held: HeldFrame, references: References) -> None:
        document = Document(held.rows.clear().lazy(), references)
        super().__init__(document, document.root, [])
        self.frame = held.rows
        self._held = held

    def on(self, *frames: pl.LazyFrame, **changes: Any) -> pl.LazyFrame:
        return self._held.lazy()

    def subplan(self, swaps: Mapping[bytes, bytes] | None = None) -> pl.LazyFrame:
        return self._held.lazy()

    def identity(self) -> tuple[Any, ...]:
        return (self.kind, self.encoded_fields, self._held)


class TableScanStep(Step):
    """The scan of a Delta or Iceberg table. Its fields describe the `handle`, which is no UDF."""

    def __init__(self, scan: Step, handle: Any, references: References) -> None:
        super().__init__(scan.document, scan.node, [])
        self.handle = handle
        is_given = polars_tables.is_given(handle)
        self.given_version = polars_tables.loaded_version(handle) if is_given else ""
        options, provider = polars_tables.credentials_of(handle)
        credentials = {
            "config": {"Table": [[name, str(value)] for name, value in options.items()]},
            "credential_provider": provider and references.key_of(provider).encode(),
        }
        arguments = {"cloud_options": credentials if options or provider else None}
        self.fields = scan.fields | {
            "scan_type": {"PythonDataset": polars_tables.identity(handle)},
            "unified_scan_args": scan.fields["unified_scan_args"] | arguments,
        }

    def identity(self) -> tuple[Any, ...]:
        return (self.kind, self.encoded_fields, id(self.handle))


class UnreadableStep(Step):
    """A whole query that Polars cannot serialise, such as one that scans an open file."""

    def __init__(self, frame: pl.LazyFrame, reason: str) -> None:
        self.kind, self.inputs, self.known, self._spec = "the whole query", (), False, None
        self.objects, self.is_random = {}, False
        self.reason = reason
        self._whole = frame

    def subplan(self, swaps: Mapping[bytes, bytes] | None = None) -> pl.LazyFrame:
        return self._whole


class StepReader:
    """Reads LazyFrames into steps, with one step for all subplans that are equal.

    `on_scan` gets the fields of every scan, also in unknown steps, before Polars opens a file.
    `before_opening` is called whenever reading makes Polars open some.
    """

    def __init__(
        self,
        on_scan: Callable[[PlanNode], None] | None = None,
        before_opening: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_scan, self._before_opening = on_scan, before_opening
        self._references = References()
        self._by_identity: dict[tuple[Any, ...], Step] = {}
        self._drawn: set[Step] = set()

    def read(self, frame: pl.LazyFrame) -> Step:
        try:
            document = document_of(frame, self._references)
            renumber_temporary_names(document)
        except Unsupported as reason:
            return UnreadableStep(frame, str(reason))
        if self._on_scan is not None:
            for scan in document.scans():
                self._on_scan(scan)
        done: dict[int, Step] = {}
        pending = [document.root]  # No recursion: a plan can be thousands of steps deep.
        while pending:
            node = pending[-1]
            if spec_of(node):
                settle_order(document, node)
            inputs = list(document.inputs(node))
            if unread := [each for each in inputs if id(each) not in done]:
                pending.extend(reversed(unread))
                continue
            step = Step(document, node, [self._for_a_consumer(done[id(each)]) for each in inputs])
            done[id(pending.pop())] = self._merged(step)
        return done[id(document.root)]

    def _for_a_consumer(self, step: Step) -> Step:
        """As in Polars, each consumer of random rows gets its own draw, unless they are cached."""
        if not step.is_random:
            return step
        if step not in self._drawn:
            self._drawn.add(step)
            return step
        return Step(step.document, step.node, [self._for_a_consumer(each) for each in step.inputs])

    def _merged(self, step: Step) -> Step:
        if step.known and step.kind == "Cache" and step.inputs[0].is_random:
            cached = self._by_identity.setdefault((step.encoded_fields,), step.inputs[0])
            cached.is_random = False
            return cached
        if step.known and step.kind in ("Cache", "IR"):
            self._drawn.discard(step.inputs[0])
            return step.inputs[0]
        identity = step.identity()
        if identity not in self._by_identity:
            self._by_identity[identity] = self._resolved(step)
        return self._by_identity[identity]

    def _resolved(self, step: Step) -> Step:
        is_serialised = step.kind == "DataFrameScan" and not isinstance(step, HeldFrameStep)
        if is_serialised and step.frame is not None and can_be_held(step.frame):
            # Ranks must merge the same scans, whether or not an engine was open for each.
            return self._merged(HeldFrameStep(HeldFrame(step.frame), self._references))
        if step.known and step.kind == "Scan":
            for handle in filter(polars_tables.format_of, step.objects.values()):
                return TableScanStep(step, handle, self._references)
        if step.known and step.kind == "PipeWithSchema":
            (callback,) = step.objects.values()
            if table := table_behind(callback):
                return table
            if held := held_frame_in(callback):
                return self._merged(HeldFrameStep(held, self._references))
            self._before_opening()
            return self.read(call_pipe(callback, [each.subplan() for each in step.inputs]))
        if step.known and step.kind == "SQL":
            self._before_opening()
            return resolve_sql(step, self)
        return step
