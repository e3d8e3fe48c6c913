"""How the plan reader says that a step has no distributed form."""


class Unsupported(Exception):
    """The step takes the fallback. The message is the reason that the user sees."""
