"""Names a query and its steps by what they compute: plan, UDFs, packages and input versions."""

import functools
import hashlib
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from polars_spmd.common import version
from polars_spmd.common.graph import dicts_in, inputs_first
from polars_spmd.streaming.dsl import fingerprint
from polars_spmd.streaming.dsl.repartition import scheme_of
from polars_spmd.streaming.dsl.steps import Step
from polars_spmd.streaming.executor.checkpoints.inputs import StepInputs
from polars_spmd.streaming.executor.checkpoints.ledger import Ledger
from polars_spmd.streaming.executor.checkpoints.records import QueryRecord
from polars_spmd.streaming.udfs.identity import UdfIdentity, UnknownIdentity, identity_of
from polars_spmd.streaming.udfs.partition_function import partition_function_in
from polars_spmd.streaming.udfs.summary import udfs_of

# Two jobs that share only such steps have little in common.
_LIGHT_STEPS = ("DataFrameScan", "Filter", "HStack", "PythonScan", "Scan", "Select", "Slice")


def key_of(*parts: object) -> str:
    return fingerprint.digest(ascii(parts))


@dataclass
class IdentifiedQuery:
    """Rank 0's view of a query before it is planned."""

    # From its plan alone, and its ordinal among the job's queries with that plan.
    name: str
    record: QueryRecord
    # See `Ordinals`.
    writes: dict[str, int]
    is_rerun: bool
    # What its checkpoints are encrypted with.
    secret: bytes | None
    # A step has none if its work depends on the rank, or on a UDF that cannot be compared.
    keys: dict[Step, str] = field(default_factory=dict)
    # The same without the step's own options: they stand for its UDFs and what those are given.
    udf_keys: dict[Step, str] = field(default_factory=dict)
    # For a step whose rows may differ from those of a run with the same key, or has none: why.
    doubts: dict[Step, str] = field(default_factory=dict)
    # By the `id` of the function, as Polars has wrapped it.
    udfs: dict[int, UdfIdentity] = field(default_factory=dict)
    # For each step that reads files or a table: their URLs.
    scans: list[Collection[str]] = field(default_factory=list)

    def move_to(self, old: Sequence[Step], new: Sequence[Step]) -> None:
        """For other roots of the same query, whose steps may follow from another schema."""
        before, after = _shapes(old), _shapes(new)
        if [*before.values()] != [*after.values()]:
            self.keys, self.udf_keys, self.record.functions = {}, {}, ""
            self.doubts = dict.fromkeys(after, "its inputs have changed while it was planned")
            return
        moved = dict(zip(before, after, strict=True))
        self.keys = {moved[step]: key for step, key in self.keys.items()}
        self.udf_keys = {moved[step]: key for step, key in self.udf_keys.items()}
        self.doubts = {moved[step]: doubt for step, doubt in self.doubts.items()}


def identify(
    call: str,
    roots: Sequence[Step],
    inputs: Mapping[Step, StepInputs],
    targets: str | None,
    settings: object,
    ledger: Ledger,
) -> IdentifiedQuery:
    """`call` has the query's name too, `targets` stands for its sinks', `settings` are Polars'."""
    steps, shapes = inputs_first(roots), _shapes(roots)
    plan = key_of(call, [shapes[each] for each in roots])
    secrets = {each for step in steps for each in _secrets_of(step)}
    ordinals = ledger.count([plan, *(shapes[each] for each in steps)], targets, secrets)
    if any(each.rows for each in inputs.values()):  # They may come from an earlier query's files.
        secrets |= ordinals.secrets
    secret = hashlib.blake2b(b"".join(sorted(secrets))).digest() if secrets else None
    of_inputs = [inputs[each] for each in steps]
    work, sinks = [*filter(_does_work, steps)], [each for each in steps if each.kind == "Sink"]
    packages = key_of(_installed_packages()) if any(map(udfs_of, steps)) else ""
    record = QueryRecord(
        release=key_of(version.VERSION, _sources(), pl.__version__, sys.version),
        packages=packages,
        functions="",
        code="",
        ordered_rows=key_of(secret, [each.ordered_rows for each in of_inputs]),
        rows=key_of([(secret, each.rows) for each in of_inputs if each.rows]),
        provenance=key_of([(secret, e.provenance or e.rows) for e in of_inputs if e.rows]),
        body=key_of([shapes[e] for sink in sinks for e in sink.inputs if e not in sinks]),
        steps=[shapes[each] for each in work],
        keys=[],
        inputs={url: found for each in of_inputs for url, found in each.versions.items()},
        write=None if targets is None else (targets, ordinals.writes.get(targets, 0)),
    )
    name = f"{plan}-{ordinals.of_names[0]}"
    query = IdentifiedQuery(name, record, ordinals.writes, ordinals.is_rerun, secret)
    query.scans = [each.versions for each in of_inputs if each.versions]
    udfs, options = list[UdfIdentity](), [settings, secret]
    for step, ordinal in zip(steps, ordinals.of_names[1:], strict=True):
        own, doubts = inputs[step], (query.doubts.get(each) for each in step.inputs)
        if doubt := own.doubt or next(filter(None, doubts), None):
            query.doubts[step] = doubt
        if step.kind == "Sink" and step.original:  # Ranks need not agree on all of these.
            options.append(fingerprint.canonical_options(step.original))
        try:
            udfs += (functions := _udfs_of(step, query.udfs))
        except UnknownIdentity as reason:
            query.doubts[step] = str(reason)
            continue
        if all(each in query.keys for each in step.inputs):
            below = [query.keys[each] for each in step.inputs]
            given = key_of(
                record.release, settings, secret, functions, functions and packages, below
            )
            query.udf_keys[step] = given
            query.keys[step] = key_of(given, shapes[step], ordinal, own)
    record.keys = [query.keys[each] for each in work if each in query.keys]
    record.code = key_of([each.code for each in udfs])
    record.functions = "" if query.doubts else key_of(udfs, options)
    return query


