"""The exception by which translation says that a step cannot be distributed."""


class Unsupported(Exception):
    """Makes the step fall back to one rank. The message is the reason that the user sees."""
