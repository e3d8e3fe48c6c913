"""Everything that depends on the internals of cudf-polars. `launch` checks the version first."""

import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from itertools import islice, zip_longest
from types import TracebackType
from typing import Any, NoReturn, TypeVar

import polars as pl
from cudf_polars.dsl.traversal import traversal
from cudf_polars.engine import core, spmd
from cudf_polars.engine.core import allgather_stats
from cudf_polars.engine.hardware_binding import HardwareBindingPolicy, bind_to_gpu
from cudf_polars.engine.options import StreamingOptions
from cudf_polars.streaming.actor_graph.collectives import common

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.collectives.api.leases import lease_op_ids
from polars_spmd.collectives.bootstrap.launch import abandon
from polars_spmd.common import polars_compat
from polars_spmd.common.errors import CollectiveMismatchError, SPMDError
from polars_spmd.engine.cudf import bootstrap, device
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

        def connect() -> Any:
            device.activate()
            return bootstrap.connect(comm, rapidsmpf_options)

        super().__init__(
            comm=self._supervisor.run("connecting UCXX", connect),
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

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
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
    token = _LEASING_COMM.set(comm)
    try:
        with _patches.applied():
            yield
    finally:
        _LEASING_COMM.reset(token)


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
    _compare_plans(comm, "collective steps, with the IDs for each", steps)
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
        _compare_plans(comm, "sources, by their place among the steps", sources)
        _compare_outlines(comm, outline(ir))
    return allgather_stats(rapidsmpf_comm, buffers, ir, *rest)


def _compare_plans(comm: Communicator, aspect: str, items: list[str]) -> None:
    plans = comm.allgather(", ".join(items) or "none")
    for rank, plan in enumerate(plans):
        if plan != plans[0]:
            raise CollectiveMismatchError(
                f"the ranks run different queries. Their {aspect}:\n"
                f"  rank 0: {plans[0]}\n  rank {rank}: {plan}"
            )


def _compare_outlines(comm: Communicator, steps: list[str]) -> None:
    outlines = comm.allgather(steps)
    for rank, others in enumerate(outlines):
        for first, other in zip_longest(outlines[0], others, fillvalue="none"):
            if first != other:
                raise CollectiveMismatchError(
                    "the ranks run different queries. Their first step that differs:\n"
                    f"  rank 0: {first}\n  rank {rank}: {other}"
                )


class _Patches:
    """Replaces module attributes for as long as any thread needs that."""

    def __init__(self, *replacements: tuple[Any, str, Any]) -> None:
        self._replacements = replacements
        self._originals: list[tuple[Any, str, Any]] = []
        self._lock = threading.Lock()
        self._users = 0

    @contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            if self._users == 0:
                self._originals = [
                    (module, name, getattr(module, name)) for module, name, _ in self._replacements
                ]
                self._assign(self._replacements)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    self._assign(self._originals)

    def _assign(self, values: Iterable[tuple[Any, str, Any]]) -> None:
        for module, name, value in values:
            setattr(module, name, value)


_patches = _Patches(
    (core, "ReserveOpIDs", _reserve_for_plan),
    (core, "allgather_stats", _allgather_statistics),
    (core, "reserve_op_id", _reserve_one),
    (spmd, "reserve_op_id", _reserve_one),
)
