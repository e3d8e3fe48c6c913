"""Holds what depends on the private parts of Polars' Delta and Iceberg scans and sinks.

A handle is the object behind `scan_delta` or `scan_iceberg`. It loads its table on first use and
keeps it, but drops it when it is pickled.
"""

import copy
import dataclasses
import inspect
import json
import pickle
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial, wraps
from typing import Any, Literal

import polars as pl

from polars_spmd.common import polars_compat
from polars_spmd.common.errors import ScopeError, SPMDError
from polars_spmd.common.schemas import Schema
from polars_spmd.common.secrets import identity_of

TableFormat = Literal["Delta", "Iceberg"]

_FORMATS: dict[str, TableFormat] = {"DeltaDataset": "Delta", "IcebergScanResolver": "Iceberg"}
SNAPSHOT_FIELDS = ("snapshot_id", "from_snapshot_id_exclusive", "to_snapshot_id_inclusive")
_TIME_TRAVEL = ("version", *SNAPSHOT_FIELDS)
_READERS = ("use_pyarrow", "reader_override")
# Attributes that we add to a handle.
_IDENTITY, _GIVEN, _WAS_LATEST = "_spmd_identity", "_spmd_given", "_spmd_was_latest"
_PINNED, _ASK = "_spmd_pinned", "_spmd_ask"
_FIRST_SCHEMA, _DRIVERS_SCHEMA = "_spmd_first_schema", "_spmd_drivers_schema"


def format_of(value: object) -> TableFormat | None:
    """`None` for anything but a handle."""
    kind = type(value)
    return _FORMATS.get(kind.__name__) if kind.__module__.startswith("polars.") else None


def loaded_table(handle: Any) -> Any:
    """The `DeltaTable` or PyIceberg table, if the user gave it or it has been loaded."""
    return (handle if format_of(handle) == "Delta" else handle.table).table_.get()


def location_of(handle: Any) -> str:
    """The table's path or its name in a catalog, which loading it does not change."""
    if format_of(handle) == "Delta":
        return str(handle.table_uri())
    descriptor = handle.table.table_descriptor_
    if descriptor is None:
        return str(loaded_table(handle).location())
    return str(getattr(descriptor, "table_identifier", descriptor))


def identity(handle: Any) -> list[str]:
    """What ranks must agree on. It has no credentials, and no version that the user left open."""
    is_given(handle)
    options = (f"{name}={vars(handle).get(name)}" for name in (*_TIME_TRAVEL, *_READERS))
    found = [str(format_of(handle)), identity_of(location_of(handle)), *options]
    # Polars changes some of these fields, and only on the ranks that use the handle.
    return list(vars(handle).setdefault(_IDENTITY, found))


def loaded_version(handle: Any) -> str:
    """Delta's version and table ID, or the location of Iceberg's metadata."""
    table = loaded_table(handle)
    if format_of(handle) == "Delta":
        return f"{table.version()} {table.metadata().id}"
    return str(table.metadata_location)


def is_given(handle: Any) -> bool:
    """Whether the user passed a table object, and not a path or a name."""
    table, is_delta = loaded_table(handle), format_of(handle) == "Delta"
    source = handle.table_uri_ if is_delta else handle.table.table_descriptor_
    is_object = table is not None and type(table).__name__ != "StaticTable"
    # Polars fills the field in from the object when it needs to.
    found = source is None or (
        is_object and source == (table.table_uri if is_delta else table.metadata_location)
    )
    return bool(vars(handle).setdefault(_GIVEN, found))


def pin(handle: Any, version: str) -> None:
    """Have a handle load the `loaded_version` of its counterpart in another process, if ever."""
    if is_given(handle):
        return
    if vars(handle).setdefault(_PINNED, version) != version:
        raise ScopeError(
            f"ranks have paired scans that read different versions of {identity(handle)[1]}. If "
            "threads start such queries, run each inside collective_id_scope(engine.comm, name)"
        )
    if loaded_table(handle) is not None:
        return
    if format_of(handle) == "Iceberg":
        vars(handle.table.table_)["set"] = partial(_set_at, handle.table.table_, version)
    else:
        vars(handle)[_WAS_LATEST] = not travels_in_time(handle)
        handle.version = int(version.split()[0])


def _set_at(option: Any, location: str, table: Any) -> None:
    from pyiceberg.serializers import FromInputFile

    if table is not None and table.metadata_location != location:
        metadata = FromInputFile.table_metadata(table.io.new_input(location))
        table = iceberg_table_like(table, metadata, location)
    type(option).set(option, table)


