"""Runs a user's generator on one thread, whichever threads ask for its batches."""

import queue
import threading
from collections.abc import Generator
from contextlib import closing

import polars as pl


class LoaderThread(threading.Thread):
    """Works for one of Polars' threads, so a `collect()` on it is no query of all ranks."""


def on_one_thread(batches: Generator[pl.DataFrame]) -> Generator[pl.DataFrame]:
    """Polars resumes a source on any thread, which a connection such as SQLite's refuses."""
    requests = queue.SimpleQueue[bool]()
    replies = queue.SimpleQueue[pl.DataFrame | BaseException | None]()

    def serve() -> None:
        with closing(batches):
            while requests.get():
                try:
                    replies.put(next(batches, None))
                except BaseException as error:
                    replies.put(error)

    LoaderThread(target=serve, name="spmd-from-map", daemon=True).start()
    try:
        while True:
            requests.put(True)
            if (reply := replies.get()) is None:
                return
            if isinstance(reply, BaseException):
                raise reply
            yield reply
    finally:
        requests.put(False)
