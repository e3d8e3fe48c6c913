"""An actor's side of joining other actors. The driver calls these functions inside the actor.

None of them blocks for long, so an actor can be joining several groups in any order.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from polars_spmd.collectives.api.communicator import Communicator, endpoint_of
from polars_spmd.collectives.progress.endpoint import ScopeOwnership, current_caller
from polars_spmd.collectives.protocol.ids import IN_ORDER
from polars_spmd.engine.ray.backend import import_ray

if TYPE_CHECKING:
    from polars_spmd.collectives.bootstrap.tcp_job import Listener

_LONGEST_WAIT = 0.1


@dataclass(frozen=True)
class Invitation:
    # Never used twice, unlike a group's name. It names the communicator.
    id: str
    group: str | None
    backend: str
    secret: bytes = field(repr=False)
    timeout: float | None


@dataclass
class _Member:
    listener: "Listener"
    address: str
    group: str | None = None
    joined: Future[Communicator] = field(default_factory=Future)
    comm: Communicator | None = None


_lock = threading.Lock()
_members: dict[str, _Member] = {}


def group_communicator(name: str) -> Communicator:
    """Inside an actor's method: this actor's communicator in the collective group `name`."""
    with _lock:
        members = [each for each in _members.values() if each.group is not None]
    for member in reversed(members):
        if member.group == name and member.joined.done():
            return member.joined.result()
    raise ValueError(
        f"this process is in no collective group named {name!r} (its groups: "
        f"{[each.group for each in members]}); call this inside a method of an actor that was "
        "given to create_collective_group"
    )


def communicator(member_id: str) -> Communicator:
    return _members[member_id].joined.result()


def listen(_actor: object, member_id: str, address: str | None, ports: range | None) -> Any:
    from polars_spmd.collectives.bootstrap.tcp_job import Listener

    if address is None:
        address = import_ray().util.get_node_ip_address()
    listener = Listener(address, ports)
    with _lock:
        _members[member_id] = _Member(listener, address)
    return listener.contact


def join(_actor: object, invitation: Invitation, rank: int, contacts: list[Any]) -> None:
    from polars_spmd.collectives.bootstrap.tcp_job import disconnect

    member = _members[invitation.id]
    member.group = invitation.group

    def connect() -> Communicator:
        comm = member.listener.connect(
            rank, contacts, invitation.secret, invitation.id, invitation.timeout
        )
        with _lock:
            member.comm = comm
            has_left = invitation.id not in _members
        if has_left:
            disconnect(comm)
        if invitation.backend != "tcp":
            from polars_spmd.collectives.api.tensors import use_torch_backend

            use_torch_backend(comm, invitation.backend, member.address)
        endpoint_of(comm).own_root_as(_MethodsTenancy)
        return comm

    name = f"joining {invitation.id}"
    threading.Thread(target=_settle, args=(member.joined, connect), name=name, daemon=True).start()


def _settle(future: Future[Communicator], work: Callable[[], Communicator]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


def has_joined(_actor: object, member_id: str) -> bool:
    """Raises what joining has raised."""
    joined = _members[member_id].joined
    return bool(wait([joined], _LONGEST_WAIT).done and joined.result())


def leave(_actor: object, member_id: str, _after: object = None) -> None:
    """Fails this actor's pending work on the communicator, and frees its port."""
    from polars_spmd.collectives.bootstrap.tcp_job import disconnect, report_lost

    with _lock:
        member = _members.pop(member_id, None)
        comm = None if member is None else member.comm
    if member is None:
        return
    if comm is None:
        member.listener.close()
        return
    if member.group is not None:
        report_lost(comm, comm.rank, f"has left, since the group {member.group!r} was destroyed")
    disconnect(comm)


class _MethodsTenancy(ScopeOwnership):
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
        return _MethodsTenancy if is_pooled else ScopeOwnership

    def _is_in_use(self) -> bool:
        live = self.scope.live.copy().items()
        return any(label == IN_ORDER and not (s and s.is_closed) for (label, _), s in live)
