"""Refuses two queries of one rank that differ only in their credentials.

Ranks may each have their own, so credentials are no part of a fingerprint. But they can decide
which rows a server gives, and ranks could start two such queries in opposite orders.
"""

import hashlib
import pickle
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from polars_spmd.collectives.api.query_scope import QueryScope
from polars_spmd.common.errors import ScopeError
from polars_spmd.common.graph import inputs_first
from polars_spmd.engine.agreement.values import hash_of
from polars_spmd.streaming.dsl.fingerprint import file_options
from polars_spmd.streaming.dsl.references import KEY_PATTERN, referenced
from polars_spmd.streaming.dsl.steps import Step

_REMEMBERED = 4096


class _Credentials(NamedTuple):
    # A hash, which never leaves the process.
    settings: bytes
    providers: list[Any]
    queries: weakref.WeakSet[QueryScope]

    def matches(self, other: "_Credentials") -> bool:
        if self.settings != other.settings:
            return False
        with suppress(pickle.PicklingError, RecursionError):
            return hash_of(self.providers) == hash_of(other.providers)
        return self.providers == other.providers


class CredentialsSeen:
    """Remembers the credentials of one rank's recent queries, to refuse an ambiguous pair."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent: OrderedDict[str, _Credentials] = OrderedDict()

    def check(self, scope: QueryScope, roots: Sequence[Step]) -> None:
        """Fail the query, and the earlier ones that still run, if theirs were other credentials."""
        if not (secrets := _secrets_in(roots)):
            return
        encoded = msgspec.msgpack.encode(secrets)
        settings = hashlib.sha256(KEY_PATTERN.sub(b"", encoded)).digest()
        own = _Credentials(settings, list(referenced(encoded).values()), weakref.WeakSet())
        with self._lock:
            seen = self._recent.setdefault(scope.series, own)
            self._recent.move_to_end(scope.series)
            if len(self._recent) > _REMEMBERED:
                self._recent.popitem(last=False)
            seen.queries.add(scope)
            queries = list(seen.queries)
        if seen is not own and not seen.matches(own):
            for each in queries:
                each.fail(
                    ScopeError(
                        "two queries on other threads or tasks than the engine's differ only in "
                        "their credentials, storage options or URL signatures, so ranks cannot "
                        "tell which is which; run each inside collective_id_scope(engine.comm, "
                        "name) with a name of its own"
                    )
                )


def has_credentials(roots: Sequence[Step]) -> bool:
    return bool(_secrets_in(roots))


def _secrets_in(roots: Sequence[Step]) -> list[Any]:
    return [each for step in inputs_first(roots) for each in _secrets(file_options(step))]


def _secrets(options: Any) -> Iterator[Any]:
    if isinstance(options, list):
        for each in options:
            yield from _secrets(each) if isinstance(each, dict) else ()
    elif isinstance(options, dict):
        for name, value in options.items():
            if name == "cloud_options" and value:
                kinds = value["config"].values() if isinstance(value["config"], dict) else ()
                yield [sorted(each, key=repr) if isinstance(each, list) else each for each in kinds]
                yield value["credential_provider"]
            elif name == "decryption" or (name == "inner" and "://" in str(value)):
                yield value
            elif name != "Buffers":
                yield from _secrets(value)
