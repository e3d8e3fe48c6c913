"""Waits for the uploads of a sink that has failed, since Polars cannot tell when they end."""

import time
from contextlib import suppress
from typing import NamedTuple

from polars_spmd.streaming.storage.objects import ObjectStore

# Seconds that a failed query's uploads get to stop.
GRACE = 10.0
# After so many seconds without a new object, they are taken to have.
_QUIET = 2.0


class Uploads(NamedTuple):
    """Those to one prefix."""

    store: ObjectStore
    prefix: str

    def wait(self) -> None:
        deadline = time.monotonic() + GRACE
        with suppress(OSError):
            before, now = None, self.store.list_all(self.prefix).keys()
            while now != before and time.monotonic() < deadline:
                time.sleep(_QUIET)
                before, now = now, self.store.list_all(self.prefix).keys()
