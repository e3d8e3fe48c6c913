"""A text for a query that is the same in every process where the query is the same.

`serialize()` is not: it shows the order of a set, the chunks of a frame, and pickles.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import polars as pl

from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.references import is_polars_own, referenced, wrapped
from polars_spmd.streaming.dsl.steps import Step
from polars_spmd.streaming.graph import inputs_first
from polars_spmd.streaming.secrets import identity_of
from polars_spmd.streaming.spread_table import SpreadTable
from polars_spmd.streaming.value_hash import ValueHashes, hash_values

# Credentials, and what a rank may set for itself without changing the answer.
_LEFT_OUT = frozenset({"cloud_options", "decryption", "encryption"})
_SCALARS = frozenset({str, int, float, bool, type(None)})
_LITERAL_COLUMNS = (bytes, list)


def describe(roots: Sequence[Step], *, frame_values: bool = False) -> str:
    """One line for each step. `frame_values` adds what tells two concurrent queries apart.

    That is the rows of in-memory frames and the address of an object store. Ranks that meet
    under one ID check those in ways that give better errors.
    """
    steps = inputs_first(roots)
    numbers = {step: number for number, step in enumerate(steps)}
    lines = []
    for step in steps:
        inputs = ", ".join(f"#{numbers[each]}" for each in step.inputs)
        line = f"#{numbers[step]} {step.kind}({inputs}) {_canonical(step.fields)}"
        if step.frame is not None and (frame_values or step.kind != "DataFrameScan"):
            hashes = _hash_exactly(step.frame)
            line += f" rows {hashes.any_order if step.kind == 'DataFrameScan' else hashes.in_order}"
        if frame_values and step.kind in ("Scan", "Sink"):
            line += f" at {sorted(_object_stores(step.fields))}"
        lines.append(line)
    lines.append(f"results {[numbers[root] for root in roots]}")
    return "\n".join(lines)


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
    return all(
        step.known and (spread_table(step) or not _functions(step)) for step in inputs_first(roots)
    )


def spread_table(step: Step) -> SpreadTable | None:
    """The result of `engine.partitioned` or `execute` that this step reads."""
    if step.kind != "PythonScan":
        return None
    return next(filter(None, map(spread_table_in, step.objects.values())), None)


def spread_table_in(target: Any) -> SpreadTable | None:
    return next((each for each in wrapped(target) if isinstance(each, SpreadTable)), None)


def _functions(step: Step) -> dict[bytes, Any]:
    return step.objects and referenced(msgspec.msgpack.encode(_without_secrets(step.fields)))


def _without_secrets(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_secrets(each) for key, each in value.items() if key not in _LEFT_OUT}


def _canonical(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, bytes) or (isinstance(value, list) and _is_byte_list(value)):
        return _canonical_bytes(bytes(value))
    if isinstance(value, list):
        return [_canonical(each) for each in value]
    if value.keys() == {"fields", "metadata"}:  # A schema, whose names are the user's.
        return {name: _canonical(dtype) for name, dtype in value["fields"].items()}
    if value.keys() == {"inner"} and isinstance(value["inner"], str):  # A path or a URL.
        return identity_of(value["inner"])
    if _is_literal_column(value):
        return f"values {_hash_literal(value, in_order=True)}"
    if value.keys() == {"Int"} and isinstance(value["Int"], bytes):
        return int.from_bytes(value["Int"], signed=True)
    if value.keys() == {"Difference"} and "ByName" in value["Difference"][1]:
        kept, dropped = value["Difference"]  # As in `drop` of a set, where order means nothing.
        names = {**dropped["ByName"], "names": sorted(dropped["ByName"]["names"])}
        value = {"Difference": [kept, {"ByName": names}]}
    if value.keys() in ({"AnyOf"}, {"Union"}):  # Often from a set, as in `pl.col(datetime)`.
        return {"AnyOf": sorted(map(_canonical, _alternatives(value)), key=str)}
    if _is_membership_test(value) and _is_literal_column(value["input"][1]):
        members = f"members {_hash_literal(value['input'][1], in_order=False)}"
        value = {**value, "input": [value["input"][0], members]}
    return {key: _canonical(each) for key, each in value.items() if key not in _LEFT_OUT}


def _alternatives(selector: Any) -> list[Any]:
    """The parts of a selector that picks columns in the table's order, whatever their own."""
    if isinstance(selector, dict) and selector.keys() in ({"AnyOf"}, {"Union"}):
        (parts,) = selector.values()
        return [each for part in parts for each in _alternatives(part)]
    return [selector]


