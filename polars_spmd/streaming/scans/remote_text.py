"""Presents a text file in object storage as bytes, of which it holds only a few pages."""

import threading
from collections import OrderedDict
from concurrent.futures import Future
from functools import partial

from polars_spmd.streaming.scans.files import File
from polars_spmd.streaming.storage.objects import in_background

# A page is this share of the object, so that a look at its header or at a cut fetches little.
_PAGE_SHARE = 1 / 256
_SMALLEST_PAGE = 1 << 16
_LARGEST_PAGE = 1 << 21
# Room for the largest block that is parsed at once, and for what is fetched ahead of it.
_HELD_BYTES = 48 << 20
_AHEAD_BYTES = 32 << 20
_REQUESTS_AT_ONCE = 16


class RemoteText:
    """Has the part of `bytes` that finding records needs. Each page is one ranged request."""

    def __init__(self, file: File) -> None:
        self._file, self._size = file, file.size or 0
        self._page = min(max(int(self._size * _PAGE_SHARE), _SMALLEST_PAGE), _LARGEST_PAGE)
        self._lock = threading.Lock()
        # By number, the one that was last wanted at the end.
        self._pages: OrderedDict[int, Future[bytes]] = OrderedDict()

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(self._size)
        parts = []
        for number in self._numbers(start, stop):
            first = number * self._page
            self.prefetch(max(first, start), stop)
            parts.append(memoryview(self._read(number))[max(start - first, 0) : stop - first])
        return b"".join(parts)

    def find(self, byte: bytes, start: int, stop: int | None = None) -> int:
        """For a single byte. Without `stop` it is expected nearby, so nothing is fetched ahead."""
        end = self._size if stop is None else min(stop, self._size)
        for number in self._numbers(start, end):
            first = number * self._page
            if stop is not None:
                self.prefetch(first, end)
            if (found := self._read(number).find(byte, max(start - first, 0), end - first)) >= 0:
                return first + found
        return -1

    def prefetch(self, start: int, stop: int) -> None:
        """Begin to fetch the front of these bytes, which will be read in order."""
        with self._lock:
            under_way = sum(not page.done() for page in self._pages.values())
            for number in self._numbers(start, min(stop, start + _AHEAD_BYTES, self._size)):
                under_way += number not in self._pages
                if under_way > _REQUESTS_AT_ONCE:
                    return
                self._wanted(number)

    def release(self) -> None:
        with self._lock:
            self._pages.clear()

    def _numbers(self, start: int, stop: int) -> range:
        return range(start // self._page, -(-stop // self._page) if start < stop else 0)

    def _read(self, number: int) -> bytes:
        with self._lock:
            page = self._wanted(number)
        return page.result()

    def _wanted(self, number: int) -> Future[bytes]:
        if number not in self._pages:
            start, stop = number * self._page, min((number + 1) * self._page, self._size)
            self._pages[number] = in_background(partial(self._file.fetch, start, stop))
            if len(self._pages) * self._page > _HELD_BYTES:
                self._pages.popitem(last=False)
        self._pages.move_to_end(number)
        return self._pages[number]
