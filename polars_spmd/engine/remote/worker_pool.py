"""A `RayEngine`'s actors: starts them, connects them, and replaces those that are lost."""

import logging
import os
import queue
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from polars_spmd.collectives.bootstrap import launch
from polars_spmd.collectives.bootstrap.hash_seed import shared_hash_seed
from polars_spmd.common.errors import CollectiveMismatchError, RankLostError, SPMDError
from polars_spmd.engine.ray.backend import Actor, check_session, current_session, gather, import_ray
from polars_spmd.engine.remote.connection import Connection
from polars_spmd.engine.remote.environment_lock import Turns
from polars_spmd.engine.remote.messages import LANES
from polars_spmd.engine.remote.worker import Host, Rank

logger = logging.getLogger("polars_spmd")

# Seconds that an actor gets to show that it has survived the loss of another.
_SURVIVOR_PATIENCE = 20.0
# Rounds of replacing actors, if more die meanwhile.
_REPAIRS = 3
# Ray would otherwise reuse a process whose Polars may already have started all its threads.
_OWN_PROCESS = {"POLARS_SPMD_RAY_RANK": "1"}
_FIXED_OPTIONS = ("name", "get_if_exists", "max_concurrency", "max_restarts", "max_task_retries")


@dataclass(frozen=True)
class Setup:
    addresses: Sequence[str | None]
    ports: range | None
    actor_options: Mapping[str, Any]
    start_timeout: float | None
    engine_options: dict[str, Any]
    needs_gpu: bool
    directory: str = field(default_factory=os.getcwd)