def _is_membership_test(value: dict[str, Any]) -> bool:
    is_function = value.keys() == {"input", "function"}
    return is_function and Expression({"Function": value}).operation == "Boolean.IsIn"


def _is_byte_list(values: list[Any]) -> bool:
    return len(values) > 32 and all(type(each) is int and 0 <= each < 256 for each in values)


def _canonical_bytes(encoded: bytes) -> str:
    objects = referenced(encoded)
    if not objects:
        return encoded.hex() if len(encoded) <= 32 else hashlib.sha256(encoded).hexdigest()[:32]
    # What surrounds a UDF's key is its return type and flags.
    for key in objects:
        encoded = encoded.replace(key, b"")
    return f"{', '.join(map(_name, objects.values()))} {hashlib.sha256(encoded).hexdigest()[:8]}"


def _name(target: Any) -> str:
    if table := spread_table_in(target):
        return f"partitioned {table.id}"
    layers = list(wrapped(target))
    innermost = next((each for each in layers if not is_polars_own(each)), layers[-1])
    return str(getattr(innermost, "__qualname__", type(innermost).__qualname__))


def _is_literal_column(value: Any) -> bool:
    """Whether it is a Series or a list, which Polars stores as an Arrow file."""
    if not isinstance(value, dict) or value.keys() != {"Literal"}:
        return False
    literal = value["Literal"]
    if not isinstance(literal, dict):
        return False
    scalar = literal.get("Scalar")
    if isinstance(scalar, dict) and isinstance(scalar.get("List"), _LITERAL_COLUMNS):
        return True
    return isinstance(literal.get("Series"), _LITERAL_COLUMNS)


def _hash_literal(raw: Any, *, in_order: bool) -> str:
    values = pl.LazyFrame().select(Expression(raw).polars).collect(engine="in-memory")
    name, dtype = values.columns[0], values.dtypes[0]
    if values.height == 1 and isinstance(dtype, pl.List) and values.item() is not None:
        values = values.item().to_frame("member")
    elif isinstance(dtype, pl.List):
        in_order = True  # One list for each row.
    hashes = _hash_exactly(values)
    return f"{name!r} {dtype} {hashes.in_order}" if in_order else f"{dtype} {hashes.any_order}"


def _hash_exactly(frame: pl.DataFrame) -> ValueHashes:
    """Polars hashes -0.0 as 0.0, but a query can tell them apart."""
    columns = []
    for series in frame:
        if series.dtype.is_float():  # The same distinction as text makes, at far less cost.
            columns += [series, 1 / series < 0]
        else:
            exact = _with_text_for_floats(series.dtype)
            columns.append(series if exact == series.dtype else series.cast(exact))
    named = {str(position): series for position, series in enumerate(columns)}
    return hash_values(pl.DataFrame(named) if named else frame)


def _with_text_for_floats(dtype: Any) -> Any:
    if isinstance(dtype, pl.List):
        return pl.List(_with_text_for_floats(dtype.inner))
    if isinstance(dtype, pl.Array):
        return pl.Array(_with_text_for_floats(dtype.inner), dtype.size)
    if isinstance(dtype, pl.Struct):
        return pl.Struct({each.name: _with_text_for_floats(each.dtype) for each in dtype.fields})
    return pl.String() if dtype.is_float() else dtype
