"""The versions of a query's inputs, found before it is planned.

Planning may fail on an input that the job itself has since overwritten.
"""

import functools
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from polars_spmd.common.secrets import redacted
from polars_spmd.streaming.dsl import fingerprint
from polars_spmd.streaming.dsl.spread_table import SpreadTable
from polars_spmd.streaming.dsl.steps import Step, TableScanStep
from polars_spmd.streaming.dsl.value_hash import checksum, hash_exactly
from polars_spmd.streaming.executor.checkpoints.records import InputVersion
from polars_spmd.streaming.lakehouse.scan import loaded_version
from polars_spmd.streaming.memory.tables import MaterializedTable, MemoryTable
from polars_spmd.streaming.operators.cached import ExecutedTable
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.storage.objects import in_parallel, is_object_url
from polars_spmd.streaming.storage.paths import is_stream, local_path
from polars_spmd.streaming.storage.scan_sources import format_of, urls_of
from polars_spmd.streaming.storage.snapshot import InputFile, Snapshot
from polars_spmd.streaming.storage.sources import resolver
from polars_spmd.streaming.storage.store import Store
from polars_spmd.streaming.udfs.item_loader import item_loader_in

_MOST_COMPARED_BYTES = 64 << 20

# Collective: all ranks' values.
GatherValues = Callable[[Any], list[Any]]


@dataclass
class StepInputs:
    """What one step takes from outside the plan. Its text goes into the step's key."""

    # By the URL that links lead to.
    versions: dict[str, InputVersion] = field(default_factory=dict)
    # As the scan finds them, since hive keys and path columns come from these.
    paths: list[str] = field(default_factory=list)
    # Hashes of rows in memory: in their order, and in any.
    ordered_rows: str = ""
    rows: str = ""
    # Why equal values here need not mean equal rows.
    doubt: str | None = None
    # Of a result of `execute`: a hash of its query and of that one's inputs.
    provenance: str = field(default="", repr=False)
    files: list[InputFile] = field(default_factory=list, repr=False)


def table_url(table_id: str) -> str:
    return f"the table {table_id}"


def contents_of(versions: Mapping[str, InputVersion]) -> dict[str, int]:
    """Checksums of the local files, unless they are large."""
    sizes = {url: size for url, (size, _) in versions.items() if size and url.startswith("/")}
    with suppress(OSError):
        if sum(sizes.values()) <= _MOST_COMPARED_BYTES:
            return {path: zlib.crc32(Path(path).read_bytes()) for path in sizes}
    return {}


def find_inputs(
    context: ExecutionContext, steps: Sequence[Step], gather: GatherValues
) -> dict[Step, StepInputs]:
    """Collective. Only rank 0 lists files, so only its result is complete."""
    found = {step: StepInputs() for step in steps}
    for step, own in found.items():
        if step.kind == "DataFrameScan" and step.frame is not None:
            own.ordered_rows, own.rows = hash_exactly(step.frame)
    frames = [each for each in found.values() if each.rows]
    by_rank = gather([each.ordered_rows for each in frames]) if frames else []
    for own, *orders in zip(frames, *by_rank, strict=True):
        if len(set(orders)) > 1:
            own.doubt = "the ranks have an in-memory frame in different orders"
    for step in steps:
        if table := fingerprint.spread_table(step):
            found[step] = _of_spread_table(context, table, gather)
    if not context.is_root:
        return found
    scans = {step: _scans_of(step) for step in steps}
    scanning = [step for step in steps if scans[step]]
    is_remote = any(is_object_url(url) for e in scanning for s in scans[e] for url in urls_of(s))
    look = functools.partial(_of_scans, context)
    listed = (in_parallel if is_remote else map)(look, [scans[step] for step in scanning])
    found |= zip(scanning, listed, strict=True)
    for step in steps:
        if isinstance(step, TableScanStep):
            table_id, version = loaded_version(step)
            found[step].versions[table_url(table_id)] = None, redacted(version)
        elif _is_opaque_source(step):
            found[step].doubt = "it cannot be told whether a Python source gives the same rows"
    return found


def _scans_of(step: Step) -> list[Any]:
    if step.known:
        is_of_files = step.kind == "Scan" and format_of(step.fields) != "PythonDataset"
        return [step.fields] * is_of_files
    return step.document.scans() if hasattr(step, "document") else []


def _is_opaque_source(step: Step) -> bool:
    if step.kind == "PythonScan":
        return not (fingerprint.spread_table(step) or item_loader_in(step.objects.values()))
    return step.kind in ("Resolver", "Scan") and step.known and not _scans_of(step)


def _of_scans(context: ExecutionContext, scans: Sequence[Any]) -> StepInputs:
    snapshot = Snapshot(context.check)
    snapshot.add_scans(scans)
    snapshot.raise_error()
    files = snapshot.files
    found = StepInputs(_versions_of(files), sorted(each.url for each in files), files=files)
    unknown = [each.url for each in files if not each.stamp or not each.stamp.version]
    for url in (url for scan in scans for url in urls_of(scan)):
        path = local_path(url)
        if (not is_object_url(url) and url not in found.paths) if path is None else _is_pipe(path):
            unknown.append(url)
    if unknown:
        found.doubt = f"it cannot be told whether {redacted(unknown[0])} has changed"
    return found


def _is_pipe(path: str) -> bool:
    try:
        return is_stream(path)
    except (OSError, ValueError):  # The scan reports it.
        return False


def _versions_of(files: Iterable[InputFile]) -> dict[str, InputVersion]:
    resolver_of = functools.cache(resolver)
    versions = {}
    for file in files:
        path = resolver_of(file.store)(file.path) if isinstance(file.store, Store) else file.path
        size, version, _, changed, _ = file.stamp or (0, "", 0, 0, ())
        versions[redacted(file.store.url(path))] = size, f"{version} {changed}"
    return dict(sorted(versions.items()))


def _of_spread_table(
    context: ExecutionContext, table: SpreadTable, gather: GatherValues
) -> StepInputs:
    """By its rows, whose checksums do not depend on the ranks that hold them."""
    rows: MaterializedTable | None = None
    if isinstance(table, ExecutedTable) and table.cached is not None:
        rows = table.cached.read_by(context.workspace)
    elif isinstance(table.rows, pl.DataFrame):
        rows = MemoryTable(table.rows)
    start = sum(gather(rows.height if rows else 0)[: context.rank])
    in_order = any_order = 0
    for batch in context.batches(rows) if rows and rows.height else ():
        in_order += 0 if table.is_users else checksum(batch, start)
        any_order += checksum(batch, None)
        start += batch.height
    *sums, versions = zip(*gather((in_order, any_order, _versions_of(table.files))), strict=True)
    ordered, unordered = (str(sum(each) % 2**64) for each in sums)
    merged = {url: version for each in versions for url, version in each.items()}
    doubt = "the ranks have an in-memory frame in different orders" if table.unaligned else None
    provenance = table.properties.provenance if isinstance(table, ExecutedTable) else ""
    return StepInputs(merged, [], ordered, unordered, doubt, provenance)
