"""Names the columns that operators add for their own use, apart from all of the user's."""

from collections.abc import Iterable

from polars_spmd.common.errors import SPMDError

PREFIX = "__spmd_reserved_"


def helper_name(purpose: str | int) -> str:
    return f"{PREFIX}{purpose}"


def refuse_helper_names(names: Iterable[str]) -> None:
    """Every table of the user's passes this check, so a helper column never replaces a column."""
    for name in names:
        if name.startswith(PREFIX):
            raise SPMDError(
                f"the column {name!r} begins with {PREFIX!r}, which is reserved for the engine's "
                "helper columns; give it another name"
            )
