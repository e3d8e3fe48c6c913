"""Makes the user's text fit to be kept and shown."""

from polars_spmd.collectives.text import escaped
from polars_spmd.streaming.secrets import redacted

_LONGEST = 500


def displayable(text: str) -> str:
    """One line of bounded length, without credentials or anything that a terminal would obey."""
    text = redacted(text)  # First, since a URL that is cut short may not be recognised.
    if len(text) > _LONGEST:
        text = text[: _LONGEST - 3] + "..."
    return escaped(text)
