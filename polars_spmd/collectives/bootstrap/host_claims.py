"""Picks one of a host's ranks to print a message, where they have no connection to each other.

It imports only the standard library, since `rank_main.py` loads it by its path.
"""

import errno
import hashlib
import os
import socket
import sys

# Set by `polars-spmd run`, whose ranks each have a parent of their own.
LAUNCHER = "_POLARS_SPMD_LAUNCHER"
# Seconds that a failed rank stays, since its exit has the launcher kill those yet to print.
LINGER = 0.5


def claim(message: str) -> bool:
    """False if a living process of the same launcher has claimed `message` before.

    The lock is the name of an abstract socket, which leaves no file behind. Nothing listens on it.
    """
    if sys.platform != "linux":
        return True
    job = f"{os.getuid()} {os.environ.get(LAUNCHER) or os.getppid()} {message}"
    digest = hashlib.blake2b(job.encode(errors="backslashreplace"), digest_size=16).hexdigest()
    try:
        with socket.socket(socket.AF_UNIX) as lock:
            lock.bind(f"\0polars-spmd-{digest}")
            lock.detach()  # Held until the process ends.
    except OSError as error:
        return error.errno != errno.EADDRINUSE
    return True
