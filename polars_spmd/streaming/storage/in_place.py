"""Overwrites a file that cannot be renamed over, such as one with a second hard link.

Each call takes its bytes or its path from the holder's work folder, so that it can be fenced.
"""

import errno
import os
import shutil
from contextlib import suppress

from polars_spmd.streaming.storage.journal import UNREADABLE
from polars_spmd.streaming.storage.local import os_error, sync, write_file
from polars_spmd.streaming.storage.permissions import copy_access

_CHUNK = 1 << 24


def overwrite(source: str, link: str) -> None:
    """Copy `source` to where the symbolic `link` leads. Until that is done, no reader parses it."""
    head, size = len(UNREADABLE), os.stat(source).st_size
    write_file(unreadable := f"{link}.head", UNREADABLE)
    descriptor = os.open(link, os.O_WRONLY)
    try:
        _copy(unreadable, descriptor, 0, head)
        os.truncate(link, head)
        os.fsync(descriptor)
        _copy(source, descriptor, head, size)
        os.truncate(link, size)
        os.fsync(descriptor)
        _copy(source, descriptor, 0, min(head, size))
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_being_overwritten(path: str) -> bool:
    with open(path, "rb") as file:
        return UNREADABLE.startswith(file.read(len(UNREADABLE)))


def revoke(source: str) -> None:
    """Leave a paused holder, which may have `source` open, with nothing to copy."""
    with suppress(FileNotFoundError, PermissionError), open(source, "r+b") as theirs:
        private_copy(source, fresh := f"{source}.partial")
        os.rename(fresh, source)
        sync([os.path.dirname(source)])
        theirs.truncate(0)


def private_copy(source: str, path: str) -> None:
    """Durable, and never more readable than `source`."""
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    shutil.copyfile(source, path)
    copy_access(source, path)
    sync([path])


def _copy(source: str, descriptor: int, start: int, stop: int) -> None:
    os.lseek(descriptor, start, os.SEEK_SET)
    with open(source, "rb") as file:
        while start < stop:
            sent = os.sendfile(descriptor, file.fileno(), start, min(_CHUNK, stop - start))
            if not sent:
                raise os_error(errno.ENOENT, source)
            start += sent
