"""Decodes a serialised LazyFrame, and builds LazyFrames from its nodes."""

import functools
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import polars as pl

from polars_spmd.collectives.serialization.frame_encoding import converted, needs_stand_in, stand_in
from polars_spmd.common import polars_compat
from polars_spmd.common.graph import dicts_in
from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.common.schemas import object_error
from polars_spmd.streaming.dsl.node_specs import PlanNode, spec_of
from polars_spmd.streaming.dsl.references import KEY_PATTERN, References
from polars_spmd.streaming.dsl.unsupported import Unsupported

Key = dict[str, int]

_MAGIC = b"DSL_VERSION"
_HEADER_BYTES = len(_MAGIC) + 4 + 64  # Then two version numbers and a hash of the format.
# Levels of a node; an operator in an expression takes two. Walks over a node recurse, with up to
# two frames a level, and from Python 3.12 the decoder goes deeper than they can.
_MAX_DEPTH = 400
_ATTEMPTS = 4
# In MessagePack: a list of one long list, and what stands before a byte from 128 up.
_ONE_LONG_LIST, _UINT_8 = b"\x91\xdd", b"\xcc"
_TOO_DEEP = "an expression is nested too deeply"


class _PlanSlot(msgspec.Struct):
    value: PlanNode | None
    version: int


class _FrameSlot(msgspec.Struct):
    value: msgspec.Raw  # One integer for each byte of the frame: far too slow to decode.
    version: int


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    root: Key
    dataframes: list[_FrameSlot]
    dsl_plans: list[_PlanSlot]


def _body_of(encoded: bytes) -> _Body:
    return msgspec.msgpack.decode(memoryview(encoded)[_HEADER_BYTES:], type=_Body)


