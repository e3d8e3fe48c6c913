"""Names the extra that a table format needs, if its library is missing."""

import importlib.util

_LIBRARIES = {"Delta": "deltalake", "Iceberg": "pyiceberg"}


def require_library(table_format: str) -> None:
    if importlib.util.find_spec(library := _LIBRARIES[table_format]) is None:
        raise ModuleNotFoundError(
            f"{table_format} tables need the package {library}, which is not installed; install "
            f"polars-spmd with its extra `{table_format.lower()}`",
            name=library,
        )