class Team:
    """The actors for as long as one communicator connects them."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.actors = connection.actors
        self.is_broken = False
        # The same few names over and over, since a rank counts the uses of each for good.
        self.free_lanes: queue.LifoQueue[int] = queue.LifoQueue()
        for lane in reversed(range(LANES)):
            self.free_lanes.put(lane)


class Crew:
    """Any thread may use it."""

    def __init__(self, setup: Setup) -> None:
        self.size = len(setup.addresses)
        self._is_closed = False
        self.session = current_session()
        self.turns = Turns()
        self._setup = setup
        self._options = _actor_options(setup)
        self._lock = threading.Lock()
        self._actors: list[Actor | None] = [None] * self.size
        self._hosts: list[Host] = []
        self._check_capacity()
        try:
            self._team = self._assemble()
        except BaseException:
            self.close()
            raise

    @property
    def actors(self) -> list[Actor]:
        return list(self._team.actors)

    @property
    def is_closed(self) -> bool:
        return self._is_closed or current_session() != self.session

    def team(self) -> Team:
        """One that is whole, as far as is known."""
        with self._lock:
            for repairs_left in reversed(range(_REPAIRS)):
                self.check_open()
                if not self._team.is_broken:
                    break
                try:
                    self._team = self._assemble()
                except RankLostError:
                    if not repairs_left:
                        raise
            return self._team

    def disband(self, team: Team) -> None:
        """After a loss. On return, all the team's pending calls are about to end."""
        if team.is_broken:
            return
        with self._lock:
            if not team.is_broken and not self.is_closed:
                team.is_broken = True
                self._disconnect(team.connection)

    def check_open(self) -> None:
        if self._is_closed:
            raise SPMDError("this engine is closed; run queries inside its `with` block")
        check_session(self.session)

    def close(self) -> None:
        self._is_closed = True
        for rank in range(self.size):
            self._dismiss(rank)

    def _dismiss(self, rank: int) -> None:
        actor, self._actors[rank] = self._actors[rank], None
        if actor is not None and current_session() == self.session:
            import_ray().kill(actor)

    def _disconnect(self, connection: Connection) -> None:
        for rank, has_left in enumerate(connection.close(_SURVIVOR_PATIENCE)):
            if not has_left:  # Dead, or frozen.
                logger.warning("rank %d is lost, and its actor will be replaced", rank)
                self._dismiss(rank)

    def _assemble(self) -> Team:
        setup = self._setup
        actors = [actor or self._hire(rank) for rank, actor in enumerate(self._actors)]
        connection = Connection(actors)
        try:
            self._hosts = self._wait_for_start(actors)
            _compare_versions(self._hosts)
            connection.open(setup.addresses, setup.ports, setup.start_timeout)
            starts = [
                actor.start.remote(connection.id, threads, setup.directory, setup.engine_options)
                for actor, threads in zip(actors, self._threads(), strict=True)
            ]
            gather(starts, lambda _: self.check_open())
        except BaseException:
            if self._hosts and not self.is_closed:
                self._disconnect(connection)
            raise
        return Team(connection)

    def _hire(self, rank: int) -> Actor:
        ray = import_ray()
        placement: Any = "SPREAD"
        if self._hosts and self._hosts[rank].node in _cpus_by_node():
            # Where the lost rank's files are.
            placement = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
                self._hosts[rank].node, soft=True
            )
        options = {"scheduling_strategy": placement, **self._options}
        actor = self._actors[rank] = ray.remote(Rank).options(**options).remote()
        return actor

    def _wait_for_start(self, actors: Sequence[Actor]) -> list[Host]:
        start, patience = time.monotonic(), self._setup.start_timeout

        def check(late: list[int]) -> None:
            self.check_open()
            if patience is not None and time.monotonic() - start > patience:
                free = import_ray().available_resources()
                left = {name: free.get(name, 0) for name in self._needs()}
                for rank in late:
                    self._dismiss(rank)
                raise SPMDError(
                    f"Ray has not started the actors of the ranks {late} in {patience:g} s. Each "
                    f"needs {self._needs()}, and {left} is free. Close other engines, add "
                    "nodes, use fewer ranks, or raise start_timeout"
                )

        return gather([actor.host.remote() for actor in actors], check)

    def _needs(self) -> dict[str, float]:
        options = self._options
        named = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
        needs = {name: options.get(option) for name, option in named.items()}
        return {name: n for name, n in (needs | (options.get("resources") or {})).items() if n}

    def _check_capacity(self) -> None:
        total = import_ray().cluster_resources()
        for name, amount in self._needs().items():
            if amount * self.size > total.get(name, 0):
                remedy = ", or let ranks share cores with actor_options={'num_cpus': 0}"
                raise SPMDError(
                    f"{self.size} ranks need {amount:g} {name} each, but the Ray cluster has "
                    f"{total.get(name, 0):g} in all. Add nodes, use fewer ranks"
                    + (remedy if name == "CPU" else ", or ask for less")
                )

    def _threads(self) -> list[int]:
        """What each actor has reserved, if the user chose that; or else its share of its host."""
        if (reserved := self._setup.actor_options.get("num_cpus") or 0) >= 1:
            return [int(reserved)] * self.size
        cpus = _cpus_by_node()
        on_host = Counter(host.name for host in self._hosts)
        on_node = Counter(host.node for host in self._hosts)
        shares = (
            min(h.cores / on_host[h.name], (cpus.get(h.node) or h.cores) / on_node[h.node])
            for h in self._hosts
        )
        return [max(1, int(share)) for share in shares]


def _compare_versions(hosts: Sequence[Host]) -> None:
    """The driver writes the plans that the actors read."""
    for rank, host in enumerate(hosts):
        if host.versions != launch._versions():
            raise CollectiveMismatchError(
                "the driver and its actors must run the same versions and the same Polars runtime, "
                f"but the driver has {launch._versions()} and rank {rank} has {host.versions}"
            )


def _actor_options(setup: Setup) -> dict[str, Any]:
    given = setup.actor_options
    if fixed := [name for name in _FIXED_OPTIONS if name in given]:
        raise ValueError(f"the engine names and restarts its actors itself; remove {fixed}")
    environment = dict(given.get("runtime_env") or {})
    variables = environment.get("env_vars", {})
    of_the_job = import_ray().get_runtime_context().runtime_env.get("env_vars", {})
    seed = shared_hash_seed(variables, of_the_job)
    environment["env_vars"] = {**variables, **seed, **_OWN_PROCESS}
    # A thread for each lane's waiting call, and some to spare for the short calls.
    own = {"runtime_env": environment, "max_concurrency": LANES + 8}
    return {"num_cpus": 1, "num_gpus": int(setup.needs_gpu), **given, **own}


def _cpus_by_node() -> dict[str, float]:
    nodes = import_ray().nodes()
    return {node["NodeID"]: node["Resources"].get("CPU", 0) for node in nodes if node["Alive"]}
