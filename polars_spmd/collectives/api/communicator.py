"""Defines `Communicator`, whose methods are the public collectives."""

import functools
import operator
import pickle
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import numpy.typing as npt
import polars as pl

from polars_spmd.collectives.algorithms.all_to_all import shuffle_rows
from polars_spmd.collectives.algorithms.gathers import gather_values
from polars_spmd.collectives.algorithms.reductions import reduce_scatter, reduce_to
from polars_spmd.collectives.algorithms.routes import Algorithm
from polars_spmd.collectives.algorithms.scatters import scatter_items
from polars_spmd.collectives.algorithms.torch_backend import TorchBackend, backend_of
from polars_spmd.collectives.api.fault_tolerance import PeerHealth, health_of, shrink
from polars_spmd.collectives.progress.endpoint import Endpoint
from polars_spmd.collectives.progress.operation import Operation
from polars_spmd.collectives.progress.receive import receive
from polars_spmd.collectives.protocol.channel import Channel
from polars_spmd.collectives.protocol.failure import INTERRUPTIONS, failure_of, rebuild
from polars_spmd.collectives.protocol.ids import IdPath, OpID, Signature, show
from polars_spmd.collectives.protocol.messages import Weight
from polars_spmd.collectives.serialization import wire
from polars_spmd.common.errors import CollectiveTimeoutError, ScopeError, SPMDError

T = TypeVar("T")
P = ParamSpec("P")

_CLOSED = failure_of(SPMDError, "the communicator was closed")


