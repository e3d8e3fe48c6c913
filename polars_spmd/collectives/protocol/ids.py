"""Identifies operations: by ID, a path of counted labels, and by signature.

See docs/internals/protocol.md.
"""

from collections.abc import Callable
from dataclasses import dataclass

# One level of an ID: a label, and how often the parent scope had seen that label before.
IdPart = tuple[str, int]
# The steps from a communicator's root scope down to a scope or an operation.
IdPath = tuple[IdPart, ...]

# Collectives, queries and unnamed scopes share this label, and so one counter. Ranks that do
# different things at the same point of a program then meet under one ID, and find out.
IN_ORDER = ""

# Starts a description's first line if that gives the call site, which ranks need not share.
PLACE = "called at "


@dataclass(frozen=True, order=True, slots=True)
class OpID:
    """Names one collective operation, the same on every rank. No ID is ever used twice."""

    communicator: str
    scope: IdPath
    index: int

    def __str__(self) -> str:
        return self.communicator + show(path_of(self))


def path_of(op_id: OpID) -> IdPath:
    return (*op_id.scope, (IN_ORDER, op_id.index))


def show(path: IdPath) -> str:
    """Render a path like `/3/'load'#0/1`."""
    return "/" + "/".join(f"{label}#{number}" if label else str(number) for label, number in path)


def is_within(path: IdPath, scope: IdPath) -> bool:
    return path[: len(scope)] == scope


@dataclass(frozen=True, slots=True)
class Signature:
    """Says what an operation is, so that two different ones never pair up silently.

    `kind` and `digest` travel with every operation. `describe` is called only when digests
    differ, for a text whose first differing line goes into the error.
    """

    kind: str
    digest: str = ""
    describe: Callable[[], str] = str
    # For a query's admission.
    priority: int = 0
