"""Identifies an operation, so that ranks can check that they do the same under one ID."""

from collections.abc import Callable
from dataclasses import dataclass

# Starts a description's first line if that gives the call site, which ranks need not share.
PLACE = "called at "


@dataclass(frozen=True, slots=True)
class Signature:
    """Says what an operation is, so that two different ones never pair up silently.

    `kind` and `digest` travel with every operation. `describe` is called only when digests
    differ, for a text whose first differing line goes into the error.
    """

    kind: str
    digest: str = ""
    describe: Callable[[], str] = str
