"""Tells whether a file on a web server has changed. Nothing is written or listed there."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import obstore
from obstore.exceptions import BaseError

from polars_spmd.streaming.storage.credentials import CloudOptions
from polars_spmd.streaming.storage.objects import in_parallel
from polars_spmd.streaming.storage.store import Stamp

_RETRY = {"max_retries": 2, "retry_timeout": timedelta(seconds=5)}


@dataclass(frozen=True, eq=False)
class WebServers:
    """Gives the sizes and ETags of files on HTTP servers. Its paths are URLs."""

    options: CloudOptions

    def url(self, path: str) -> str:
        return path

    def stamps(self, paths: Collection[str]) -> dict[str, Stamp]:
        return {url: stamp for url, stamp in in_parallel(self._stamp, paths) if stamp}

    def _stamp(self, url: str) -> tuple[str, Stamp | None]:
        with suppress(BaseError, OSError, ValueError):  # Polars reports what stops a read.
            client = {"allow_http": "true", "default_headers": self.options.headers}
            arguments: dict[str, Any] = {"client_options": client, "retry_config": _RETRY}
            meta = obstore.head(obstore.store.HTTPStore.from_url(url, **arguments), "")
            return url, Stamp(meta["size"], meta["e_tag"] or str(meta["last_modified"]))
        return url, None
