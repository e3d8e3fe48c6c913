"""Defines the error that the `polars-spmd` command prints without a traceback."""


class CommandError(Exception):
    """A failure of the command, whose message names the cause and the remedy."""