def keep_version(handle: Any, version: str) -> str:
    """On a driver: a copy has loaded `version`. Returns the first, to which the handle is held."""
    if loaded_table(handle) is not None:
        return loaded_version(handle)
    first: str = vars(handle).setdefault(_PINNED, version)
    pin(handle, first)
    return first


def follow(handle: Any, ask: Callable[[str], str]) -> None:
    """On a worker: `ask` reaches `keep_version` of the handle that this is a copy of."""
    vars(handle)[_ASK] = polars_compat.NoPickleOption(ask)
    if _PINNED in vars(handle):  # Pickling drops what holds an Iceberg handle.
        pin(handle, vars(handle)[_PINNED])


def load(handle: Any) -> None:
    """Load the table if need be: for a copy from a driver, the version of its first query."""
    is_delta = format_of(handle) == "Delta"
    get = handle.table if is_delta else handle.table.get
    get()
    ask = vars(handle).pop(_ASK, polars_compat.NoPickleOption()).get()
    if ask is not None and (first := ask(loaded_version(handle))) != loaded_version(handle):
        (handle if is_delta else handle.table).table_.set(None)
        vars(handle).pop("schema_at_creation", None)
        vars(handle).pop(_FIRST_SCHEMA, None)
        pin(handle, first)
        get()


def current_schema(handle: Any, first: Schema) -> Schema:
    """A LazyFrame keeps its `first` columns, though the user's `DeltaTable` may move on."""
    return dict(_delta_schema(handle)) if format_of(handle) == "Delta" else first


def _first_schema(handle: Any) -> Any:
    """Polars keeps this in the user's plan, but not in the copies that we make of that."""
    caller = getattr(inspect.currentframe(), "f_back", None)
    if caller is not None and caller.f_code.co_name == "to_dataset_scan":  # It wants the files'.
        return _delta_schema(handle)
    first = vars(handle).get(_FIRST_SCHEMA, polars_compat.NoPickleOption()).get()
    if first is None:
        handle.table()
        if vars(handle).get(_PINNED, loaded := loaded_version(handle)) != loaded:
            raise FileNotFoundError(
                f"the Delta table {identity(handle)[1]} has been replaced by another since this "
                "scan first read it. Scan it again"
            )
        first = vars(handle).get(_DRIVERS_SCHEMA) or _delta_schema(handle)
        vars(handle)[_FIRST_SCHEMA] = polars_compat.NoPickleOption(first)
    return first


def _delta_schema(handle: Any) -> Any:
    return polars_compat.DeltaDataset.schema.__wrapped__(handle)


# For good, since Polars may ask before an engine is open. If the class is missing, a scan raises.
with suppress(SPMDError):
    polars_compat.DeltaDataset.schema = wraps(polars_compat.DeltaDataset.schema)(_first_schema)


def travels_in_time(handle: Any) -> bool:
    """Whether the user has named a version."""
    is_named = any(vars(handle).get(name) is not None for name in _TIME_TRAVEL)
    return is_named and not vars(handle).get(_WAS_LATEST)


def credentials_of(handle: Any) -> tuple[dict[str, Any], Any]:
    """The storage options, and the credential provider if that is the user's own."""
    if format_of(handle) == "Iceberg":
        return dict(handle.table.iceberg_storage_properties or {}), None
    init = getattr(handle.credential_provider_builder, "credential_provider_init", None)
    return dict(handle.storage_options or {}), getattr(init, "credential_provider", None)


def portable(handle: Any) -> Any:
    """A handle that reads the same version with the same access after it has been pickled."""
    if (table := loaded_table(handle)) is None:
        return handle
    if format_of(handle) == "Iceberg":
        handle.schema()  # Polars notes the first, and refuses another.
        wrap = dataclasses.replace(
            handle.table,
            table_descriptor_=table.metadata_location,
            iceberg_storage_properties=_storage_properties(table) | credentials_of(handle)[0]
            or None,
        )
        pinned = dataclasses.replace(handle, table=wrap)
        pinned.schema_at_creation = vars(handle).get("schema_at_creation")
        return pinned
    pinned = dataclasses.replace(handle, version=table.version(), table_uri_=table.table_uri)
    vars(pinned)[_WAS_LATEST] = not travels_in_time(handle)
    vars(pinned)[_PINNED] = loaded_version(handle)
    vars(pinned)[_DRIVERS_SCHEMA] = handle.schema()
    return pinned


