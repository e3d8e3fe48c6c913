"""A read-only S3 server on loopback, which serves a folder and delays each request.

The folders directly under its root are the buckets. It checks no signature, and sends files with
`sendfile`, so that it takes little CPU from what is measured.
"""

import argparse
import bisect
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import formatdate
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

_PAGE = 1000
# No bucket can have this name.
_LOG = "/_requests"


class Request(NamedTuple):
    """One that the server has answered."""

    # "LIST", "HEAD" or "GET".
    kind: str
    # With the bucket. Of a listing, the prefix.
    path: str
    # Of an object that was sent.
    start: int
    length: int
    access_key: str
    # By `time.monotonic`.
    arrived: float


@dataclass(frozen=True)
class ObjectServer:
    port: int

    @property
    def endpoint(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def storage_options(self) -> dict[str, str]:
        return storage_options_for(self.endpoint)

    def take_requests(self) -> list[Request]:
        """Those since the last call."""
        connection = HTTPConnection("127.0.0.1", self.port)
        try:
            connection.request("GET", _LOG)
            return [Request(*each) for each in json.load(connection.getresponse())]
        finally:
            connection.close()


def storage_options_for(endpoint: str) -> dict[str, str]:
    return {
        "aws_endpoint_url": endpoint,
        "aws_allow_http": "true",
        "aws_region": "us-east-1",
        "aws_access_key_id": "made-up-key",
        "aws_secret_access_key": "made-up-secret",
    }


@contextmanager
def serving(root: Path, delay: float = 0.0) -> Iterator[ObjectServer]:
    """In a process of its own, since Polars holds the GIL during some of its requests."""
    command = [sys.executable, "-I", __file__, str(root), f"--delay={delay}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            yield ObjectServer(int(server.stdout.readline()))
        finally:
            server.kill()


class _Connection:
    """Answers one client's requests in turn."""

    def __init__(self, client: socket.socket, root: str, delay: float, log: list[Request]) -> None:
        self._client, self._root, self._delay, self._log = client, root, delay, log
        self._method, self._headers, self._arrived = "", dict[str, str](), 0.0

    def serve(self) -> None:
        self._client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._client, self._client.makefile("rb") as stream, suppress(ConnectionError):
            while line := stream.readline():
                self._arrived = time.monotonic()
                self._method, target, _ = line.decode().split()
                lines = iter(lambda: stream.readline().decode().strip(), "")
                fields = (each.partition(":") for each in lines)
                self._headers = {name.lower(): value.strip() for name, _, value in fields}
                stream.read(int(self._headers.get("content-length", 0)))
                self._answer(target)

    def _answer(self, target: str) -> None:
        if target == _LOG:
            taken = self._log[:]
            del self._log[: len(taken)]
            return self._send(HTTPStatus.OK, json.dumps(taken))
        time.sleep(self._delay)
        path, _, query = target.partition("?")
        bucket, _, key = unquote(path).lstrip("/").partition("/")
        options = dict(parse_qsl(query))
        if self._method not in ("GET", "HEAD") or ".." in f"{bucket}/{key}".split("/"):
            return self._refuse(HTTPStatus.FORBIDDEN, "AccessDenied")
        if self._method == "GET" and not key:
            return self._list(bucket, options)
        return self._get(f"{bucket}/{key}")

    def _get(self, path: str) -> None:
        name = os.path.join(self._root, path)
        if not os.path.isfile(name):
            self._note(self._method, path)
            return self._refuse(HTTPStatus.NOT_FOUND, "NoSuchKey")
        with open(name, "rb", buffering=0) as file:
            found = os.fstat(file.fileno())
            size, tag = found.st_size, _etag(found)
            headers = {"ETag": tag, "Last-Modified": formatdate(found.st_mtime, usegmt=True)}
            status, span = HTTPStatus.OK, range(size)
            if wanted := self._headers.get("range"):
                status, span = HTTPStatus.PARTIAL_CONTENT, _span(wanted, size)
                headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{size}"
            is_sent = self._method == "GET" and len(span) > 0
            self._note(self._method, path, span if is_sent else range(0))
            if self._headers.get("if-match", tag).strip('"') != tag.strip('"'):
                return self._refuse(HTTPStatus.PRECONDITION_FAILED, "PreconditionFailed")
            if wanted and not span:
                return self._refuse(HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE, "InvalidRange")
            self._begin(status, len(span), headers)
            if is_sent:
                self._client.sendfile(file, span.start, len(span))
        return None

    def _list(self, bucket: str, options: dict[str, str]) -> None:
        prefix, folder = options.get("prefix", ""), os.path.join(self._root, bucket)
        self._note("LIST", f"{bucket}/{prefix}")
        if not os.path.isdir(folder) or ".." in prefix.split("/"):
            return self._refuse(HTTPStatus.NOT_FOUND, "NoSuchBucket")
        keys = sorted(_keys(folder, prefix, is_deep="delimiter" not in options))
        first = bisect.bisect(
            keys, options.get("continuation-token", options.get("start-after", ""))
        )
        page = keys[first : first + min(int(options.get("max-keys", _PAGE)), _PAGE)]
        is_cut = first + len(page) < len(keys)
        parts = [f"<KeyCount>{len(page)}</KeyCount><IsTruncated>{json.dumps(is_cut)}</IsTruncated>"]
        if is_cut:
            parts.append(f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>")
        parts += sorted((_entry(folder, key) for key in page), key=lambda e: "<Contents>" not in e)
        return self._send(HTTPStatus.OK, f"<ListBucketResult>{''.join(parts)}</ListBucketResult>")

    def _note(self, kind: str, path: str, span: range = range(0)) -> None:
        key = self._headers.get("authorization", "").partition("Credential=")[2].partition("/")[0]
        self._log.append(Request(kind, path, span.start, len(span), key, self._arrived))

    def _refuse(self, status: HTTPStatus, code: str) -> None:
        self._send(status, f"<Error><Code>{code}</Code></Error>")

    def _send(self, status: HTTPStatus, text: str) -> None:
        self._begin(status, len(body := text.encode()), {})
        if self._method != "HEAD":
            self._client.sendall(body)

    def _begin(self, status: HTTPStatus, length: int, headers: dict[str, str]) -> None:
        lines = [f"HTTP/1.1 {status.value} {status.phrase}", f"Content-Length: {length}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        self._client.sendall("\r\n".join([*lines, "", ""]).encode())


def _span(header: str, size: int) -> range:
    first, _, last = header.removeprefix("bytes=").partition("-")
    if not first:
        return range(max(0, size - int(last)), size)
    return range(int(first), min(int(last) + 1, size) if last else size)


def _etag(found: os.stat_result) -> str:
    return f'"{found.st_ino:x}-{found.st_size:x}-{found.st_ctime_ns:x}"'


def _keys(bucket: str, prefix: str, *, is_deep: bool) -> Iterator[str]:
    """Those of folders end with a slash."""
    above = prefix[: prefix.rfind("/") + 1]
    with suppress(FileNotFoundError, NotADirectoryError):
        for entry in list(os.scandir(os.path.join(bucket, above))):
            key = above + entry.name + "/" * entry.is_dir()
            if key.startswith(prefix) and entry.is_dir() and is_deep:
                yield from _keys(bucket, key, is_deep=True)
            elif key.startswith(prefix):
                yield key


def _entry(bucket: str, key: str) -> str:
    if key.endswith("/"):
        return f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>"
    found = os.stat(os.path.join(bucket, key))
    modified = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(found.st_mtime))
    return (
        f"<Contents><Key>{escape(key)}</Key><LastModified>{modified}</LastModified>"
        f"<ETag>{_etag(found)}</ETag><Size>{found.st_size}</Size></Contents>"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("--delay", type=float, default=0.0, help="seconds added to each request")
    options = parser.parse_args()
    log: list[Request] = []

    def accept() -> None:
        while True:
            connection = _Connection(listener.accept()[0], options.root, options.delay, log)
            threading.Thread(target=connection.serve, daemon=True).start()

    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    threading.Thread(target=accept, daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    sys.stdin.read()  # So that it ends with whoever started it.


if __name__ == "__main__":
    main()
