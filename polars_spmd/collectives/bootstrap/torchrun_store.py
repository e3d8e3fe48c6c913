"""Opens the key-value store through which the ranks of `torchrun` meet, and picks their network.

torchrun's own store listens on every interface and asks for no password. So the ranks of a single
node use a file in a private folder instead.
"""

import hashlib
import importlib
import ipaddress
import os
import re
import shutil
import socket
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil

from polars_spmd.collectives.bootstrap.addresses import address_towards
from polars_spmd.collectives.bootstrap.launchers import Launch, first_count
from polars_spmd.common.errors import SPMDError

_INTERFACE = "GLOO_SOCKET_IFNAME"
# Seconds. torch needs a limit.
_LONGEST_WAIT = 30 * 24 * 3600.0

# A store that rank 0 hosts may be shared with the program's process group, and so has to stay.
_hosted: list[Any] = []


def is_one_node(launch: Launch) -> bool:
    return launch.local_size == launch.size


def own_address(launch: Launch) -> str:
    """The address on which this rank listens."""
    if is_one_node(launch):
        return "127.0.0.1"
    if interface := os.environ.get(_INTERFACE, "").partition(",")[0]:
        addresses = psutil.net_if_addrs().get(interface, [])
        for family in (socket.AF_INET, socket.AF_INET6):
            for each in addresses:
                if each.family == family and "%" not in each.address:
                    return str(each.address)
        raise SPMDError(f"{_INTERFACE} names {interface!r}, which has no address on this host")
    host, _ = _master()
    with suppress(ValueError):
        if ipaddress.ip_address("127.0.0.1" if host == "localhost" else host).is_loopback:
            return host
    return address_towards([host])


@contextmanager
def store_of(launch: Launch, timeout: float | None) -> Iterator[Any]:
    """A `torch.distributed.Store`. It may hold the keys of the ranks from before a restart."""
    try:
        distributed = importlib.import_module("torch.distributed")
    except ImportError as error:
        raise SPMDError(
            "this process was started by torchrun as one of several ranks, but cannot load torch "
            f"to join them. Install 'polars-spmd[torch]' ({error})"
        ) from error
    try:
        if is_one_node(launch):
            yield distributed.FileStore(str(_private_folder() / "store"))
        else:
            yield distributed.PrefixStore("polars_spmd", _tcp_store(distributed, launch, timeout))
    except distributed.DistError as error:
        cause = str(error).partition("\n")[0]
        raise SPMDError(
            f"rank {launch.rank} cannot use the store in which torchrun's ranks meet. Check that "
            f"rank 0 still runs, and creates an engine or calls world(): {cause}"
        ) from None


def remove_store(launch: Launch) -> None:
    """Once all ranks are connected."""
    if is_one_node(launch):
        shutil.rmtree(_private_folder(), ignore_errors=True)


def _tcp_store(distributed: Any, launch: Launch, timeout: float | None) -> Any:
    """As `init_process_group` finds it."""
    is_host = launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    store = distributed.TCPStore(
        *_master(),
        is_master=is_host,
        timeout=timedelta(seconds=min(timeout or _LONGEST_WAIT, _LONGEST_WAIT)),
        wait_for_workers=False,
        multi_tenant=True,
    )
    if is_host:
        _hosted.append(store)
    return store


def _master() -> tuple[str, int]:
    host, port = os.environ.get("MASTER_ADDR"), first_count(os.environ, "MASTER_PORT")
    if not host or port is None:
        raise SPMDError(
            "this process was started by torchrun, but lacks MASTER_ADDR or MASTER_PORT; "
            "leave those as torchrun has set them"
        )
    return host, port


def _private_folder() -> Path:
    """In torchrun's log folder for this attempt, if it has one: that is new for every job."""
    logs = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent
    name = f"polars-spmd-{os.getuid()}"
    if re.fullmatch(r"attempt_\d+", logs.name):
        folder = logs / name
    else:
        job = ascii([os.environ["TORCHELASTIC_RUN_ID"], _master(), _network_namespace()])
        digest = hashlib.sha256(job.encode()).hexdigest()[:16]
        folder = Path(tempfile.gettempdir(), f"{name}-{digest}")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError as error:
        raise SPMDError(
            f"torchrun's ranks meet in {folder}, which cannot be made: {error}"
        ) from None
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise SPMDError(
            f"torchrun's ranks meet in {folder}, but other users can reach that; "
            "give torchrun a --log-dir on a local disk"
        )
    return folder


def _network_namespace() -> int:
    """Jobs in two of them can have the same port."""
    with suppress(OSError):
        return os.stat("/proc/self/ns/net").st_ino
    return 0
