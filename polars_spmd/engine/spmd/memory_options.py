"""Checks `memory_limit` and `spill_dir`, which may differ by rank, and makes the memory pool."""

import os
import socket
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from polars_spmd.collectives.bootstrap.rank_process import ranks_on_this_host
from polars_spmd.engine.base.query_options import valid_memory_limit
from polars_spmd.engine.host.capacity import usable_bytes
from polars_spmd.engine.host.resources import divide_memory
from polars_spmd.streaming.memory.pool import MemoryPool
from polars_spmd.streaming.memory.workspace import SMALL_TABLE

# The rest is for what the memory pool does not see: Python, buffers, and the program's own data.
_DEFAULT_FRACTION = 0.6


@dataclass(frozen=True)
class MemoryOptions:
    """One rank's options and host memory. A mistake travels in them, so that all ranks raise it."""

    limit: int | None
    spill_dir: str
    host: str
    process: int
    host_bytes: int
    ranks_on_host: int
    mistake: tuple[type[Exception], str] | None


def read_options(memory_limit: object, spill_dir: object) -> MemoryOptions:
    mistake: tuple[type[Exception], str] | None = None
    try:
        limit = valid_memory_limit(memory_limit)
    except ValueError as error:
        limit, mistake = None, (ValueError, str(error))
    folder = ""
    if spill_dir is None:
        folder = _temporary_folder()
    elif not isinstance(spill_dir, str | os.PathLike):
        mistake = TypeError, f"spill_dir must be the path of a folder, not {spill_dir!r}"
    elif "://" in (path := os.fsdecode(spill_dir)) or "\0" in path or not path:
        mistake = ValueError, f"spill_dir must be a folder in the file system, not {path!r}"
    else:
        folder = os.path.abspath(os.path.expanduser(path))
        if os.path.exists(folder) and not os.path.isdir(folder):
            mistake = ValueError, f"spill_dir must be a folder, but {folder} is a file"
    host, ranks = socket.gethostname(), ranks_on_this_host()
    return MemoryOptions(limit, folder, host, os.getpid(), usable_bytes(), ranks, mistake)


def agree_on_memory_pool(options: Sequence[MemoryOptions], rank: int) -> tuple[MemoryPool, int]:
    """This rank's memory pool, and the size of a table that every rank has room for."""
    for source, theirs in enumerate(options):
        if theirs.mistake is not None:
            kind, message = theirs.mistake
            raise kind(f"{message} (on rank {source})")
    # Where no launcher has said how many share the host, as on Ray.
    divide_memory(len({each.process for each in options if each.host == options[rank].host}))
    hosts = Counter(each.host for each in options)
    limits = [
        each.limit
        or int(each.host_bytes * _DEFAULT_FRACTION / max(each.ranks_on_host, hosts[each.host]))
        for each in options
    ]
    return MemoryPool(limits[rank], options[rank].spill_dir), int(min(limits) * SMALL_TABLE)


def drivers_memory_pool(memory_limit: object, spill_dir: object, ranks: int) -> MemoryPool:
    """For batches that wait on a driver. It goes by the workers' options, which they check."""
    own = read_options(memory_limit, spill_dir)
    is_here = os.path.isdir(own.spill_dir) or os.access(os.path.dirname(own.spill_dir), os.W_OK)
    limit = own.limit or int(own.host_bytes * _DEFAULT_FRACTION / ranks)
    return MemoryPool(limit, own.spill_dir if is_here else _temporary_folder())


def _temporary_folder() -> str:
    try:
        return tempfile.gettempdir()
    except OSError:  # None is writable, which matters only to a query that spills.
        return "/tmp"
