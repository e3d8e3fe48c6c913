"""Lets a communicator hand its tensors to a `torch.distributed` process group of its own.

Such a group matches calls by their order alone. So ranks first agree on an operation as always, and
one thread on each makes the calls, in the order in which rank 0 started the operations.
"""

import pickle
import threading
from collections import deque
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from polars_spmd.collectives.algorithms import places
from polars_spmd.collectives.algorithms.torch_group import TorchGroup
from polars_spmd.collectives.progress.operation import Operation
from polars_spmd.collectives.protocol.channel import Channel
from polars_spmd.collectives.protocol.ids import Signature
from polars_spmd.collectives.protocol.messages import Weight
from polars_spmd.collectives.serialization import packing
from polars_spmd.collectives.serialization.packing import ArraySpec
from polars_spmd.common.at_exit import after_exit_handlers
from polars_spmd.common.errors import SPMDError

# Seconds: between looks at whether the communicator has ended; that the protocol gets to name a
# lost rank before torch's own error is raised; and that the group gets to close at exit.
_IDLE_CHECK = 0.05
_LOSS_GRACE = 1.0
_EXIT_GRACE = 2.0
# Those that gloo and NCCL both reduce as NumPy would.
_REDUCIBLE = {"uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}

_backends: dict[Channel, "TorchBackend"] = {}
# Also those that have stopped, and whose threads are still closing their groups.
_running: WeakSet["TorchBackend"] = WeakSet()


def backend_of(channel: Channel) -> "TorchBackend | None":
    return _backends.get(channel)


class BackendCall:
    """A call that the backend's thread makes for an operation, and its result."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self.job: Callable[[], Any] | None = None
        self._results: list[Any] = []

    def result(self) -> Any:
        """`None` if the operation, which must have started, gave the backend nothing to do."""
        if self.job is None:
            return None
        self.operation.wait(lambda: bool(self._results))
        return self._results[0]

    def fulfil(self, result: Any) -> None:
        with self.operation.changed:
            self._results.append(result)
            self.operation.changed.notify_all()


class TorchBackend:
    """Makes torch's calls on a thread of its own, so that a failure always reaches callers."""

    def __init__(self, channel: Channel, name: str, address: str) -> None:
        self._channel = channel
        self._name = name
        self._is_stopped = False
        link = channel.link
        self._group = TorchGroup(name, address, link.rank, link.size, self._has_ended)
        self._calls: deque[BackendCall] = deque()
        self._queued = threading.Semaphore(0)
        self._fault: str | None = None
        self.thread = threading.Thread(target=self._serve, name=f"spmd-{name}", daemon=True)
        _backends[channel] = self
        _running.add(self)
        self.thread.start()

    def connect(self, operation: Operation) -> None:
        operation.call_on_failure(self.stop)
        call = self._on_start(
            operation, lambda said: lambda: self._group.connect(*pickle.loads(said[0]))
        )
        signature = Signature(f"use_torch_backend({self._name})")
        own = pickle.dumps(self._group.store_address)
        places.start(operation, signature, Weight.STREAMING, own)
        call.result()

    def stop(self) -> None:
        self._is_stopped = True
        self._queued.release()
        if _backends.get(self._channel) is self:
            _backends.pop(self._channel, None)

    def can_carry(self, x: Any, spec: ArraySpec) -> bool:
        return spec.library == "torch" and spec.nbytes > 0 and x.device == self._group.device

    def can_reduce(self, x: Any, spec: ArraySpec, op: str) -> bool:
        if not self.can_carry(x, spec) or spec.dtype not in _REDUCIBLE:
            return False
        # Gloo's `min` and `max` keep or drop a NaN depending on the rank that has it.
        return op in ("sum", "prod") or not x.isnan().any()

    def reduce(
        self, operation: Operation, x: Any, op: str, blocks: dict[int | None, range]
    ) -> BackendCall:
        """Call before entering. If all ranks do, the result is the bytes of `x`, reduced."""
        tensor = self.snapshot(x).view(x.dtype)

        def job() -> Any:
            for owner, span in blocks.items():
                part = tensor[span.start // x.itemsize : span.stop // x.itemsize]
                if len(part):
                    self._group.reduce(part, op, owner)
            return packing.tensor_bytes(tensor)

        return self._on_start(operation, lambda said: job if len(set(said)) == 1 else None)

    def gather(
        self,
        operation: Operation,
        own: Any,
        root: int | None,
        sizes_from: Callable[[list[bytes]], list[int]],
    ) -> BackendCall:
        """Call before entering. The result is each rank's bytes, on `root` or else on all ranks."""

        def job_for(said: list[bytes]) -> Callable[[], Any] | None:
            sizes = sizes_from(said)
            return (lambda: self._group.gather(own, sizes, root)) if any(sizes) else None

        return self._on_start(operation, job_for)

    def snapshot(self, x: Any) -> Any:
        """The bytes of `x`. A copy, since a caller that fails may leave before torch is done."""
        copy = x.detach().clone(memory_format=packing.import_torch().contiguous_format)
        self._group.synchronize()
        return packing.tensor_bytes(copy)

    def _on_start(
        self, operation: Operation, job_for: Callable[[list[bytes]], Callable[[], Any] | None]
    ) -> BackendCall:
        """The job runs even if the operation has failed here: other ranks may be in the call."""
        call = BackendCall(operation)

        def queue(payloads: list[bytes | None]) -> None:
            call.job = job_for(places.bodies_of(payloads))
            if call.job is not None:
                self._calls.append(call)
                self._queued.release()

        operation.before_start = queue
        return call

    def _has_ended(self) -> bool:
        return self._is_stopped or self._channel.broken is not None

    def _serve(self) -> None:
        while not self._has_ended():
            if self._queued.acquire(timeout=_IDLE_CHECK) and self._calls:
                self._work(self._calls.popleft())
        self.stop()
        self._calls.clear()
        self._group.close()

    def _work(self, call: BackendCall) -> None:
        operation = call.operation
        if self._fault is None:
            try:
                assert call.job is not None
                call.fulfil(call.job())
                return
            except Exception as error:
                self._fault = f"{type(error).__name__}: {error}"
            with operation.changed:
                operation.changed.wait_for(lambda: operation.is_aborted, _LOSS_GRACE)
        # The ranks' calls are now out of step for good.
        operation.fail(
            SPMDError(f"the {self._name} backend has failed; create the group anew ({self._fault})")
        )
        # That ends the calls in which other ranks wait for this one.
        self._group.close()


@after_exit_handlers
def _close_all() -> None:
    """A thread that returns from torch while the interpreter shuts down aborts the process."""
    for backend in list(_running):
        backend.stop()
        backend.thread.join(_EXIT_GRACE)
