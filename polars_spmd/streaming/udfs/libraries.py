"""Extracts the plain values from other libraries' arrays, frames and tables, for hashing."""

import io
import pickle
import re
import sys
from contextlib import suppress
from types import GeneratorType
from typing import Any

import polars as pl
import pyarrow as pa

from polars_spmd.common import polars_tables
from polars_spmd.common.secrets import identity_of

_NOT_IN_POLARS = re.compile("decimal256|interval|list_view|run_end_encoded|union")
_SEQUENCE_ITERATORS = (type(iter([0])), type(iter((0,))), type(iter(range(0))))


def parts_of(value: Any) -> list[Any] | None:
    """`None` for a value that is none of these."""
    if isinstance(value, pa.Table | pa.RecordBatch | pa.Array | pa.ChunkedArray):
        return _arrow_parts(value)
    if is_instance(value, "pyarrow.dataset", "FileSystemDataset"):
        predicate = getattr(value, "_scan_options", {}).get("filter")
        return [value.schema, sorted(map(identity_of, value.files)), pickle.dumps(predicate)]
    if is_instance(value, "pyarrow.dataset", "InMemoryDataset"):
        return [value.to_table()]
    if is_instance(value, "pandas", "DataFrame"):
        return [value.index, value.columns, *(column.to_numpy() for _, column in value.items())]
    if is_instance(value, "pandas", "Series"):
        return [value.index, value.to_numpy()]
    if is_instance(value, "pandas", "Index"):
        return [value.to_numpy()]
    if is_instance(value, "torch", "Tensor"):
        flat = value.detach().cpu().to_dense().contiguous().reshape(-1)
        return [str(value.dtype), tuple(value.shape), flat.view(sys.modules["torch"].uint8).numpy()]
    if is_instance(value, "cupy", "ndarray"):
        return [value.get()]
    if polars_tables.format_of(value):
        return [*polars_tables.identity(value), vars(value).get("pyarrow_options")]
    return None


def contents_of_reader(value: Any) -> Any:
    """What a file, a buffer or an iterator will give, as far as that shows without reading it."""
    if isinstance(value, io.BytesIO | io.StringIO):
        return None if value.closed else value.getvalue()
    if isinstance(value, io.IOBase):
        return name if isinstance(name := getattr(value, "name", None), str) else None
    if isinstance(value, GeneratorType):
        return value.gi_frame and dict(value.gi_frame.f_locals)
    if isinstance(value, _SEQUENCE_ITERATORS):
        return value.__reduce__()[1]
    if is_instance(value, "pyarrow.parquet", "ParquetFile"):
        return value.metadata.to_dict()
    return None


def _arrow_parts(value: Any) -> list[Any]:
    if isinstance(value, pa.Table | pa.RecordBatch):
        return [value.column_names, *value.columns]
    if not _NOT_IN_POLARS.search(str(value.type)):  # For some of these it panics.
        with suppress(pl.exceptions.PolarsError):
            return [pl.from_arrow(value)]
    return [value.type, value.to_pylist()]


def is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing a library that the program has not."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
