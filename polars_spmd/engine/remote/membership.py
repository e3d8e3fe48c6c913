"""The worker's side of connecting workers to each other. The driver calls these functions there.

None of them blocks for long, so a process can be joining several groups in any order.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.engine.base.handles import settle

# Imported on first use, so that its exit handler runs before those of the engine.
if TYPE_CHECKING:
    from polars_spmd.collectives.bootstrap.tcp_job import Listener

_LONGEST_WAIT = 0.1


@dataclass(frozen=True)
class JoinRequest:
    """What all workers need to form one communicator."""

    # Never used twice, unlike a group's name. It names the communicator.
    id: str
    group: str | None
    secret: bytes = field(repr=False)
    timeout: float | None
    # Called with the new communicator and the worker's address.
    prepare: Callable[[Communicator, str], None] | None


@dataclass
class _Membership:
    listener: "Listener"
    address: str
    group: str | None = None
    joined: Future[Communicator] = field(default_factory=Future)
    comm: Communicator | None = None


_lock = threading.Lock()
_members: dict[str, _Membership] = {}
# The IDs for which `leave` has come without `listen`, which it may have overtaken.
_left: set[str] = set()


def joined_groups() -> dict[str, Future[Communicator]]:
    """The newest communicator for each group's name."""
    members = _members.copy().values()
    return {each.group: each.joined for each in members if each.group and each.joined.done()}


def communicator(member_id: str) -> Communicator:
    return _members[member_id].joined.result()


def listen(
    _worker: object, member_id: str, address: str | Callable[[], str], ports: range | None
) -> Any:
    """Open a port, and return what the others need to reach it."""
    from polars_spmd.collectives.bootstrap.tcp_job import Listener

    address = address() if callable(address) else address
    listener = Listener(address, ports)
    with _lock:
        if member_id in _left:
            listener.close()
        else:
            _members[member_id] = _Membership(listener, address)
    return listener.contact


def join(_worker: object, request: JoinRequest, rank: int, contacts: list[Any]) -> None:
    from polars_spmd.collectives.bootstrap.tcp_job import disconnect

    member = _members[request.id]
    member.group = request.group

    def connect() -> Communicator:
        comm = member.listener.connect(rank, contacts, request.secret, request.id, request.timeout)
        with _lock:
            member.comm = comm
            has_left = request.id not in _members
        if has_left:
            disconnect(comm)
        if request.prepare is not None:
            request.prepare(comm, member.address)
        return comm

    name = f"joining {request.id}"
    threading.Thread(target=settle, args=(member.joined, connect), name=name, daemon=True).start()


def has_joined(_worker: object, member_id: str) -> bool:
    """Raises what joining has raised."""
    joined = _members[member_id].joined
    return bool(wait([joined], _LONGEST_WAIT).done and joined.result())


def leave(_worker: object, member_id: str) -> None:
    """Fails this worker's pending work on the communicator, and frees its port."""
    from polars_spmd.collectives.bootstrap.tcp_job import disconnect, report_lost

    with _lock:
        member = _members.pop(member_id, None)
        if member is None:
            _left.add(member_id)
            return
        comm = member.comm
    if comm is None:
        member.listener.close()
        return
    if member.group is not None:
        report_lost(comm, comm.rank, f"has left, since the group {member.group!r} was destroyed")
    disconnect(comm)