class Document:
    """A plan's nodes and in-memory frames, each in a numbered slot."""

    def __init__(self, frame: pl.LazyFrame, references: References) -> None:
        self.references = references
        # A frame's bytes change as Polars sets its flags, or another thread adds categories.
        for _ in range(_ATTEMPTS):
            self._read(frame)
            scans = _unreadable_scans(self.nodes, self.encoded)
            if not scans or self._replace_frames(scans, frame):
                return
        raise Unsupported("Polars cannot read back one of its in-memory frames")

    def _read(self, frame: pl.LazyFrame) -> None:
        self.encoded: bytes = self.references.serialize(frame)
        try:
            self._body = _body_of(self.encoded)
        except msgspec.DecodeError as error:
            raise Unsupported("this Polars writes plans in an unknown format") from error
        except RecursionError as error:
            raise Unsupported(_TOO_DEEP) from error
        if _is_too_deep(self.nodes):
            raise Unsupported(_TOO_DEEP)

    def _replace_frames(self, scans: list[PlanNode], plan: pl.LazyFrame) -> bool:
        """Turn each of these scans into a `select` on a frame that Polars can read back.

        False if one of their frames was not found. The plan must then be read again.
        """
        frames = {
            bytes(_body_of(rows.lazy().serialize()).dataframes[-1].value): rows
            for rows in frames_in(plan)
            if any(map(needs_stand_in, rows.dtypes))
        }
        held = [frames.get(bytes(self.frame_bytes(s["DataFrameScan"]["df"]))) for s in scans]
        for scan, rows in zip(scans, held, strict=True):
            if rows is None:
                return False
            key = scan["DataFrameScan"]["df"]
            new = _body_of(_from_stand_ins(rows).serialize())
            self._body.dataframes[key["idx"]].value = new.dataframes[-1].value
            source, select = (slot.value for slot in new.dsl_plans if slot.value is not None)
            source["DataFrameScan"]["df"] = key
            select["Select"]["input"] = {"idx": len(self._body.dsl_plans), "version": 1}
            self._body.dsl_plans.append(_PlanSlot(source, 1))
            scan.clear()
            scan.update(select)
        self.encoded = self.encode()
        return True

    @property
    def root(self) -> PlanNode:
        return self.node(self._body.root)

    @property
    def nodes(self) -> list[PlanNode]:
        return [slot.value for slot in self._body.dsl_plans if slot.value is not None]

    def node(self, key_or_node: Mapping[str, Any]) -> PlanNode:
        """Most inputs are the key of a slot; those of a concat stand in place."""
        if "idx" not in key_or_node:
            return key_or_node  # type: ignore[return-value]
        node: PlanNode | None = self._body.dsl_plans[key_or_node["idx"]].value
        assert node is not None
        return node

    def inputs(self, node: PlanNode) -> Iterator[PlanNode]:
        ((kind, fields),) = node.items()
        spec = spec_of(node)
        for name in spec.inputs.split() if spec else ():
            value = fields[name]
            if kind == "SQL":
                value = [key for *_, key in value]
            yield from map(self.node, value if isinstance(value, list) else [value])

    def all_nodes(self) -> Iterator[PlanNode]:
        """With those that stand in place of a key."""
        pending = self.nodes
        seen = set(map(id, pending))
        while pending:
            node = pending.pop()
            yield node
            pending += [each for each in self.inputs(node) if id(each) not in seen]

    def scans(self) -> list[PlanNode]:
        return [node["Scan"] for node in self.all_nodes() if "Scan" in node]

    def frame_bytes(self, key: Key) -> msgspec.Raw:
        return self._body.dataframes[key["idx"]].value

    def empty_frame(self, slot: int) -> None:
        self._body.dataframes[slot].value = _blank()._body.dataframes[-1].value

    def encode(self) -> bytes:
        """The plan with the changes that were made to its nodes and frames."""
        slots = self._body.dsl_plans
        return self._encode([*slots, slots[self._body.root["idx"]]], self._body.dataframes)

    def subplan(self, node: PlanNode, swaps: Mapping[bytes, bytes] | None = None) -> pl.LazyFrame:
        """`node` with everything under it; `swaps` exchanges the keys of Python objects."""
        slots = [*self._body.dsl_plans, _PlanSlot(node, 1)]
        encoded = self._encode(slots, self._body.dataframes)
        for old, new in (swaps or {}).items():
            encoded = encoded.replace(old, new)
        return pl.LazyFrame.deserialize(encoded)

    def _encode(self, slots: list[_PlanSlot], frames: list[_FrameSlot]) -> bytes:
        body = _Body({"idx": len(slots) - 1, "version": 1}, frames, slots)
        return self.encoded[:_HEADER_BYTES] + msgspec.msgpack.encode(body)


def document_of(frame: pl.LazyFrame, references: References) -> Document:
    """Raises `Unsupported` also for a plan that Polars cannot serialise."""
    try:
        return Document(frame, references)
    except pl.exceptions.ComputeError as error:
        if "type Object" in str(error):
            raise object_error("an in-memory column") from None
        if "scan_database with a live connection" in str(error):
            raise Unsupported("its scan_database has an open connection; give it a URI") from None
        raise Unsupported("Polars cannot serialise it, as when it uses an open file") from None


def read_frame_slot(encoded: msgspec.Raw) -> pl.DataFrame:
    return pl.DataFrame.deserialize(io.BytesIO(_as_bytes(encoded)))


def _as_bytes(encoded: msgspec.Raw) -> bytes:
    """Polars writes a frame as lists of integers, which it reads many times slower than this."""
    view = memoryview(encoded)
    if view[:2] != _ONE_LONG_LIST:
        return b"".join(map(bytes, msgspec.msgpack.decode(encoded)))
    # The marker is itself such a byte, and then stands twice. The length takes four bytes.
    parts = bytes(view[6:]).split(_UINT_8 * 2)
    return _UINT_8.join([part.translate(None, _UINT_8) for part in parts])


def _is_too_deep(level: list[Any]) -> bool:
    for _ in range(_MAX_DEPTH):
        level = [
            item
            for parent in level
            for item in (parent.values() if type(parent) is dict else parent)
            if type(item) is dict or type(item) is list
        ]
        if not level:
            return False
    return True


