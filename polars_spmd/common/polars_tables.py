"""Holds what depends on the private fields of Polars' handles on Delta and Iceberg tables.

A handle is the object behind `scan_delta` or `scan_iceberg`. It loads its table on first use and
keeps it, but drops it when it is pickled.
"""

import dataclasses
from typing import Any, Literal

from polars_spmd.common import polars_compat
from polars_spmd.common.secrets import identity_of

TableFormat = Literal["Delta", "Iceberg"]

_FORMATS: dict[str, TableFormat] = {"DeltaDataset": "Delta", "IcebergScanResolver": "Iceberg"}
_TIME_TRAVEL = ("version", "snapshot_id", "from_snapshot_id_exclusive", "to_snapshot_id_inclusive")
_READERS = ("use_pyarrow", "reader_override")
# Attributes that we add to a handle.
_IDENTITY, _FIRST_SEEN, _WAS_LATEST = "_spmd_identity", "_spmd_first_seen", "_spmd_was_latest"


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
    options = (f"{name}={vars(handle).get(name)}" for name in (*_TIME_TRAVEL, *_READERS))
    found = [str(format_of(handle)), identity_of(location_of(handle)), *options]
    # Polars changes some of these fields, and only on the ranks that use the handle.
    return list(vars(handle).setdefault(_IDENTITY, found))


def first_seen_version(handle: Any) -> str:
    """Of the table that the handle came with, as opposed to one that a query has loaded since."""
    table = loaded_table(handle)
    is_delta = format_of(handle) == "Delta"
    version = table and (table.version() if is_delta else table.metadata_location)
    return str(vars(handle).setdefault(_FIRST_SEEN, version))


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
        # Those without a dot are the catalog's own, such as its address.
        access = {name: value for name, value in table.io.properties.items() if "." in name}
        wrap = dataclasses.replace(
            handle.table,
            table_descriptor_=table.metadata_location,
            iceberg_storage_properties=access | credentials_of(handle)[0] or None,
        )
        return dataclasses.replace(handle, table=wrap)
    pinned = dataclasses.replace(handle, version=table.version(), table_uri_=table.table_uri)
    vars(pinned)[_WAS_LATEST] = not travels_in_time(handle)
    return pinned


def with_iceberg_table(handle: Any, table: Any, **changes: Any) -> Any:
    """A copy of an Iceberg handle on another table object. Fields that Polars lacks are ignored."""
    wrap = dataclasses.replace(handle.table, table_=polars_compat.NoPickleOption(table))
    known = {name: value for name, value in changes.items() if name in vars(handle)}
    return dataclasses.replace(handle, table=wrap, **known)