def _collective(
    method: Callable[Concatenate["Communicator", P], T],
) -> Callable[Concatenate["Communicator", P], T]:
    """Fails the call on all ranks if Python refuses its arguments before it can take its ID."""

    @functools.wraps(method)
    def call(self: "Communicator", /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return method(self, *args, **kwargs)
        except TypeError as error:
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                raise
            op_ids = (each for each in (*args, *kwargs.values()) if isinstance(each, OpID))
            with self._operation(method.__name__, next(op_ids, None)):
                raise

    return call


class Communicator:
    """A group of ranks, and the collectives among them. Get one from `world` or `run_threads`.

    Every rank must make the same collective calls, in the same order within each scope. A call
    returns on all ranks or raises on all ranks. Values may be DataFrames, arrays, or anything
    small that pickles.
    """

    def __init__(self, endpoint: Endpoint, timeout: float | None) -> None:
        self._endpoint = endpoint
        self._timeout = timeout

    @property
    def rank(self) -> int:
        return self._endpoint.rank

    @property
    def size(self) -> int:
        return self._endpoint.size

    def __repr__(self) -> str:
        return f"<Communicator {self._endpoint.name}, rank {self.rank} of {self.size}>"

    @_collective
    def barrier(self, *, op_id: OpID | None = None) -> None:
        """Wait until every rank has called this."""
        with self._operation("barrier", op_id) as operation:
            operation.start(Signature("barrier"))

    @_collective
    def allgather(
        self, x: T, *, algorithm: Algorithm | None = None, op_id: OpID | None = None
    ) -> list[T]:
        """Every rank's `x`, in rank order. `algorithm`, "ring" or "tree", is how arrays travel."""
        with self._operation("allgather", op_id) as operation:
            return gather_values(operation, "allgather", x, algorithm=algorithm)

    @_collective
    def gather(self, x: T, root: int = 0, *, op_id: OpID | None = None) -> list[T] | None:
        """Every rank's `x`, in rank order, on `root`; `None` on the other ranks."""
        with self._operation("gather", op_id) as operation:
            target = self._valid_rank(root, "root")
            values = gather_values(operation, f"gather(root={target})", x, target=target)
            return values if self.rank == target else None

    @_collective
    def broadcast(
        self, x: T, root: int = 0, *, algorithm: Algorithm | None = None, op_id: OpID | None = None
    ) -> T:
        """The `x` of `root`. What the other ranks pass at most chooses the GPU for an array."""
        with self._operation("broadcast", op_id) as operation:
            source = self._valid_rank(root, "root")
            kind = f"broadcast(root={source})"
            values = gather_values(operation, kind, x, source=source, algorithm=algorithm)
            return cast(T, values[source])

    @_collective
    def scatter(
        self,
        items: Sequence[Any] | npt.NDArray[Any] | None = None,
        root: int = 0,
        *,
        op_id: OpID | None = None,
    ) -> Any:
        """This rank's item of the `items` of `root`. What the other ranks pass is ignored.

        `items` has one item for each rank. An array is split along its first axis.
        """
        with self._operation("scatter", op_id) as operation:
            source = self._valid_rank(root, "root")
            return scatter_items(operation, f"scatter(root={source})", items, source=source)[source]

    @_collective
    def alltoall(
        self, items: Sequence[Any] | npt.NDArray[Any], *, op_id: OpID | None = None
    ) -> list[Any]:
        """Send `items[r]` to each rank `r`, and return what each sent to this one, in rank order.

        `items` has one item for each rank. An array is split along its first axis.
        """
        with self._operation("alltoall", op_id) as operation:
            return scatter_items(operation, "alltoall", items)

    @_collective
    def allreduce(
        self,
        a: T,
        op: str = "sum",
        *,
        algorithm: Algorithm | None = None,
        op_id: OpID | None = None,
    ) -> T:
        """The "sum", "prod", "min" or "max" of all ranks' `a`, element by element.

        The result is a new array of the kind, dtype and device of `a`, with the same bits on every
        rank. Python's numbers are combined by Python's arithmetic, so integers are exact.
        `algorithm` is "ring" or "tree", or `None` to choose by size and hosts.
        """
        with self._operation("allreduce", op_id) as operation:
            return cast(T, reduce_to(operation, a, op, None, algorithm))

    @_collective
    def reduce(
        self,
        a: T,
        op: str = "sum",
        root: int = 0,
        *,
        algorithm: Algorithm | None = None,
        op_id: OpID | None = None,
    ) -> T | None:
        """Like `allreduce` on `root`; `None` on the other ranks."""
        with self._operation("reduce", op_id) as operation:
            target = self._valid_rank(root, "root")
            return cast("T | None", reduce_to(operation, a, op, target, algorithm))

    @_collective
    def reducescatter(
        self,
        a: T,
        op: str = "sum",
        *,
        algorithm: Algorithm | None = None,
        op_id: OpID | None = None,
    ) -> T:
        """This rank's part of the reduced array: `numpy.array_split(whole, size)[rank]`."""
        with self._operation("reducescatter", op_id) as operation:
            return cast(T, reduce_scatter(operation, a, op, algorithm))

    @_collective
    def shuffle(
        self,
        df: pl.DataFrame,
        by: str | pl.Expr | Sequence[str | pl.Expr],
        *,
        op_id: OpID | None = None,
    ) -> pl.DataFrame:
        """This rank's rows, after all rows with equal keys have met on one rank.

        The rows come in the order of the ranks they were on, and keep their order from there.
        """
        with self._operation("shuffle", op_id) as operation:
            return shuffle_rows(operation, df, by)

    def send(self, x: object, dest: int) -> None:
        """Send `x` as it is now, without waiting for the matching `recv`."""
        endpoint = self._endpoint
        scope, peer = self._current_scope(), self._valid_rank(dest, "dest")
        if endpoint.channel.broken is not None:
            raise rebuild(endpoint.channel.broken)
        endpoint.progress.post(endpoint.channel.send, scope, peer, wire.encode_for_send(x))

    def recv(self, source: int) -> Any:
        """The oldest value that `source` sent to this rank in the current scope."""
        scope, peer = self._current_scope(), self._valid_rank(source, "source")
        return receive(self._endpoint, scope, peer, self._timeout)

    @_collective
    def split(
        self, color: int | None, key: int = 0, *, op_id: OpID | None = None
    ) -> "Communicator | None":
        """A communicator for each `color`, its ranks ordered by `key` and then by their rank here.

        A rank that passes `None` joins none, and gets `None`.
        """
        operation = self._operation("split", op_id)
        endpoint = derive(self._endpoint, operation, "split", color, key)
        return None if endpoint is None else self._child(endpoint)

    def health(self) -> list[PeerHealth]:
        """What this rank knows about each rank, in rank order. Local, and never waits.

        It also asks the ranks that have been quiet, so that the next call knows more.
        """
        return health_of(self._endpoint)

    def shrink(self) -> "Communicator":
        """A new communicator of the ranks that are not lost, in their order here. Not on MPI.

        All of them must call this, whatever each has seen so far. It takes no ID.
        """
        return self._child(shrink(self._endpoint, self._timeout))

    def close(self) -> None:
        """Wait until every rank has called this, then free the communicator.

        Work that is still pending then fails. Closing twice, or closing a communicator that has
        already lost a rank, does nothing.
        """
        close_after(self, lambda: None)

    def _operation(self, action: str, op_id: OpID | None) -> Operation:
        endpoint = self._endpoint
        try:
            return operation_at(self, endpoint.take(action, op_id))
        except (TypeError, ScopeError):
            # With no reserved ID to pass, the ranks that make this call rightly take the next one.
            if op_id is None or not endpoint.has_only_next_id():
                raise
            with operation_at(self, endpoint.take(action)):
                raise

    def _current_scope(self) -> IdPath:
        scope = self._endpoint.current().scope
        if scope.is_closed or self._endpoint.tree.root.is_closed:
            closed = f"scope {show(scope.path)}" if scope.path else "communicator"
            raise ScopeError(f"the {closed} is closed")
        return scope.path

    def _child(self, endpoint: Endpoint) -> "Communicator":
        return Communicator(endpoint.owned_like(self._endpoint), self._timeout)

    def _valid_rank(self, rank: int, argument: str) -> int:
        if not 0 <= operator.index(rank) < self.size:
            raise ValueError(f"{argument} must be a rank from 0 to {self.size - 1}, not {rank}")
        return operator.index(rank)


def close_after(comm: Communicator, wait: Callable[[], None]) -> bool:
    """Close `comm` once `wait` returns. The others hear at once that no more IDs will be taken.

    Returns whether all ranks have closed it now.
    """
    endpoint = comm._endpoint
    if not endpoint.begin_closing():
        return False
    # Not numbered in order: a rank that closes early must not pair with another's collective.
    operation = operation_at(comm, endpoint.tree.take(endpoint.tree.root, "close"))
    endpoint.leave_scope(endpoint.tree.root, None)
    try:
        wait()
        with operation:
            operation.start(Signature("close"))
    except BaseException as error:
        endpoint.abandon(error)
        if isinstance(error, (CollectiveTimeoutError, *INTERRUPTIONS)):
            raise
        return False
    endpoint.progress.post(endpoint.channel.dissolve, _CLOSED)
    return True


def use_torch_backend(comm: Communicator, backend: str, address: str) -> None:
    """Have "gloo" or "nccl" carry the array collectives of `comm` for tensors, until it ends.

    Collective, and no other collective of `comm` may run meanwhile. This rank listens on `address`.
    """
    with comm._operation("use_torch_backend", None) as operation:
        if backend_of(operation.channel) is not None:
            raise ValueError("this communicator already has a torch backend")
        TorchBackend(operation.channel, backend, address).connect(operation)


def endpoint_of(comm: Communicator) -> Endpoint:
    if not isinstance(comm, Communicator):
        raise TypeError(f"expected a Communicator (for queries, engine.comm), not {comm!r}")
    return comm._endpoint


def operation_at(comm: Communicator, key: IdPath) -> Operation:
    endpoint = comm._endpoint
    return Operation(endpoint.progress, endpoint.channel, key, comm._timeout)


def derive(
    parent: Endpoint,
    operation: Operation,
    kind: str,
    color: int | None = 0,
    key: int = 0,
    name: str | None = None,
) -> Endpoint | None:
    """Collectively make communicators out of the ranks of `parent`, one for each colour."""
    progress = parent.progress
    child = None
    try:
        with operation:
            own_color = None if color is None else operator.index(color)
            # Not brief: the end of the operation tells each rank that all others are attached.
            choice = wire.dumps((own_color, operator.index(key)))
            blobs = operation.start(Signature(kind), Weight.STREAMING, choice)
            choices = [pickle.loads(blob or b"") for blob in blobs]
            if own_color is None:
                return None
            ranks = sorted((k, rank) for rank, (c, k) in enumerate(choices) if c == own_color)
            members = [parent.channel.link.members[rank] for _, rank in ranks]
            full_name = name or f"{operation.id}:{own_color}"
            child = Endpoint(progress, Channel(progress.node, full_name, members))
            if parent.derived is not None:
                child.derived = parent.derived
                parent.derived.append(child)
            progress.post(progress.node.attach, child.channel)
            return child
    except BaseException as error:
        if child is not None:
            child.abandon(error)
        raise
