"""`RayEngine`: the remote engine whose workers are Ray actors."""

from collections.abc import Mapping
from typing import Any

from polars_spmd.engine.ray.backend import Actor, RayBackend, import_ray
from polars_spmd.engine.remote.connection import Address
from polars_spmd.engine.remote.engine import RemoteEngine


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
            return backend

        super().__init__(ranks, open_backend, address, ports, start_timeout, options)

    @property
    def actors(self) -> list[Actor]:
        """Their handles, in rank order. One that has died is replaced by the next query."""
        return list(self._pool.workers)
