"""Makes the user's text fit to be kept and shown."""

from polars_spmd.common.secrets import redacted
from polars_spmd.common.text import one_line


def displayable(text: str) -> str:
    """One line of bounded length, without credentials or anything that a terminal would obey."""
    # Redacted first, since a URL that is cut short may not be recognised.
    return one_line(redacted(text))
