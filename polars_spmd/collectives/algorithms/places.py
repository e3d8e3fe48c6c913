"""Prefixes an entry payload with digests of the rank's host and floating-point arithmetic."""

import contextlib
import hashlib
import platform
import socket
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

_DIGEST_BYTES = 5


class RankLocations(NamedTuple):
    """All ranks' entry payloads, split into what the prefixes say and the bodies."""

    # For each rank, the number of its host. Hosts are numbered by their first ranks.
    hosts: tuple[int, ...]
    # Whether the same arithmetic gives the same bits on all ranks.
    is_alike: bool
    bodies: list[bytes]


def with_place(body: bytes) -> bytes:
    return b"".join((this_host(), this_arithmetic(), body))


def take_apart(payloads: Sequence[bytes | None]) -> RankLocations:
    blobs = [each or b"" for each in payloads]
    numbers: dict[bytes, int] = {}
    return RankLocations(
        tuple(numbers.setdefault(blob[:_DIGEST_BYTES], len(numbers)) for blob in blobs),
        len({blob[_DIGEST_BYTES : 2 * _DIGEST_BYTES] for blob in blobs}) == 1,
        [blob[2 * _DIGEST_BYTES :] for blob in blobs],
    )


@cache
def this_host() -> bytes:
    # Containers of one machine have different names, but one kernel.
    with contextlib.suppress(OSError):
        return _digest(Path("/proc/sys/kernel/random/boot_id").read_text())
    return _digest(socket.gethostname())


@cache
def this_arithmetic() -> bytes:
    """NumPy picks its loops by processor. They differ in NaNs, signed zeros and fused products."""
    core = sys.modules.get("numpy._core._multiarray_umath")
    core = core or sys.modules.get("numpy.core._multiarray_umath")
    features = getattr(core, "__cpu_features__", None) or this_host()
    return _digest(f"{np.__version__} {platform.machine()} {features!r}")


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=_DIGEST_BYTES).digest()