class Assembly:
    """Builds a plan of one node whose inputs are existing LazyFrames, copying no data."""

    def __init__(self) -> None:
        self._references = References()
        self._slots = list(_blank()._body.dsl_plans)
        self._frames = list(_blank()._body.dataframes)

    def stand_in(self, frame: pl.LazyFrame) -> PlanNode:
        """A node that Polars replaces with `frame` when it resolves the plan."""
        encoded, old_key = _stand_in_model()
        key = self._references.key_of(lambda _: polars_compat.unwrap_ldf(frame))
        node: PlanNode = msgspec.msgpack.decode(encoded.replace(old_key, key.encode()))
        return node

    def add_node(self, node: PlanNode) -> Key:
        self._slots.append(_PlanSlot(node, 1))
        return {"idx": len(self._slots) - 1, "version": 1}

    def add_frame(self, encoded: msgspec.Raw) -> Key:
        self._frames.append(_FrameSlot(encoded, 1))
        return {"idx": len(self._frames) - 1, "version": 1}

    def finish(self, root: PlanNode) -> pl.LazyFrame:
        self.add_node(root)
        return pl.LazyFrame.deserialize(_blank()._encode(self._slots, self._frames))


_NOTHING = pl.LazyFrame()


@functools.cache
def _stand_in_model() -> tuple[bytes, bytes]:
    """An encoded node and its function's key. Swapping that is quicker than serialising anew."""
    pipe = _NOTHING.pipe_with_schema(lambda frame, _: frame)
    encoded = msgspec.msgpack.encode(Document(pipe, References()).root)
    (key,) = KEY_PATTERN.findall(encoded)
    return encoded, key


@functools.cache
def _blank() -> Document:
    """The slots that every stand-in refers to."""
    return Document(_NOTHING, References())


def call_pipe(callback: Callable[..., Any], frames: Sequence[pl.LazyFrame]) -> pl.LazyFrame:
    """Call the function of a `pipe_with_schema` node as Polars does."""
    schemas = [frame.collect_schema() for frame in frames]
    plans = list(map(polars_compat.unwrap_ldf, frames))
    return polars_compat.wrap_ldf(callback((plans, schemas)))


def _unreadable_scans(nodes: list[PlanNode], encoded: bytes) -> list[PlanNode]:
    """The scans, also inside `nodes`, of frames that Polars can serialise but not deserialise."""
    if b"Array" not in encoded and not (IS_POLARS_1 and b"Extension" in encoded):
        return []
    scans = (each for each in dicts_in(nodes) if isinstance(each.get("DataFrameScan"), dict))
    return [scan for scan in scans if any(map(_is_unreadable, dicts_in(scan)))]


def frames_in(plan: pl.LazyFrame) -> Iterator[pl.DataFrame]:
    """Only Polars' resolved plan gives a frame without reading it from bytes."""
    visitor = polars_compat.visit(plan, pl.QueryOptFlags.none())
    pending, seen = [visitor.get_node()], set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        visitor.set_node(node)
        if inputs := visitor.get_inputs():
            pending += inputs
            continue
        with suppress(NotImplementedError):  # Another kind of scan, which it cannot show.
            if (rows := getattr(visitor.view_current_node(), "df", None)) is not None:
                yield polars_compat.wrap_df(rows)


def _from_stand_ins(frame: pl.DataFrame) -> pl.LazyFrame:
    """A plan that gives `frame`: one `select` on a frame that Polars can read back."""
    there, back = [], []
    for at, (name, dtype) in enumerate(frame.schema.items()):
        readable = stand_in(dtype) if needs_stand_in(dtype) else dtype
        there.append(converted(pl.nth(at), dtype, readable).alias(str(at)))
        back.append(converted(pl.col(str(at)), readable, dtype).alias(name))
    return frame.lazy().select(there).collect(engine="in-memory").lazy().select(back)


def _is_unreadable(dtype: dict[str, Any]) -> bool:
    array = dtype.get("Array")
    return (isinstance(array, list) and array[-1] == 0) or (IS_POLARS_1 and "Extension" in dtype)
