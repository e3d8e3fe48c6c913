"""A bucket of S3, Google Cloud Storage or Azure as a `Store`, through obstore."""

import itertools
import os
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import obstore
from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError

from polars_spmd.common.caching import cached_property
from polars_spmd.common.secrets import redacted
from polars_spmd.streaming.storage.clients import client_of, server_of
from polars_spmd.streaming.storage.credentials import CloudOptions
from polars_spmd.streaming.storage.paths import COMMIT, RESERVED, Pattern
from polars_spmd.streaming.storage.store import Listing, Stamp, Store, Target

T = TypeVar("T")
R = TypeVar("R")

LEASE = "lease"

_URL = re.compile(
    r"((?:s3a?|gs|gcs|gcp|az|azure|adl|abfss?)://[^/]+"
    r"|https?://[^/?]+\.s3\.[^/?]+\.amazonaws\.com(?=/[^?]*$))(.*)",
    re.DOTALL,
)
_SCHEMES = {"s3a": "s3", "gcs": "gs", "gcp": "gs"}
_REQUESTS_AT_ONCE = 16
# From this many objects in one folder, a listing is quicker than asking for each.
_MANY = 64
_PAGE = 1000
# S3 copies no larger object in one request.
_LARGEST_COPY = 5 << 30
_CHUNK = 32 << 20
_MOST_CHUNKS = 9000
_one_large_copy = threading.Lock()


