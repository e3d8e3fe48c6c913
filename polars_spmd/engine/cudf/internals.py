"""Holds all that depends on the internals of cudf-polars. `launch` checks the version first."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from itertools import islice, zip_longest
from typing import Any, NoReturn, TypeVar

import polars as pl
from cudf_polars.dsl.traversal import traversal
from cudf_polars.engine import core, spmd
from cudf_polars.engine.core import allgather_stats
from cudf_polars.engine.hardware_binding import HardwareBindingPolicy, bind_to_gpu
from cudf_polars.engine.options import StreamingOptions
from cudf_polars.streaming.actor_graph.collectives import common
from rapidsmpf.communicator.single import new_communicator as single_communicator
from rapidsmpf.communicator.ucxx import barrier, get_root_ucxx_address, new_communicator
from rapidsmpf.progress_thread import ProgressThread
from rapidsmpf.statistics import Statistics
from ucxx._lib.libucxx import UCXAddress

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.collectives.api.leases import lease_op_ids
from polars_spmd.collectives.bootstrap.launch import abandon
from polars_spmd.common import polars_compat
from polars_spmd.common.errors import CollectiveMismatchError, SPMDError
from polars_spmd.common.patches import Patch
from polars_spmd.engine.cudf import device
from polars_spmd.engine.cudf.outline import outline
from polars_spmd.engine.cudf.supervisor import CallSupervisor

T = TypeVar("T")

# The options that shape a query's plan, and with it the collectives that ranks expect.
_PLANNING_OPTIONS = (
    "broadcast_limit",
    "dynamic_planning",
    "fallback_mode",
    "join_filter_pushdown",
    "max_rows_per_partition",
    "raise_on_fail",
    "target_partition_size",
)

# Set only on the thread of one of our calls. cudf-polars reserves its IDs on the calling thread.
_LEASING_COMM: ContextVar[Communicator | None] = ContextVar("polars_spmd_lessor", default=None)


def read_options(options: dict[str, Any]) -> StreamingOptions:
    known = [field.name for field in dataclasses.fields(StreamingOptions)]
    if unknown := sorted(options.keys() - known):
        raise TypeError(
            f"cudf_engine has no option {unknown[0]!r}; it takes timeout, {', '.join(known)}"
        )
    # Otherwise every rank silently runs the whole of an untranslatable query on its CPU.
    return StreamingOptions(**{"raise_on_fail": True, **options})


def planning_options(options: StreamingOptions) -> dict[str, str]:
    given = options.to_dict()
    return {name: repr(given[name]) if name in given else "unset" for name in _PLANNING_OPTIONS}


def connect(comm: Communicator, options: Any) -> Any:
    """Collective. Gives a rapidsmpf communicator with the same ranks: its wheel has none for MPI.

    UCXX numbers ranks as they arrive at the root. So each rank passes the root's address on to
    the next only once it has its own number. The root answers them from inside the barrier.
    """
    progress = ProgressThread(Statistics.from_options(options))
    if comm.size == 1:
        return single_communicator(options=options, progress_thread=progress)
    address = comm.recv(comm.rank - 1) if comm.rank else None
    root = None if address is None else UCXAddress.create_from_buffer(address)
    connected = new_communicator(comm.size, None, root, options, progress)
    if connected.rank != comm.rank:
        raise SPMDError(f"UCXX gave rank {comm.rank} the number {connected.rank}")
    if comm.rank + 1 < comm.size:
        comm.send(address or get_root_ucxx_address(connected), comm.rank + 1)
    barrier(connected)
    return connected


class CudfEngine(spmd.SPMDEngine):  # type: ignore[misc]
    """cudf-polars' `SPMDEngine`, each of whose collective calls runs in a scope of ours."""

    def __init__(self, comm: Communicator, options: StreamingOptions) -> None:
        self._spmd_comm = comm
        self._supervisor = CallSupervisor(comm)
        self._is_closed = False
        engine_options = options.to_engine_options()
        rapidsmpf_options = core.resolve_rapidsmpf_options(options.to_rapidsmpf_options())
        # Before UCXX starts its threads and picks its network devices.
        bind_to_gpu(engine_options.get("hardware_binding", HardwareBindingPolicy()))

        def connect_on_device() -> Any:
            device.activate()
            return connect(comm, rapidsmpf_options)

        super().__init__(
            comm=self._supervisor.run("connecting UCXX", connect_on_device),
            rapidsmpf_options=rapidsmpf_options,
            executor_options=options.to_executor_options(),
            engine_options=engine_options,
        )

    @property
    def spmd_comm(self) -> Communicator:
        """The communicator for this engine's scopes and leases. `comm` is rapidsmpf's."""
        return self._spmd_comm

    @property
    def size(self) -> int:
        return self._spmd_comm.size

    def collect(
        self, lf: pl.LazyFrame, *, optimizations: Any, background: bool = False, **options: Any
    ) -> Any:
        if background:
            _refuse("collect(background=True)")
        collect = partial(super().collect, lf, optimizations=optimizations, **options)
        # Polars' own eager operations stay on this rank's CPU, as with any `GPUEngine`.
        if polars_compat.is_eager(optimizations):
            return collect()
        return self._call("collect", collect)

    def collect_all(self, lfs: Iterable[pl.LazyFrame], *, optimizations: Any) -> list[Any]:
        return [self.collect(lf, optimizations=optimizations) for lf in lfs]

    def collect_async(self, *args: Any, **options: Any) -> NoReturn:
        _refuse("collect_async")

    def collect_all_async(self, *args: Any, **options: Any) -> NoReturn:
        _refuse("collect_all_async")

    def collect_batches(self, *args: Any, **options: Any) -> NoReturn:
        _refuse("collect_batches")

    def execute(self, lf: pl.LazyFrame, *, optimizations: Any = None) -> Any:
        if optimizations is not None:
            _refuse("lf.execute(engine=engine)", "call engine.execute(lf)")
        return self._call("execute", partial(super().execute, lf))

    def gather_cluster_info(self) -> Any:
        return self._call("gather_cluster_info", super().gather_cluster_info)

    def gather_statistics(self, *, clear: bool = False) -> Any:
        return self._call("gather_statistics", partial(super().gather_statistics, clear=clear))

    def gather_io_summary(self, *, clear: bool = False) -> Any:
        return self._call("gather_io_summary", partial(super().gather_io_summary, clear=clear))

    def close(self) -> None:
        """Wait until every rank has called this, then shut down. Call it on the creating thread."""
        self._is_closed = True
        try:
            self._spmd_comm.close()
        finally:
            # Shutting down waits for the engine's threads.
            if not self._supervisor.is_stuck():
                super().shutdown()

    shutdown = close

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None:
            abandon(self._spmd_comm, error)
        self.close()

    def _call(self, kind: str, call: Callable[[], T]) -> T:
        if self._is_closed:
            raise SPMDError("the engine is closed")

        def work() -> T:
            device.activate()
            with leased_ids(self._spmd_comm):
                return call()

        return self._supervisor.run(kind, work)


