"""Checks that a scan's options are safe to partition, and decodes them."""

import math
from collections.abc import Mapping
from typing import Any

from polars_spmd.common.polars_compat import variant
from polars_spmd.common.schemas import Schema
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.scans.records import TextDialect
from polars_spmd.streaming.storage.paths import RESERVED
from polars_spmd.streaming.translate.context import choice, known

_UNIFIED = """
    cloud_options hive_options rechunk cache glob hidden_file_prefix row_index pre_slice
    cast_columns_policy missing_columns_policy extra_columns_policy include_file_paths
"""
# Table formats set most of these, with one entry for each file of the whole scan.
_UNIFIED_UNSET = """
    schema projection field_selection column_mapping default_values deletion_files
    table_statistics hive_partitions row_count source_sizes resolve_heavy_sources
"""
_BY_FORMAT = {
    "Parquet": "schema parallel low_memory use_statistics decryption",
    "Ipc": "record_batch_statistics checked",
    "NDJson": """
        n_threads infer_schema_length chunk_size low_memory ignore_errors schema schema_overwrite
    """,
    "Csv": """
        rechunk n_threads low_memory schema schema_overwrite column_names_overwrite dtype_overwrite
        parse_options has_header chunk_size skip_rows skip_lines skip_rows_after_header
        infer_schema_length infer_schema_files raise_if_empty ignore_errors n_rows row_index
    """,
}
_CSV_UNSET = {"path": None, "columns": None, "projection": None, "fields_to_cast": list[Any]()}
_CSV_PARSING = """
    separator quote_char eol_char encoding null_values missing_is_null truncate_ragged_lines
    comment_prefix try_parse_dates decimal_comma
"""
_MISSING_COLUMNS = {"Raise": "raise", "Insert": "insert"}
_EXTRA_COLUMNS = {"Raise": "raise", "Ignore": "ignore"}
_ALL_FILES = (1 << 32) - 1


def unified_options(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    unset = dict.fromkeys(_UNIFIED_UNSET.split())
    options = known(fields["unified_scan_args"], _UNIFIED, expand_paths=True, **unset)
    known(options["hive_options"], "enabled hive_start_idx schema try_parse_dates")
    known(options["row_index"] or {}, "name offset")
    return options


def named_paths(fields: Mapping[str, Any]) -> list[str]:
    """The files, folders and globs, as the user gave them."""
    return [each["inner"] for each in fields["sources"].get("Paths", ())]


def without_staged_files(unified: Mapping[str, Any]) -> dict[str, Any]:
    """A sink may have had to stage its files inside the folder that is scanned."""
    return {**unified, "hidden_file_prefix": [*(unified["hidden_file_prefix"] or ()), RESERVED]}


def format_options(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    kind, contents = variant(fields["scan_type"])
    if kind == "Lines":
        return known(contents, "name")
    if kind == "PythonDataset":
        raise Unsupported("its library decides which rows of which files make up the table")
    if kind not in _BY_FORMAT:
        raise Unsupported("its format is not known")
    defaults = _CSV_UNSET if kind == "Csv" else {}
    options = known(known(contents, "options")["options"], _BY_FORMAT[kind], **defaults)
    if kind == "Csv":
        known(options["parse_options"], _CSV_PARSING)
    return options


def row_limit(unified: Mapping[str, Any]) -> int | None:
    if unified["pre_slice"] is None:
        return None
    kind, window = variant(unified["pre_slice"])
    if kind != "Positive":
        raise Unsupported(f"its slice of the kind {kind} is not known")
    return int(known(window, "len", offset=0)["len"])


def column_policies(unified: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "missing_columns": choice(unified["missing_columns_policy"], _MISSING_COLUMNS),
        "extra_columns": choice(unified["extra_columns_policy"], _EXTRA_COLUMNS),
    }


def adapts_files(unified: Mapping[str, Any]) -> bool:
    """Whether the user has allowed files with other columns or types than the scan's."""
    # Only `null_upcast` is on by default.
    casts = {**unified["cast_columns_policy"], "null_upcast": False}
    policies = (unified["missing_columns_policy"], unified["extra_columns_policy"], *casts.values())
    return any(policy not in (False, "Raise") for policy in policies)


def csv_dialect(options: Mapping[str, Any]) -> TextDialect:
    parsing = options["parse_options"]
    quote, comment = parsing["quote_char"], _comment_prefix(parsing)
    inferred = options["infer_schema_length"]
    has_columns = options["has_header"] or options["schema"] is not None
    return TextDialect(
        eol=bytes([parsing["eol_char"]]),
        quote=None if quote is None else bytes([quote]),
        comment=None if comment is None else comment.encode(),
        separator=bytes([parsing["separator"]]),
        skipped_lines=options["skip_lines"],
        skipped_records=(
            options["skip_rows"] + options["has_header"] + options["skip_rows_after_header"]
        ),
        width_rows=0 if has_columns else math.inf if inferred is None else max(inferred, 1),
        ignores_errors=options["ignore_errors"],
    )


def csv_arguments(
    options: Mapping[str, Any], unified: Mapping[str, Any], columns: Schema
) -> dict[str, Any]:
    """For `pl.scan_csv`: the user's options, but with the types that the whole scan inferred."""
    parsing = options["parse_options"]
    policies = column_policies(unified)
    arguments = {
        "separator": chr(parsing["separator"]),
        "quote_char": None if parsing["quote_char"] is None else chr(parsing["quote_char"]),
        "eol_char": chr(parsing["eol_char"]),
        "encoding": choice(parsing["encoding"], {"Utf8": "utf8", "LossyUtf8": "utf8-lossy"}),
        "null_values": _null_values(parsing["null_values"]),
        "empty_string_is_null": parsing["missing_is_null"],
        "comment_prefix": _comment_prefix(parsing),
        "new_columns": options["column_names_overwrite"],
        # Without a header it is the widest of the inferred rows that gives the columns.
        "infer_schema_length": 0 if options["has_header"] else options["infer_schema_length"],
        "infer_schema_files": _ALL_FILES if policies["missing_columns"] == "insert" else 1,
        # Polars 1 has no `extra_columns`, so only what differs from the default is given.
        **{name: policy for name, policy in policies.items() if policy != "raise"},
        **{name: parsing[name] for name in ("truncate_ragged_lines", "decimal_comma")},
        **{name: options[name] for name in ("has_header", "ignore_errors", "raise_if_empty")},
        **{name: options[name] for name in ("skip_rows", "skip_lines", "skip_rows_after_header")},
    }
    # In Polars 1 a schema goes by position, while inferred types and overrides go by name.
    return arguments | {"schema_overrides" if options["schema"] is None else "schema": columns}


def _comment_prefix(parsing: Mapping[str, Any]) -> str | None:
    if parsing["comment_prefix"] is None:
        return None
    kind, prefix = variant(parsing["comment_prefix"])
    if kind not in ("Single", "Multi"):
        raise Unsupported(f"its comment prefix of the kind {kind} is not known")
    return chr(prefix) if kind == "Single" else str(prefix)


def _null_values(serialised: Any) -> Any:
    if serialised is None:
        return None
    kind, values = variant(serialised)
    if kind not in ("AllColumnsSingle", "AllColumns", "Named"):
        raise Unsupported(f"its null values of the kind {kind} are not known")
    return dict(values) if kind == "Named" else values
