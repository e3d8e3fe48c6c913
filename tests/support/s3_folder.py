"""Folders as the buckets of a read-only S3 server, which is quick and counts requests."""

import uuid
from collections import Counter
from contextlib import ExitStack

from benchmarks.object_server import serving


class FolderBuckets(ExitStack):
    def __init__(self, root):
        super().__init__()
        self.root, self.server = root, self.enter_context(serving(root))

    def new_bucket(self, name=None):
        return FolderBucket(self, name or uuid.uuid4().hex)


class FolderBucket:
    def __init__(self, buckets, name):
        self._server, self.name = buckets.server, name
        self.folder, self.url = buckets.root / name, f"s3://{name}"
        self.folder.mkdir()
        self.storage_options = buckets.server.storage_options

    def path(self, key):
        """Where to write an object."""
        (path := self.folder / key).parent.mkdir(parents=True, exist_ok=True)
        return path

    def scan(self, scan, key, **options):
        return scan(f"{self.url}/{key}", **{"storage_options": self.storage_options} | options)

    def take_requests(self):
        """Those since the last call."""
        return [each for each in self._server.take_requests() if each.path.startswith(self.name)]

    def count_requests(self):
        return Counter(each.kind for each in self.take_requests())