def _refuse(call: str, remedy: str = "use collect, on a thread if need be") -> NoReturn:
    raise NotImplementedError(f"cudf-polars cannot run {call} across GPUs; {remedy}")


@contextmanager
def leased_ids(comm: Communicator) -> Iterator[None]:
    """Have cudf-polars take this thread's IDs from leases in the current scope of `comm`."""
    with ExitStack() as stack:
        stack.callback(_LEASING_COMM.reset, _LEASING_COMM.set(comm))
        for patch in _PATCHES:
            stack.enter_context(patch)
        yield


@contextmanager
def _reserve_for_plan(ir: Any, config_options: Any = None) -> Iterator[dict[Any, list[int]]]:
    comm = _LEASING_COMM.get()
    with common.ReserveOpIDs(ir, config_options) as own_ids:
        if comm is None:
            yield own_ids
            return
    # Only the IDs are replaced: cudf-polars still says which nodes need how many.
    needs = {node: len(ids) for node, ids in own_ids.items()}
    steps = [f"{type(node).__name__} ({count})" for node, count in needs.items()]
    _compare(comm, "collective steps, with the IDs for each", [", ".join(steps) or "none"])
    total = sum(needs.values())
    with lease_op_ids(comm, total) if total else nullcontext(range(0)) as leased:
        unused = iter(leased)
        yield {node: list(islice(unused, count)) for node, count in needs.items()}


@contextmanager
def _reserve_one() -> Iterator[int]:
    if (comm := _LEASING_COMM.get()) is None:
        with common.reserve_op_id() as op_id:
            yield op_id
    else:
        with lease_op_ids(comm, 1) as leased:
            yield leased[0]


def _allgather_statistics(rapidsmpf_comm: Any, buffers: Any, ir: Any, *rest: Any) -> Any:
    """cudf-polars applies rank 0's statistics by position, and fails obscurely if those differ."""
    if (comm := _LEASING_COMM.get()) is not None:
        sources = [str(index) for index, node in enumerate(traversal([ir])) if not node.children]
        _compare(comm, "sources, by their place among the steps", [", ".join(sources) or "none"])
        _compare(comm, "first step that differs", outline(ir))
    return allgather_stats(rapidsmpf_comm, buffers, ir, *rest)


def _compare(comm: Communicator, aspect: str, lines: list[str]) -> None:
    by_rank = comm.allgather(lines)
    for rank, others in enumerate(by_rank):
        for first, other in zip_longest(by_rank[0], others, fillvalue="none"):
            if first != other:
                raise CollectiveMismatchError(
                    f"the ranks run different queries. Their {aspect}:\n"
                    f"  rank 0: {first}\n  rank {rank}: {other}"
                )


_PATCHES = (
    Patch(core, "ReserveOpIDs", _reserve_for_plan),
    Patch(core, "allgather_stats", _allgather_statistics),
    Patch(core, "reserve_op_id", _reserve_one),
    Patch(spmd, "reserve_op_id", _reserve_one),
)