def _shapes(roots: Sequence[Step]) -> dict[Step, str]:
    """A hash of each step's options, and of those under it. UDFs count by their names."""
    shapes: dict[Step, str] = {}
    for step, parts in fingerprint.parts_by_step(roots).items():
        parts["input step"] = [shapes[each] for each in step.inputs]
        if table := fingerprint.spread_table(step):  # Its ID differs from run to run.
            parts["options"] = str(table.schema)
        shapes[step] = key_of(parts)
    return shapes


def _does_work(step: Step) -> bool:
    return bool(step.kind != "Sink" and udfs_of(step)) or step.kind not in (*_LIGHT_STEPS, "Sink")


def _udfs_of(step: Step, known: dict[int, UdfIdentity]) -> list[UdfIdentity]:
    table = fingerprint.spread_table(step)
    if table is not None and table.is_users:
        raise UnknownIdentity("it reads a table from partitioned(), which depends on the ranks")
    if not step.known:
        raise UnknownIdentity("it has a step that cannot be decoded")
    if partition_function_in(step.objects.values()):
        raise UnknownIdentity("map_partitions depends on the ranks")
    if scheme_of(step) == "to":
        raise UnknownIdentity("repartition(to=) depends on the ranks")
    for each in udfs_of(step):
        if id(each.target) not in known:
            known[id(each.target)] = identity_of(each)
    return [known[id(each.target)] for each in udfs_of(step)]


def _secrets_of(step: Step) -> Iterator[bytes]:
    """A hash of each key that its files are encrypted with."""
    if not step.known and hasattr(step, "document"):
        fields: Any = step.document.scans()
    else:
        fields = fingerprint.file_options(step) if step.known else {}
    for each in dicts_in(fields):
        keys = [
            each[name].get("source") for name in ("decryption", "encryption") if _has(each, name)
        ]
        for settings in each["config"].values() if _has(each, "config") else ():
            pairs = settings if isinstance(settings, list) else ()
            keys += [value for name, value in pairs if "CustomerEncryptionKey" in str(name)]
        for key in filter(None, keys):
            yield hashlib.blake2b(msgspec.msgpack.encode(key, order="sorted")).digest()


def _has(fields: Mapping[str, Any], name: str) -> bool:
    return isinstance(fields.get(name), dict)


@functools.cache
def _sources() -> str:
    """Of this package, whose version number stays the same between many changes."""
    hashed = hashlib.sha256()
    for path in sorted(Path(version.__file__).parents[1].rglob("*.py")):
        hashed.update(path.read_bytes())
    return hashed.hexdigest()


def _installed_packages() -> list[str]:
    """With their versions. Any of them may be one that a UDF's package calls."""
    found: set[str] = set()
    for folder in sys.path:
        with suppress(OSError):
            found.update(each for each in os.listdir(folder or ".") if each.endswith(".dist-info"))
    return sorted(found)
