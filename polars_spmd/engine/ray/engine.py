"""`RayEngine`, and its backend, whose workers are Ray actors. Ray is imported on first use."""

import gc
import importlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

from polars_spmd.collectives.bootstrap.rank_process import WORKER, shared_hash_seed
from polars_spmd.common.caching import cached_property
from polars_spmd.common.errors import RankLostError, SPMDError
from polars_spmd.engine.host.call_site import place_in_the_program
from polars_spmd.engine.remote.backend import Backend, PendingCall, WorkerHost
from polars_spmd.engine.remote.connection import Address
from polars_spmd.engine.remote.engine import RemoteEngine
from polars_spmd.engine.remote.worker import CONCURRENT_CALLS, Worker

# Ray's handle, whose class cannot be named without importing it.
Actor = Any

# Ray would otherwise reuse a process whose Polars may already have started all its threads.
_OWN_PROCESS = {WORKER: "1"}
_FIXED_OPTIONS = ("name", "get_if_exists", "max_concurrency", "max_restarts", "max_task_retries")

_engines: "weakref.WeakSet[RayEngine]" = weakref.WeakSet()


def import_ray() -> Any:
    try:
        return importlib.import_module("ray")
    except ImportError as error:
        raise SPMDError(f"this needs Ray; install 'polars-spmd[ray]' ({error})") from error


def current_session() -> object:
    """Differs after `ray.shutdown`, when a call to an earlier actor would start another Ray."""
    ray = import_ray()
    context = ray.get_runtime_context() if ray.is_initialized() else None
    return context and (context.get_node_id(), context.get_job_id())


class RayBackend(Backend):
    """The `Backend` of the current Ray session. It can also call actors that it has not started."""

    name = "Ray"
    noun = "actors"
    import_remedy = "Install it there, or name it in Ray's runtime_env."
    shutdown_message = "Ray has been shut down, and its engines and groups with it; create new ones"
    imports_modules = True

    def __init__(self, options: Mapping[str, Any] | None = None, needs_gpu: bool = False) -> None:
        self._given = options or {}
        self._needs_gpu = needs_gpu
        self._session = current_session()

    def start(self, rank: int, earlier: WorkerHost | None) -> Actor:
        ray = import_ray()
        placement: Any = "SPREAD"
        if earlier and earlier.node in _cpus_by_node():  # Where the lost rank's files are.
            strategies = ray.util.scheduling_strategies
            placement = strategies.NodeAffinitySchedulingStrategy(earlier.node, soft=True)
        options = {"scheduling_strategy": placement, **self._options}
        return ray.remote(Worker).options(**options).remote(type(self))

    def kill(self, worker: Actor) -> None:
        import_ray().kill(worker)

    def call(self, worker: Actor, function: Callable[..., Any], *arguments: Any) -> Any:
        # Every actor has this method, whatever its class.
        return worker.__ray_call__.remote(function, *arguments)

    def wait(self, calls: Sequence[PendingCall], seconds: float | None) -> Sequence[PendingCall]:
        return list(import_ray().wait([*calls], timeout=seconds)[0])

    def result(self, call: PendingCall, rank: int) -> Any:
        ray = import_ray()
        try:
            return ray.get(call)
        except ray.exceptions.RayTaskError as error:
            error.cause.add_note(f"Raised on rank {rank}:\n{error}")
            raise error.cause from None
        except ray.exceptions.RayError as error:
            loss = RankLostError(f"rank {rank} was lost with its actor ({type(error).__name__})")
            loss.add_note(f"Ray reports: {error}")
        raise loss  # Out here, so that it does not keep Ray's traceback.

    def broadcast(self, value: object) -> object:
        return import_ray().put(value)

    def cores(self, hosts: Sequence[WorkerHost]) -> list[float]:
        """What each actor has reserved, if the user chose that; or else its part of its node."""
        if (reserved := self._given.get("num_cpus") or 0) >= 1:
            return [reserved] * len(hosts)
        cpus, on_node = _cpus_by_node(), Counter(host.node for host in hosts)
        of_node = ((cpus.get(host.node) or host.cores) / on_node[host.node] for host in hosts)
        return list(map(min, super().cores(hosts), of_node))

    def delay_remedy(self) -> str:
        free = import_ray().available_resources()
        left = {name: free.get(name, 0) for name in self._needs()}
        return (
            f"Each needs {self._needs()}, and {left} is free. Close other engines, add nodes, "
            "use fewer ranks, or raise start_timeout"
        )

    def is_shut_down(self) -> bool:
        return current_session() != self._session

    @staticmethod
    def pickler() -> Any:
        return import_ray().cloudpickle.CloudPickler

    @staticmethod
    def own_address() -> str:
        return str(import_ray().util.get_node_ip_address())

    @staticmethod
    def own_node() -> str:
        return str(import_ray().get_runtime_context().get_node_id())

    @staticmethod
    def own_variables() -> Mapping[str, str]:
        return dict(import_ray().get_runtime_context().runtime_env.get("env_vars", {}))

    def check_capacity(self, ranks: int) -> None:
        total = import_ray().cluster_resources()
        for name, amount in self._needs().items():
            if amount * ranks > total.get(name, 0):
                remedy = ", or let ranks share cores with actor_options={'num_cpus': 0}"
                raise SPMDError(
                    f"{ranks} ranks need {amount:g} {name} each, but the Ray cluster has "
                    f"{total.get(name, 0):g} in all. Add nodes, use fewer ranks"
                    + (remedy if name == "CPU" else ", or ask for less")
                )

    def check_beside(self, ranks: int, others: "Iterable[RayEngine]") -> None:
        """Ray would wait for what this process's own engines hold, as after a cell is run again."""
        left, holders = Counter(import_ray().cluster_resources()), []
        for engine in others:
            if not engine._pool.is_closed:
                backend = cast(RayBackend, engine._pool.backend)
                left.subtract({name: n * engine.size for name, n in backend._needs().items()})
                holders.append(f"the {engine!r} from {engine._location}")
        if any(amount * ranks > left[name] for name, amount in self._needs().items()):
            free = {name: left[name] for name in self._needs()}
            raise SPMDError(
                f"Ray has not started the actors of {ranks} ranks: each needs {self._needs()}, and "
                f"{free} is free beside {', '.join(holders)}. Call close() on that, or use it again"
            )

    def _needs(self) -> dict[str, float]:
        options = self._options
        named = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
        needs = {name: options.get(option) for name, option in named.items()}
        return {name: n for name, n in (needs | (options.get("resources") or {})).items() if n}

    @cached_property
    def _options(self) -> dict[str, Any]:
        given = self._given
        if fixed := [name for name in _FIXED_OPTIONS if name in given]:
            raise ValueError(f"the engine names and restarts its actors itself; remove {fixed}")
        environment = dict(given.get("runtime_env") or {})
        variables = environment.get("env_vars", {})
        seed = shared_hash_seed(variables, self.own_variables())
        environment["env_vars"] = {**variables, **seed, **_OWN_PROCESS}
        own = {"runtime_env": environment, "max_concurrency": CONCURRENT_CALLS}
        return {"num_cpus": 1, "num_gpus": int(self._needs_gpu), **given, **own}


