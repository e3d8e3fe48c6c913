"""Makes the user's text fit to be kept and shown."""

from polars_spmd.collectives.text import one_line
from polars_spmd.streaming.secrets import redacted


def displayable(text: str) -> str:
    """One line of bounded length, without credentials or anything that a terminal would obey."""
    # Redacted first, since a URL that is cut short may not be recognised.
    return one_line(redacted(text))
