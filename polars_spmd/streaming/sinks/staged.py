"""The base class of the sinks that write to paths."""

import hashlib
from collections.abc import Sequence
from typing import Any

from polars_spmd.common import polars_compat
from polars_spmd.common.errors import CollectiveMismatchError
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.runtime.context import ROOT, ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.sinks.base import Sink
from polars_spmd.streaming.sinks.targets import Destination
from polars_spmd.streaming.storage.sources import ListedSource
from polars_spmd.streaming.storage.staging import Staging
from polars_spmd.streaming.storage.store import Target


class StagedSink(Sink):
    """Writes its files to a staging folder, from which the query's commit puts them in place."""

    staging: Staging

    def __init__(self, source: Operator, target: Destination) -> None:
        super().__init__(source, target.shown_path, in_order=target.in_order)
        self._target = target
        self.has_callback = target.callback is not None
        # For the user's callback.
        self.written: list[polars_compat.SinkedPath] = []

    @property
    def writes_file_objects(self) -> bool:
        """Once it is prepared: whether some of its rows go where no commit covers them."""
        return False

    def observe(self) -> Any:
        keys = self._target.encryption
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
                f"for {self.shown_target}, {difference}. Give all ranks the same `encryption`; "
                "make a new key on one rank, and share it with comm.broadcast"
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
            self.staging = Staging.at(Target(self._target.store, folder, slot), path, holder)
            self.transaction.follow(self.staging)
        context.allgather(self._receipts, None)

    def prepare(self, context: ExecutionContext) -> None:
        if self.is_staged:
            self.transaction.defer_sigterm()
            context.allgather(self._readiness, None)

    def report(self, context: ExecutionContext) -> None:
        if context.is_root and self._target.callback is not None:
            self._target.callback(polars_compat.SinkedPathsCallbackArgs(paths=self.written))
