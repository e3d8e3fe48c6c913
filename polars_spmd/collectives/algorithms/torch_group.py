"""Wraps a `torch.distributed` process group that is not registered, so nobody else sees it."""

import contextlib
import importlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

from polars_spmd.collectives.serialization.packing import import_torch
from polars_spmd.common.errors import SPMDError

# All ranks are there by the time of any call, so these limit only a network that drops packets.
_CONNECT_TIMEOUT = timedelta(seconds=60)
_CALL_TIMEOUT = timedelta(minutes=30)
_MAX_PAUSE = 0.002
_OPS = {"sum": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}
# By default, torch's watchdog thread ends the process at an NCCL error. With these there is no
# watchdog, and `wait` raises the error. A group reads them once, when it is created.
_WITHOUT_WATCHDOG = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
_ENVIRONMENT_IN_USE = threading.Lock()


class TorchGroup:
    """A gloo or NCCL group. Creating it is local, and checks all it can before `connect`."""

    def __init__(
        self, name: str, address: str, rank: int, size: int, has_ended: Callable[[], bool]
    ) -> None:
        if name not in ("gloo", "nccl"):
            raise ValueError(f"a torch backend is 'gloo' or 'nccl', not {name!r}")
        self._torch = torch = import_torch()
        self._dist: Any = importlib.import_module("torch.distributed")
        dist = self._dist
        if not dist.is_available() or not getattr(dist, f"is_{name}_available")():
            raise SPMDError(f"torch {torch.__version__} lacks {name}; install a build that has it")
        self._rank, self._size, self._has_ended = rank, size, has_ended
        self._store: Any = None
        self._group: Any = None
        self._timeout = _CONNECT_TIMEOUT
        try:
            family, *_, place = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
            listener = socket.create_server(place, family=family)
        except OSError as error:
            raise SPMDError(f"{name} cannot listen on the address {address!r}: {error}") from error
        with listener:
            self.store_address: tuple[str, int] = listener.getsockname()[:2]
            if name == "gloo":
                self.device = torch.device("cpu")
                self._type = dist.ProcessGroupGloo
                self._options = self._type._Options()
                self._options._devices = [self._type.create_device(hostname=address)]
            elif torch.cuda.is_available():
                self.device = torch.device("cuda", torch.cuda.current_device())
                self._type = dist.ProcessGroupNCCL
                self._options = self._type.Options()
            else:
                raise SPMDError("nccl needs a GPU, and torch sees none here; use gloo")
            if rank == 0:
                # Left to itself, the store would listen on every interface.
                self._store = dist.TCPStore(
                    *self.store_address,
                    is_master=True,
                    timeout=_CONNECT_TIMEOUT,
                    wait_for_workers=False,
                    master_listen_fd=listener.detach(),
                )

    def connect(self, host: str, port: int) -> None:
        """Collective. `host` and `port` are rank 0's `store_address`."""
        if self.device.type == "cuda":
            self._torch.cuda.set_device(self.device)
        if self._store is None:
            self._store = self._dist.TCPStore(host, port, timeout=_CONNECT_TIMEOUT)
        self._options._timeout = _CONNECT_TIMEOUT
        with _without_watchdog() if self.device.type == "cuda" else contextlib.nullcontext():
            self._group = self._type(self._store, self._rank, self._size, self._options)
        # NCCL connects at its first call.
        self.reduce(self._torch.zeros(1, device=self.device), "sum", None)
        self._group._set_default_timeout(_CALL_TIMEOUT)
        self._timeout = _CALL_TIMEOUT

    def reduce(self, tensor: Any, op: str, root: int | None) -> None:
        """In place, on `root` or else on all ranks."""
        how = getattr(self._dist.ReduceOp, _OPS[op])
        if root is None:
            self._complete(self._group.allreduce([tensor], how))
        else:
            self._complete(self._group.reduce(tensor, root, how))

    def gather(self, own: Any, sizes: Sequence[int], root: int | None) -> dict[int, Any]:
        """The bytes of each rank whose size is not zero, on `root` or else on all ranks."""
        sources = [rank for rank, size in enumerate(sizes) if size]
        if root is None:
            parts = {
                rank: own if rank == self._rank else self._empty(sizes[rank]) for rank in sources
            }
            for rank, part in parts.items():
                self._complete(self._group.broadcast(part, rank))
            return parts
        # The group's own gather wants equal sizes.
        sent = [sizes[self._rank] * (rank == root) for rank in range(self._size)]
        wanted = [size * (self._rank == root) for size in sizes]
        joined = self._empty(sum(wanted))
        own = own if sizes[self._rank] else self._empty(0)
        self._complete(self._group.alltoall_base(joined, own, wanted, sent))
        pieces = joined.split(wanted)
        return {rank: pieces[rank].clone() for rank in sources if self._rank == root}

    def synchronize(self) -> None:
        """Tensors change threads, and each thread has its own CUDA stream."""
        if self.device.type == "cuda":
            self._torch.cuda.current_stream(self.device).synchronize()

    def close(self) -> None:
        if self._group is not None:
            with contextlib.suppress(Exception):
                self._group.abort()
        self._group = self._options = self._store = None

    def _empty(self, size: int) -> Any:
        return self._torch.empty(size, dtype=self._torch.uint8, device=self.device)

    def _complete(self, work: Any) -> None:
        # Polled, since `wait` cannot be interrupted, and on a GPU does not wait at all.
        started = time.monotonic()
        while not work.is_completed():
            if self._has_ended():
                raise SPMDError("the communicator has ended")
            waited = time.monotonic() - started
            if waited > self._timeout.total_seconds():
                raise TimeoutError(f"a call has not completed after {waited:.0f} s")
            time.sleep(min(_MAX_PAUSE, waited / 16))
        work.wait()
        self.synchronize()


@contextlib.contextmanager
def _without_watchdog() -> Iterator[None]:
    """The program's own groups, created before or after, keep its settings."""
    with _ENVIRONMENT_IN_USE:
        before = {name: os.environ[name] for name in _WITHOUT_WATCHDOG if name in os.environ}
        os.environ.update(_WITHOUT_WATCHDOG)
        try:
            yield
        finally:
            for name in _WITHOUT_WATCHDOG:
                del os.environ[name]
            os.environ.update(before)
