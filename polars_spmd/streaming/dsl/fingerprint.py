"""Describes a query in a text that is equal in all processes where the query is equal.

`serialize()` is not: it shows the order of a set, the chunks of a frame, and pickles.
"""

import functools
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import polars as pl

from polars_spmd.common.graph import inputs_first
from polars_spmd.common.secrets import identity_of
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.references import (
    KEY_PATTERN,
    in_each_place,
    is_polars_own,
    referenced,
    wrapped,
)
from polars_spmd.streaming.dsl.spread_table import SpreadTable
from polars_spmd.streaming.dsl.steps import Step, TableScanStep
from polars_spmd.streaming.dsl.value_hash import hash_exactly

# Credentials, and what a rank may set for itself without changing the answer.
_LEFT_OUT = frozenset({"cloud_options", "decryption", "encryption"})
# A dictionary that `canonical` treats specially has one of these keys.
_REWRITTEN = _LEFT_OUT.union(
    ["AnyOf", "Difference", "Int", "Literal", "Union", "fields", "function", "inner", "lib"]
)
_SCALARS = frozenset({str, int, float, bool, type(None)})
_VOLATILE_SQL = re.compile(r"(?i)\b(rand(om)?|now|\w*uuid\w*)\s*\(|\b(current_|local)(date|time)")
# A list that ends in two Booleans; then a flag, two parts of Python's version, and a pickle.
_UDF_HEADER = re.compile(rb"PLPYFN(\x94.*[\xc2\xc3]{2})[\0\1]..\x80", re.DOTALL)


def describe(roots: Sequence[Step], *, frame_values: bool = False) -> str:
    """One line for each step. `frame_values` adds what tells two concurrent queries apart.

    That is the rows of in-memory frames and the address of an object store. Ranks that meet
    under one ID check those in ways that give better errors.
    """
    parts = parts_by_step(roots, frame_values=frame_values)
    numbers = {step: number for number, step in enumerate(parts)}
    results = [numbers[root] for root in roots]
    return "\n".join([*map(str, parts.values()), f"results {results}"])


def parts_by_step(roots: Sequence[Step], *, frame_values: bool = False) -> dict[Step, Any]:
    """What `describe` says of each step, as nested dictionaries and lists."""
    steps = inputs_first(roots)
    numbers = {step: number for number, step in enumerate(steps)}
    by_step = {}
    for step in steps:
        parts: dict[str, Any] = {"step": step.kind, "options": canonical_options(step)}
        by_step[step] = parts
        parts["input step"] = [numbers[each] for each in step.inputs]
        if step.frame is not None and (frame_values or step.kind != "DataFrameScan"):
            hashes = hash_exactly(step.frame)
            parts["rows"] = hashes.any_order if step.kind == "DataFrameScan" else hashes.in_order
        if frame_values:
            parts["server"] = sorted(_object_stores(file_options(step)))
        if step.outline is not None:
            parts["plan"] = step.outline.text.splitlines()
            # Nothing tells whether the result has a row for each of a frame's.
            parts["in-memory rows or their order"] = [
                each.any_order if step.kind == "Sink" else each.in_order
                for each in map(hash_exactly, step.outline.frames)
            ]
    return by_step


def canonical_options(step: Step) -> Any:
    """A database's hold its password, so they are left out. Its operator compares them."""
    return {} if step.kind == "Resolver" else canonical(step.fields)


def table_versions(roots: Sequence[Step]) -> str:
    """Of the table objects that the user has passed. They too tell two concurrent queries apart."""
    scans = (step for step in inputs_first(roots) if isinstance(step, TableScanStep))
    return " ".join(filter(None, (step.given_version for step in scans)))


def file_options(step: Step) -> dict[str, Any]:
    """The fields of a scan or a sink, with their credentials."""
    return (step.original or step).fields if step.kind in ("Scan", "Sink") else {}


def _object_stores(fields: dict[str, Any]) -> Iterator[str]:
    """One path can name different files on different servers."""
    for name, value in fields.items():
        if name == "cloud_options" and value and isinstance(value["config"], dict):
            (settings,) = value["config"].values()
            pairs = settings if isinstance(settings, list) else ()
            yield from (text for key, text in pairs if key in ("AccountName", "Endpoint"))
        elif isinstance(value, dict):
            yield from _object_stores(value)


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def is_self_describing(roots: Sequence[Step]) -> bool:
    """Whether equal descriptions mean equal results; a name says little about a function."""
    return not any(
        not step.known or step.kind == "Resolver" or functions_of(step) or _draws_values(step)
        for step in inputs_first(roots)
    )


def _draws_values(step: Step) -> bool:
    if step.kind == "SQL":
        return _VOLATILE_SQL.search(step.fields["query"]) is not None
    return step.draws


def spread_table(step: Step) -> SpreadTable | None:
    """The result of `engine.partitioned` or `execute` that this step reads."""
    if step.kind != "PythonScan":
        return None
    return next(filter(None, map(spread_table_in, step.objects.values())), None)


def spread_table_in(target: Any) -> SpreadTable | None:
    return next((each for each in wrapped(target) if isinstance(each, SpreadTable)), None)


