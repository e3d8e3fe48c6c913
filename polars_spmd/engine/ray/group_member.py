"""The part of a collective group that runs inside its actors."""

import threading

from polars_spmd.collectives.api.communicator import Communicator, endpoint_of, use_torch_backend
from polars_spmd.collectives.progress.endpoint import ScopeOwnership, current_caller
from polars_spmd.collectives.protocol.ids import IN_ORDER
from polars_spmd.engine.remote import membership


def group_communicator(name: str) -> Communicator:
    """Inside an actor's method: this actor's communicator in the collective group `name`."""
    if name not in (groups := membership.joined_groups()):
        raise ValueError(
            f"this process is in no collective group named {name!r} (its groups: {[*groups]}); "
            "call this inside a method of an actor that was given to create_collective_group"
        )
    return groups[name].result()


def prepare(backend: str, comm: Communicator, address: str) -> None:
    """Make a new communicator ready for the actor's methods."""
    if backend != "tcp":
        use_torch_backend(comm, backend, address)
    endpoint_of(comm).own_root_as(_MethodOwnership)


class _MethodOwnership(ScopeOwnership):
    """The root scope belongs to the actor's methods, one at a time.

    Threaded and async actors run each call on another thread or task, so none of those can own it.
    """

    def is_callers(self) -> bool:
        caller = current_caller()
        # Ray runs methods on the main thread, as tasks, or on threads that Python did not start.
        is_rays = isinstance(caller.thread, threading._MainThread | threading._DummyThread)  # type: ignore[attr-defined]
        if (is_rays or caller.task is not None) and not self._is_in_use():
            self.owner = caller
        return self.owner == caller

    def kind_for_copy(self) -> type[ScopeOwnership]:
        # A thread of Ray's pool gets some later calls, and not the same ones on every rank.
        # Elsewhere one owner is better: other tasks may then run queries in any order.
        caller = current_caller()
        is_pooled = isinstance(caller.thread, threading._DummyThread) and caller.task is None
        return _MethodOwnership if is_pooled else ScopeOwnership

    def _is_in_use(self) -> bool:
        live = self.scope.live.copy().items()
        return any(label == IN_ORDER and not (s and s.is_closed) for (label, _), s in live)
