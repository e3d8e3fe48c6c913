"""The base class of sinks, and what they hand to Polars' own sink."""

import errno
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import polars as pl

from polars_spmd.common.text import escaped
from polars_spmd.streaming.memory.tables import MemoryTable
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.results import Result
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import SINGLE
from polars_spmd.streaming.sinks.transaction import Transaction

# Only writing gives these, so they do not come from the query's sources.
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_FROM_RUST = re.compile(rf"\(os error ({'|'.join(map(str, _FULL))})\)")


class Sink(Result):
    """A result that is written. `committing` calls its steps on every rank, in this order.

    `begin` comes before any operator runs, and `write` when this one does. The query's one commit
    comes between `prepare` and `publish`. Nothing that could be seen and not taken back may happen
    before that, unless the sink is a stream by its nature.
    """

    transaction: Transaction
    has_callback = False

    def __init__(self, source: Operator, shown_target: str, *, in_order: bool) -> None:
        """`shown_target` names it in `explain` and in errors."""
        super().__init__(source)
        self.schema = {}
        self.shown_target = shown_target
        self.in_order = in_order

    def observes_order(self) -> list[bool]:
        return [self.in_order]

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        with naming_target(self.shown_target):
            self.write(context, *inputs)
        return nothing()

    def begin(self, context: ExecutionContext) -> None:
        """Fail now if the target cannot be written, rather than after the query's work."""

    def write(self, context: ExecutionContext, partition: Partition) -> None:
        raise NotImplementedError

    def vote(self, context: ExecutionContext) -> None:
        """Wait until every rank has computed all results of the query."""

    def prepare(self, context: ExecutionContext) -> None:
        """Tell the transaction what to put in place."""

    def publish(self, context: ExecutionContext) -> None:
        """Do what cannot be undone."""

    def report(self, context: ExecutionContext) -> None:
        """Tell the user's callback what was written."""


class SinkGroup(Result):
    """The single result of `collect_all(lazy=True)`."""

    def __init__(self, sinks: Sequence[Operator]) -> None:
        Operator.__init__(self, sinks, {})

    def describe(self) -> str:
        return f"{len(self.inputs)} sinks together"

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        return nothing()


def nothing() -> Partition:
    """What Polars returns for a sink."""
    return Partition.of(MemoryTable(pl.DataFrame()), 0, SINGLE)


def rows_of(context: ExecutionContext, partition: Partition) -> pl.LazyFrame:
    """The partition as the input of a sink, computed by the rank's own engine."""
    if partition.rows is None and context.settings.local_engine == "streaming":
        return context.stoppable(partition)
    return context.hold(partition).frame


@contextmanager
def naming_target(target: str) -> Iterator[None]:
    """Add the target to an error about the disk, which Polars reports without a path."""
    try:
        yield
    except (OSError, pl.exceptions.ComputeError) as error:
        if isinstance(error, OSError) and error.errno is not None:
            if error.errno in _FULL and error.filename is None:
                error.strerror = f"cannot write {escaped(target)}: {error.strerror}"
                error.args = error.errno, error.strerror
        elif _FROM_RUST.search(text := str(error)) and not text.startswith("cannot write "):
            error.args = (f"cannot write {escaped(target)}: {text}",)
        raise
