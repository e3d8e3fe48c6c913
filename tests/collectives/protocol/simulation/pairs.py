"""Real queries that differ in exactly one thing, and the engine's real rules for their IDs."""

import functools
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path as FilePath
from typing import NamedTuple
from unittest import mock

import polars_spmd as spmd
from polars_spmd.collectives.api.query_scope import open_query_scope
from polars_spmd.collectives.progress.endpoint import Caller, Endpoint, ScopeOwnership
from polars_spmd.collectives.protocol.channel import Channel
from polars_spmd.collectives.protocol.failure import Failure, failure_of
from polars_spmd.collectives.protocol.scope_tree import Scope
from polars_spmd.engine.spmd import query
from polars_spmd.streaming.dsl.steps import Step
from tests.engine.agreement.pairs import PAIRS, serving

# Its two queries have one fingerprint on purpose, since credentials may differ between ranks.
TWINS = "signature"


class KnownQuery(NamedTuple):
    fingerprint: str | None
    steps: list[Step]


class _Identified(Exception):
    pass


@functools.cache
def known_pairs() -> dict[str, list[KnownQuery]]:
    """What an engine knows of each query when it takes its ID. None of them runs."""
    known: list[KnownQuery] = []
    # A fingerprint holds temporary paths, which would keep a seed from replaying word for word.
    numbers: dict[str, str] = {}

    def note(_comm, identify, *_options):
        found = identify()
        number = found and numbers.setdefault(found, str(len(numbers)))
        known.append(KnownQuery(number, identify.__self__._steps))
        raise _Identified

    def identify_all(comm):
        with spmd.SPMDEngine(comm) as engine, mock.patch.object(query, "open_query_scope", note):
            for pair in PAIRS.values():
                for which in (0, 1):
                    with suppress(_Identified):
                        pair.query(inputs, which).collect(engine=engine)

    with tempfile.TemporaryDirectory() as folder, serving(FilePath(folder)) as inputs:
        spmd.run_threads(identify_all, 1)
    return dict(zip(PAIRS, map(list, zip(known[::2], known[1::2], strict=True)), strict=True))


class OffTheOwner:
    """A query's scope, opened on a thread that does not own `scope`. May raise `ScopeError`."""

    def __init__(self, channel: Channel, scope: Scope, known: KnownQuery) -> None:
        endpoint = Endpoint(None, channel)
        endpoint._root = ScopeOwnership(scope, Caller(threading.Thread(), None, None))
        opened = open_query_scope(spmd.Communicator(endpoint, None), lambda: known.fingerprint)
        self.key, self.series = opened._operation.key, opened.series
        self.failure: Failure | None = None
        # Set once the query has been entered.
        self.on_failure: Callable[[Failure], None] = lambda _: None

    def fail(self, error: spmd.SPMDError) -> None:
        self.failure = failure_of(type(error), str(error))
        self.on_failure(self.failure)