@dataclass(frozen=True)
class ObjectStore(Store):
    """One bucket. It can be pickled, and its errors hold no credentials."""

    # The URL of the bucket.
    root: str
    endpoint: str
    options: CloudOptions = field(compare=False)

    @classmethod
    def of(cls, url: str, options: CloudOptions) -> "tuple[ObjectStore, str] | None":
        """The store and the path in it; `None` for a URL that can only be read, such as HTTP."""
        if (match := _URL.fullmatch(url)) is None:
            return None
        scheme, _, bucket = match[1].partition("://")
        store = cls(f"{_SCHEMES.get(scheme, scheme)}://{bucket}", options.endpoint, options)
        return store, store.resolve(match[2])

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectStore, (self.root, self.endpoint, self.options)

    @cached_property
    def _client(self) -> Any:
        return client_of(self.root, self.options)

    @property
    def server(self) -> bytes:
        """Equal on ranks whose settings send their requests to the same place. It is no secret."""
        return server_of(self.root, self.options)

    @contextmanager
    def _request(self, path: str) -> Iterator[str]:
        """Gives the key, and turns errors into `OSError`s without secrets."""
        try:
            yield path.strip("/")
        except (BaseError, OSError, ValueError) as error:
            kind: type[OSError] = FileNotFoundError if type(error) is FileNotFoundError else OSError
            is_denied = isinstance(error, PermissionDeniedError | UnauthenticatedError)
            # obstore has no type for a listing that is refused.
            if is_denied or re.search(r"status code: 40[13]\b", str(error)):
                kind = PermissionError
            cause = str(error).partition("\n\nDebug source")[0]
            raise kind(f"{redacted(self.url(path))}: {redacted(cause)}") from None

    def url(self, path: str) -> str:
        return self.root + path

    def resolve(self, path: str) -> str:
        return "/" + path.strip("/")

    def stamps(self, paths: Collection[str]) -> dict[str, Stamp]:
        stamps = self._stamps_between(paths) if len(_requests_for(paths)) >= _MANY else {}
        requests = _requests_for([path for path in paths if path not in stamps])
        found = in_parallel(lambda request: self._metadata(*request), requests)
        stamps |= {f"/{meta['path']}": _stamp(meta) for some in found for meta in some}
        return {path: stamps[path] for path in paths if path in stamps}

    def _stamps_between(self, paths: Collection[str]) -> dict[str, Stamp]:
        """Of objects from the first of `paths` to the last, for as long as listing is quicker."""
        first, last = min(paths)[1:], max(paths)[1:]
        stamps: dict[str, Stamp] = {}
        # Credentials may cover no listing there. Not all stores take an offset.
        with suppress(OSError), self._request(os.path.commonpath(list(paths))) as key:
            offset = first[:-1].rstrip("/") or None
            pages = obstore.list(self._client, key, offset=offset, chunk_size=_PAGE)
            for page in itertools.islice(pages, len(paths) // _MANY):
                stamps |= {f"/{meta['path']}": _stamp(meta) for meta in page}
                if page[-1]["path"] >= last:
                    break
        return stamps

    def _metadata(self, folder: str, paths: list[str]) -> list[Any]:
        if len(paths) > 1:
            with suppress(PermissionError), self._request(folder) as key:
                return list(obstore.list_with_delimiter(self._client, key)["objects"])
        return list(filter(None, map(self._head, paths)))

    def _head(self, path: str) -> Any:
        with suppress(FileNotFoundError), self._request(path) as key:
            return obstore.head(self._client, key) if key else None
        return None

    def list_all(self, folder: str) -> dict[str, Stamp]:
        with self._request(folder) as key:
            found = obstore.list(self._client, key, chunk_size=_PAGE).collect()
        return {f"/{meta['path']}": _stamp(meta) for meta in found}

    def list_folder(self, folder: str, pattern: Pattern, *, stamps: bool) -> Listing:
        found = Listing()
        for path, stamp in self.list_all(folder).items():
            *parts, name = path.removeprefix(folder).lstrip("/").split("/")
            if COMMIT in parts[:-1]:
                at = parts.index(COMMIT)
                if pattern.may_hold(parts[:at]):
                    table = os.path.join(folder, *parts[:at])
                    found.targets.add(Target(self, table, parts[at + 1]))
            elif name.startswith(RESERVED):
                continue
            elif pattern.may_hold(parts) and pattern.matches(parts, name):
                found.files[path] = stamp
            else:
                found.others[path] = stamp
        return found

    def commits_at(self, slots: Mapping[str, Collection[str]]) -> Listing:
        def targets(folder: str) -> list[Target]:
            with suppress(PermissionError):  # Credentials often cover only one prefix.
                found = self.folders_in(os.path.join(folder, COMMIT))
                return [Target(self, folder, slot) for slot in found if slot in slots[folder]]
            return []

        return Listing(targets={each for some in in_parallel(targets, slots) for each in some})

    def folders_in(self, folder: str) -> list[str]:
        with self._request(folder) as key:
            found = obstore.list_with_delimiter(self._client, key)["common_prefixes"]
        return list(map(os.path.basename, found))

    def locks(self, target: Target) -> dict[str, str]:
        folder = self.lock_folder(target)
        return {name: f"{folder}/{name}/{LEASE}" for name in self.folders_in(folder)}

    def lock_folder(self, target: Target) -> str:
        return os.path.join(target.folder, COMMIT, target.slot, "locks")

    def renewed(self, path: str) -> float | None:
        meta = self._head(path)
        return float(meta["last_modified"].timestamp()) if meta else None

    def now(self, lease: str) -> float:
        self.write(probe := f"{os.path.dirname(lease)}/clock", b"")
        now = self.renewed(probe)
        self.remove([probe])
        return now or 0.0

    def read(self, path: str) -> bytes:
        with self._request(path) as key:
            return bytes(obstore.get(self._client, key).bytes())

    def read_range(self, path: str, start: int, stop: int) -> tuple[bytes, Stamp]:
        """Some of an object's bytes, and the version that they are of."""
        with self._request(path) as key:
            reply = obstore.get(self._client, key, options={"range": (start, stop)})
            stamp = _stamp(reply.meta)
            return bytes(reply.bytes()), stamp

    def write(self, path: str, content: bytes) -> None:
        with self._request(path) as key:
            obstore.put(self._client, key, content)

    def copy(self, source: str, path: str, size: int = 0) -> None:
        with self._request(path) as key:
            if size <= _LARGEST_COPY:
                obstore.copy(self._client, source[1:], key)
                return
            step = max(_CHUNK, size // _MOST_CHUNKS)
            with _one_large_copy:
                upload = obstore.open_writer(self._client, key, buffer_size=step, max_concurrency=4)
                for at in range(0, size, step):
                    end = min(at + step, size)
                    upload.write(obstore.get_range(self._client, source[1:], start=at, end=end))
                upload.close()  # Not after an error, since it completes the object.

    def remove(self, paths: Collection[str]) -> None:
        if not paths:
            return
        try:
            with self._request(min(paths)):
                obstore.delete(self._client, [path[1:] for path in paths])
        except FileNotFoundError:  # Some stores stop at an object that is gone already.
            if len(paths) > 1:
                in_parallel(lambda path: self.remove([path]), paths)


def is_object_url(url: str) -> bool:
    return _URL.fullmatch(url) is not None


def _requests_for(paths: Iterable[str]) -> list[tuple[str, list[str]]]:
    """Folders, each with the paths in it that one request asks about."""
    by_folder = defaultdict(list)
    for path in paths:
        by_folder[os.path.dirname(path)].append(path)
    return [
        (folder, wanted)
        for folder, each in by_folder.items()
        for wanted in ([each] if len(each) >= _MANY else ([one] for one in each))
    ]


def staging_prefix(target: Target) -> str:
    return os.path.join(target.folder, COMMIT, target.slot, "staging")


def _stamp(meta: Any) -> Stamp:
    # Azure quotes an ETag in a header, and not in a listing.
    return Stamp(meta["size"], (meta["e_tag"] or "").strip('"'))


def in_background(request: Callable[[], R]) -> Future[R]:
    outcome: Future[R] = Future()

    def serve() -> None:
        try:
            outcome.set_result(request())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=serve, name="spmd-request").start()
    return outcome


def in_parallel(request: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """The results, in order. After an error, it raises once no request is under way.

    Python's own pools take no work once the main thread has ended, when a commit may still run.
    """
    pending = list(enumerate(items))[::-1]
    results: dict[int, R] = {}
    errors: dict[int, BaseException] = {}

    def serve() -> None:
        while not errors:
            try:
                at, item = pending.pop()
            except IndexError:
                return
            try:
                results[at] = request(item)
            except BaseException as error:
                errors[at] = error

    count = min(len(pending), _REQUESTS_AT_ONCE) - 1
    threads = [threading.Thread(target=serve, name="spmd-request") for _ in range(count)]
    for thread in threads:
        thread.start()
    serve()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[min(errors)]
    return [results[at] for at in range(len(results))]