class RayEngine(RemoteEngine):
    """Runs Polars queries on Ray actors: pass it as `engine=` to `collect` and its kin.

    Any number of threads may use it. An actor that dies is replaced, and the queries whose inputs
    still exist run again. Leaving its `with` block through an exception cancels those that run.

    Args:
        ranks: How many actors to start.
        actor_options: Ray's options for each. By default it reserves one CPU, and with a GPU as
            `local_engine` one GPU.
        address: Where each actor listens: one for all, or a list. By default, its node's address.
        ports: The ports to choose from. By default, any free one.
        start_timeout: Seconds that Ray gets to start the actors, or `None`.
        options: Those of `SPMDEngine`.
    """

    def __init__(
        self,
        ranks: int,
        *,
        actor_options: Mapping[str, Any] | None = None,
        address: Address = None,
        ports: range | None = None,
        start_timeout: float | None = 120.0,
        **options: Any,
    ) -> None:
        def open_backend(needs_gpu: bool) -> RayBackend:
            if not (ray := import_ray()).is_initialized():
                ray.init()
            backend = RayBackend(actor_options, needs_gpu)
            backend.check_capacity(int(ranks))
            if _engines:
                gc.collect()  # One that nothing refers to ends by itself.
                backend.check_beside(int(ranks), [*_engines])
            return backend

        super().__init__(ranks, open_backend, address, ports, start_timeout, options)
        self._location = place_in_the_program()
        _engines.add(self)

    @property
    def actors(self) -> list[Actor]:
        """Their handles, in rank order. One that has died is replaced by the next query."""
        return list(self._pool.workers)


def _cpus_by_node() -> dict[str, float]:
    nodes = import_ray().nodes()
    return {node["NodeID"]: node["Resources"].get("CPU", 0) for node in nodes if node["Alive"]}