def functions_of(step: Step) -> list[Any]:
    """Its UDFs and Python sources, as Polars has wrapped them.

    There is one for each use: two may have one name, so only this order says which stands where.
    """
    if step.outline is not None:
        found = step.outline.functions
    elif step.objects:
        found = in_each_place(msgspec.msgpack.encode(_without_secrets(step.fields)))
    else:
        return []
    return [each for each in found if spread_table_in(each) is None]


def _without_secrets(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_secrets(each) for key, each in value.items() if key not in _LEFT_OUT}


def canonical(value: Any) -> Any:
    """A decoded piece of a plan, in a form whose text is the same in every process."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, bytes) or (isinstance(value, list) and _is_byte_list(value)):
        return _canonical_bytes(bytes(value))
    if isinstance(value, list):
        return [canonical(each) for each in value]
    if _REWRITTEN.isdisjoint(value):
        return {key: canonical(each) for key, each in value.items()}
    if value.keys() == {"fields", "metadata"}:  # A schema, whose names are the user's.
        return {name: canonical(dtype) for name, dtype in value["fields"].items()}
    if value.keys() == {"inner"} and isinstance(value["inner"], str):  # A path or a URL.
        return identity_of(value["inner"])
    if value.keys() >= {"lib", "symbol"}:
        value = {**value, "library": _hash_of_file(value["lib"])}
    if _is_literal_column(value):
        return f"values {_hash_literal(value, in_order=True)}"
    if value.keys() == {"Int"} and isinstance(value["Int"], bytes):
        return int.from_bytes(value["Int"], signed=True)
    if value.keys() == {"Difference"} and "ByName" in value["Difference"][1]:
        kept, dropped = value["Difference"]  # As in `drop` of a set, where order means nothing.
        names = {**dropped["ByName"], "names": sorted(dropped["ByName"]["names"])}
        value = {"Difference": [kept, {"ByName": names}]}
    if value.keys() in ({"AnyOf"}, {"Union"}):  # Often from a set, as in `pl.col(datetime)`.
        return {"AnyOf": sorted(map(canonical, _alternatives(value)), key=str)}
    if _is_membership_test(value) and _is_literal_column(value["input"][1]):
        members = f"members {_hash_literal(value['input'][1], in_order=False)}"
        value = {**value, "input": [value["input"][0], members]}
    return {key: canonical(each) for key, each in value.items() if key not in _LEFT_OUT}


def _hash_of_file(path: str) -> str | None:
    """Of a plugin's shared library, which hosts may have in different builds."""
    with suppress(OSError):  # Polars names what it cannot load.
        status = os.stat(path)
        return _hash_of_version(path, status.st_size, status.st_ctime_ns)
    return None


@functools.lru_cache(64)
def _hash_of_version(path: str, *_version: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _alternatives(selector: Any) -> list[Any]:
    """The parts of a selector that picks columns in the table's order, whatever their own."""
    if isinstance(selector, dict) and selector.keys() in ({"AnyOf"}, {"Union"}):
        (parts,) = selector.values()
        return [each for part in parts for each in _alternatives(part)]
    return [selector]


def _is_membership_test(value: dict[str, Any]) -> bool:
    is_function = value.keys() == {"input", "function"} and "Boolean" in value["function"]
    return is_function and Expression({"Function": value}).operation == "Boolean.IsIn"


def _is_byte_list(values: list[Any]) -> bool:
    return len(values) > 32 and all(type(each) is int and 0 <= each < 256 for each in values)


def _canonical_bytes(encoded: bytes) -> str:
    objects = referenced(encoded)
    if not objects:
        return encoded.hex() if len(encoded) <= 32 else hashlib.sha256(encoded).hexdigest()[:32]
    # What surrounds a UDF's key is its return type and flags.
    encoded = KEY_PATTERN.sub(b"", _without_resolved_type(encoded))
    names = ", ".join(map(function_name, objects.values()))
    return f"{names} {hashlib.sha256(encoded).hexdigest()[:8]}"


def _without_resolved_type(encoded: bytes) -> bytes:
    """Polars stores a UDF's output field in it once anyone has asked for the query's schema."""
    if (header := _UDF_HEADER.match(encoded)) is None:
        return encoded
    declared, _resolved, *flags = msgspec.msgpack.decode(header[1])
    return repr([canonical(declared), flags]).encode()


def function_name(target: Any) -> str:
    if table := spread_table_in(target):
        return f"partitioned {table.id}"
    layers = list(wrapped(target))
    innermost = next((each for each in layers if not is_polars_own(each)), layers[-1])
    return str(getattr(innermost, "__qualname__", type(innermost).__qualname__))


def _is_literal_column(value: Any) -> bool:
    """Whether it is a Series or a list, which Polars stores as an Arrow file."""
    match value:
        case {"Literal": {"Series": bytes() | list()} | {"Scalar": {"List": bytes() | list()}}}:
            return len(value) == 1
    return False


def _hash_literal(raw: Any, *, in_order: bool) -> str:
    values = pl.LazyFrame().select(Expression(raw).polars).collect(engine="in-memory")
    name, dtype = values.columns[0], values.dtypes[0]
    if values.height == 1 and isinstance(dtype, pl.List) and values.item() is not None:
        values = values.item().to_frame("member")
    elif isinstance(dtype, pl.List):
        in_order = True  # One list for each row.
    hashes = hash_exactly(values)
    return f"{name!r} {dtype} {hashes.in_order}" if in_order else f"{dtype} {hashes.any_order}"
