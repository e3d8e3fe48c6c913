"""What the sinks to paths share: their files are staged, and then put in place by one commit."""

import hashlib
from collections.abc import Sequence
from typing import Any

from polars_spmd.common import polars_compat
from polars_spmd.common.errors import CollectiveMismatchError
from polars_spmd.common.secrets import redacted
from polars_spmd.common.text import escaped
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.runtime.context import ROOT, ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.sinks.base import Sink
from polars_spmd.streaming.sinks.targets import Destination
from polars_spmd.streaming.storage.sources import ListedSource
from polars_spmd.streaming.storage.staging import Staging
from polars_spmd.streaming.storage.store import Target


class StagedSink(Sink):
    staging: Staging

    def __init__(self, source: Operator, destination: Destination, *, in_order: bool) -> None:
        super().__init__(source, in_order=in_order)
        self._destination = destination
        self.has_callback = destination.report is not None
        self.shown_path = self.shown_target = escaped(redacted(destination.path))
        # For the user's callback.
        self.written: list[polars_compat.SinkedPath] = []

    def observe(self) -> Any:
        keys = self._destination.encryption
        return keys and hashlib.blake2b(keys, digest_size=16, person=b"polars-spmd sink").digest()

    def agree(self, observations: Sequence[Any]) -> None:
        for rank, keys in enumerate(observations):
            if keys == observations[ROOT]:
                continue
            difference = f"rank {rank} has other encryption keys or settings than rank 0"
            if not keys or not observations[ROOT]:
                has, lacks = (rank, ROOT) if keys else (ROOT, rank)
                difference = f"rank {has} has an encryption key and rank {lacks} has none"
            raise CollectiveMismatchError(
                f"for {self.shown_path}, {difference}. Give all ranks the same `encryption`; make "
                "a new key on one rank, and share it with comm.broadcast"
            )

    def declare(self, exchanges: Exchanges) -> None:
        self._location = exchanges.add(Kind.ALL_GATHER, "the staging directory")
        self._receipts = exchanges.add(Kind.ALL_GATHER, "that every rank knows it")
        self._readiness = exchanges.add_minor("that the commit begins")
        # Unique in the query, whose sinks may share a staging directory.
        self.name = str(self._location.index)

    def locate(self, context: ExecutionContext) -> tuple[Target, ListedSource] | None:
        """The target and all that its commit depends on, or `None` if nothing can be staged."""
        raise NotImplementedError

    def begin(self, context: ExecutionContext) -> None:
        made = None
        if context.is_root and (located := self.locate(context)):
            staging = self.staging = self.transaction.stage(*located)
            made = staging.target.folder, staging.target.slot, staging.path, staging.holder
        made = context.allgather(self._location, made)[ROOT]
        self.is_staged = made is not None
        if made is not None and not context.is_root:
            folder, slot, path, holder = made
            # Each rank has credentials of its own.
            self.staging = Staging.at(Target(self._destination.store, folder, slot), path, holder)
            self.transaction.follow(self.staging)
        context.allgather(self._receipts, None)

    def prepare(self, context: ExecutionContext) -> None:
        if self.is_staged:
            self.transaction.defer_sigterm()
            context.allgather(self._readiness, None)

    def report(self, context: ExecutionContext) -> None:
        if context.is_root and self._destination.report is not None:
            self._destination.report(self.written)
