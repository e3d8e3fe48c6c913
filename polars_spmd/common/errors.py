"""The errors and warnings of the whole package."""

from polars_spmd.common.text import escaped_lines


class SPMDError(Exception):
    """Base of every error that comes from running on several ranks."""

    def __init__(self, *args: object) -> None:
        # Messages quote names that come from the user's data.
        super().__init__(*(escaped_lines(a) if isinstance(a, str) else a for a in args))


class CollectiveMismatchError(SPMDError):
    """The ranks did different things where they had to do the same."""


class CollectiveTimeoutError(SPMDError):
    """A rank did not enter an operation in time."""


class RankLostError(SPMDError):
    """A rank has exited or stopped answering."""


class RemoteError(SPMDError):
    """Stands in for an error whose own type cannot be raised on every rank."""


class QueryCancelledError(SPMDError):
    """A rank cancelled the work, was interrupted, or raised `SystemExit`."""


class ScopeError(SPMDError):
    """A call cannot be given an ID that the other ranks are sure to agree on."""


class UnportableError(SPMDError):
    """A function cannot do on a driver's workers what it would do on the driver."""

    def without_fallback(self) -> SPMDError:
        """For a query that the driver must not run again."""
        return SPMDError(f"{self}. Rows were already read or written, so it is not run again")


class CommitConflictError(SPMDError):
    """Another writer has changed what a write to a table had read, so nothing was committed."""


class FallbackError(SPMDError):
    """A query cannot be distributed, and `fallback="raise"` forbids running it on one rank."""


class FallbackWarning(UserWarning):
    """Part of a query cannot be distributed and runs on one rank."""


class CommandError(Exception):
    """A failure of the `polars-spmd` command, which prints the message without a traceback."""


class QueryAborted(Exception):
    """Unwinds the threads of an operation that has failed. Users get the agreed error instead."""
