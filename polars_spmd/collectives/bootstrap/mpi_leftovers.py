"""Removes the files that MPI libraries leave on a host when their job is killed. Needs no MPI.

A job holds each of these files open or mapped from its creation on. Linux grants a write lease only
on a file that no other process holds, in whatever namespace, so that proves that the job is over.
"""

import contextlib
import fcntl
import glob
import os
import re
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

_SHARED_MEMORY = Path("/dev/shm")
_MPICH_SEGMENT = r"mpich_(?:shm|vci)_[0-9a-f]+_\d+"
# MPICH's, Open MPI's, and those of UCX, which have a name only while MPI starts.
_SEGMENT = re.compile(
    rf"{_MPICH_SEGMENT}|sm_segment\..+\.\d+\.[0-9a-f]+\.\d+|ucx_shm_posix_[0-9a-f]+"
)
_OPEN_MPI_SESSION = re.compile(r"ompi\.\d+")
# Seconds after which an empty file is no longer in the midst of the `open` that creates it.
_CREATION = 60.0


def unlink_own_segments() -> None:
    """MPICH's then go with the last rank, however it ends. Every rank must have initialised MPI.

    Open MPI's have to stay, as it complains when it does not find them at the end.
    """
    with contextlib.suppress(OSError):
        maps = Path("/proc/self/maps").read_text(errors="replace")
        for name in re.findall(rf" {_SHARED_MEMORY}/({_MPICH_SEGMENT})$", maps, re.MULTILINE):
            (_SHARED_MEMORY / name).unlink(missing_ok=True)


def remove_leftovers() -> None:
    """Those of this user's dead jobs."""
    for path in _entries(_SHARED_MEMORY, _SEGMENT):
        with contextlib.suppress(OSError):
            if _is_abandoned(path):
                path.unlink()
    temporary = next(filter(None, map(os.environ.get, ("TMPDIR", "TEMP", "TMP"))), "/tmp")
    host = socket.gethostname()
    for folder in _entries(Path(temporary), _OPEN_MPI_SESSION):
        # A lease says nothing about other hosts, which may share the folder.
        contacts = (f"pmix.{name}.tool{folder.suffix}" for name in (host, host.partition(".")[0]))
        with contextlib.suppress(OSError):
            is_local = any((folder / name).exists() for name in contacts)
            if is_local and _is_abandoned(folder / "hwloc.sm"):
                shutil.rmtree(folder)


def _entries(folder: Path, name: re.Pattern[str]) -> list[Path]:
    return [folder / each for each in glob.glob("*", root_dir=folder) if name.fullmatch(each)]


def _is_abandoned(path: Path) -> bool:
    """Raises `OSError` where there is no telling."""
    if sys.platform != "linux":
        return False
    status = path.lstat()
    is_new = status.st_size == 0 and time.time() - status.st_mtime < _CREATION
    if status.st_uid != os.geteuid() or is_new:
        return False
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        # Whoever opens the file meanwhile would otherwise end this process with SIGIO.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except BlockingIOError:
        return False
    finally:
        os.close(descriptor)
    return True