def with_iceberg_table(handle: Any, table: Any, **changes: Any) -> Any:
    """A copy of an Iceberg handle on another table object. Fields that Polars lacks are ignored."""
    wrap = dataclasses.replace(handle.table, table_=polars_compat.NoPickleOption(table))
    copied = copy.copy(handle)
    vars(copied).update(changes, table=wrap)
    return copied


def iceberg_table_like(table: Any, metadata: Any, location: str) -> Any:
    """A PyIceberg table with the name and the access of `table`."""
    from pyiceberg.table import Table

    return Table(table.name(), metadata, location, table.io, table.catalog, table.config)


def takes_file_tasks(handle: Any) -> bool:
    """Whether an Iceberg handle can be given its files, and they are those of one snapshot."""
    is_range = any(vars(handle).get(name) is not None for name in SNAPSHOT_FIELDS[1:])
    return "file_tasks" in vars(handle) and not is_range and handle.reader_override != "pyiceberg"


def resolved_scan(handle: Any, columns: Sequence[str]) -> pl.LazyFrame:
    """The scan of all the table's files, with what bounds the metadata have for `columns`."""
    name = "filter_columns" if polars_compat.IS_POLARS_1 else "statistics_columns"
    scan: pl.LazyFrame = handle.to_dataset_scan(**{name: [*columns] or None})[0]
    return scan


def delta_access(handle: Any) -> dict[str, Any]:
    """The arguments with which `scan_parquet` reaches the table's files."""
    provider = handle.credential_provider_builder
    return {"storage_options": handle.storage_options, "credential_provider": provider}


def iceberg_access(handle: Any, metadata: Any, *, asks_catalog: bool) -> dict[str, Any]:
    """The same for Iceberg. Polars finds them for a table with `metadata`, which has no files."""
    from pyiceberg.catalog.noop import NoopCatalog
    from pyiceberg.io import load_file_io
    from pyiceberg.table import Table

    descriptor, given = handle.table.table_descriptor_, credentials_of(handle)[0]
    catalog = getattr(descriptor, "catalog_config", None)
    if loaded_table(handle) is not None or asks_catalog or isinstance(catalog, str):
        table = iceberg_table_like(handle.table.get(), metadata, metadata.location)
    else:
        own = given if catalog is None else catalog.properties
        io = load_file_io(own | metadata.properties, metadata.location)
        table = Table(("table",), metadata, metadata.location, io, NoopCatalog("none"))
    unset = dict.fromkeys([*_TIME_TRAVEL, "schema_at_creation"])
    empty = with_iceberg_table(handle, table, **unset, file_tasks=[])
    if polars_compat.IS_POLARS_1:  # It does not look at the table's own.
        empty.table.iceberg_storage_properties = _storage_properties(table) | given
    scan = empty._to_dataset_scan_impl()
    provider = getattr(scan, "credential_provider", "auto")
    return {"storage_options": scan.storage_options, "credential_provider": provider}


def _storage_properties(table: Any) -> dict[str, Any]:
    """Those without a dot are the catalog's own, such as its address."""
    return {name: value for name, value in table.io.properties.items() if "." in name}


def sink_state(serialised: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of Polars' Delta or Iceberg sink, from a plan that this process has serialised."""

    def decoded(name: str, value: Any) -> Any:
        if isinstance(value, dict) and value.keys() == {"Json"}:
            return json.loads(value["Json"])
        if name.endswith("mode") and value is not None:
            return value.lower().removesuffix("ifexists")
        is_pickle = isinstance(value, list | bytes) and name != "partition_columns"
        # A flag and Python's version stand before it.
        return pickle.loads(bytes(value)[3:]) if is_pickle else value

    return {name: decoded(name, value) for name, value in serialised.items()}


def catalog_and_table(state: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    """Of an Iceberg sink: the catalog, the table's name, and the user's table if there is one."""
    if (table := state["table_"].get()) is not None:
        return table.catalog, table.name(), table
    name, module = state["catalog_name"], state["py_catalog_class_module"]
    catalog = state["catalog_"].get() if "catalog_" in state else None
    if catalog is None and module is None:
        catalog = polars_compat.resolve_catalog(name)
    elif catalog is None:
        kind = pkgutil.resolve_name(f"{module}:{state['py_catalog_class_qualname']}")
        catalog = kind(name, **state["catalog_properties"])
    return catalog, state["table_name"], None
