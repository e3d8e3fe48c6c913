"""What the command reports in one message, without a traceback."""


class CommandError(Exception):
    """The message names the cause and the remedy."""
