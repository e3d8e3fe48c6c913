"""Collective groups: the driver connects existing actors, and keeps a list of what it connected."""

import threading
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from polars_spmd.collectives.bootstrap.launch import valid_timeout
from polars_spmd.engine.ray import group_member
from polars_spmd.engine.ray.engine import Actor, RayBackend, current_session, import_ray
from polars_spmd.engine.remote.connection import Address, WorkerConnection, addresses_of

_BACKENDS = ("tcp", "gloo", "nccl")


@dataclass(frozen=True, eq=False)
class CollectiveGroup:
    """Actors that share a communicator. Their order is rank order."""

    name: str
    backend: str
    _connection: WorkerConnection = field(repr=False)

    @property
    def actors(self) -> list[Actor]:
        return list(self._connection.workers)


_lock = threading.Lock()
_groups: dict[str, CollectiveGroup] = {}
# Also the names of groups that are being created or destroyed.
_taken: set[str] = set()
# The Ray session of all these. They end with it.
_session: object = None


def create_collective_group(
    actors: Iterable[Actor],
    backend: str = "tcp",
    name: str | None = None,
    *,
    address: Address = None,
    ports: range | None = None,
    timeout: float | None = 1800.0,
) -> CollectiveGroup:
    """Connect existing Ray actors of any class, and return once they are connected.

    Args:
        actors: Their order is rank order. An actor may be in several groups.
        backend: `"tcp"`; or `"gloo"` or `"nccl"`, which also carry collectives of torch tensors.
        name: What the actors pass to `group_communicator`. By default a new one is made up.
        address: Where each actor listens: one for all, or a list. By default, its node's address.
        ports: The ports to choose from. By default, any free one.
        timeout: Seconds to wait for an actor that has not entered an operation, or `None`.
    """
    actors = _checked_actors(actors)
    if not actors:
        raise ValueError("a collective group needs at least one actor")
    if len(set(actors)) < len(actors):
        raise ValueError("an actor can be only one rank of a group, but one is listed twice")
    _check_backend(backend)
    if name is None:
        name = f"group-{uuid.uuid4().hex[:12]}"
    elif not isinstance(name, str) or not name:
        raise ValueError(f"a group's name must be text that is not empty, not {name!r}")
    addresses, timeout = addresses_of(address, ports, len(actors)), valid_timeout(timeout)
    group = CollectiveGroup(name, backend, WorkerConnection(RayBackend(), actors, name))
    with _lock:
        _forget_earlier_session()
        if name in _taken:
            raise ValueError(
                f"a collective group named {name!r} exists; destroy it, or choose another name"
            )
        _taken.add(name)
    try:
        group._connection.open(addresses, ports, timeout, partial(group_member.prepare, backend))
    except BaseException:
        _taken.discard(name)
        raise
    with _lock:
        _groups[name] = group
    return group


def get_collective_groups(
    actors: Iterable[Actor], backend: str | None = None
) -> list[CollectiveGroup]:
    """The groups that hold all of these actors, oldest first; with `backend`, only those of it."""
    wanted = set(_checked_actors(actors))
    if backend is not None:
        _check_backend(backend)
    return [g for g in _all() if wanted <= set(g.actors) and backend in (None, g.backend)]


def get_collective_group(name: str) -> CollectiveGroup:
    """The group of that name. Raises `ValueError` if there is none."""
    with _lock:
        return _find(name)


def destroy_collective_group(group_or_name: CollectiveGroup | str) -> None:
    """Disconnect the group's actors, even if some have died. Their pending collectives fail."""
    with _lock:
        if isinstance(group_or_name, CollectiveGroup):
            group = _find(group_or_name.name)
            if group._connection.id != group_or_name._connection.id:
                raise ValueError(f"that group is destroyed; {group.name!r} now names another")
        else:
            group = _find(group_or_name)
        del _groups[group.name]
    try:
        group._connection.close()
    finally:
        _taken.discard(group.name)


def destroy_all_collective_groups() -> None:
    """Destroy every group that this driver has created."""
    for group in _all():
        with suppress(ValueError):  # Another thread was quicker.
            destroy_collective_group(group)


def _all() -> list[CollectiveGroup]:
    with _lock:
        _forget_earlier_session()
        return list(_groups.values())


def _find(name: str) -> CollectiveGroup:
    _forget_earlier_session()
    if not isinstance(name, str) or name not in _groups:
        raise ValueError(f"there is no collective group named {name!r}, only {list(_groups)}")
    return _groups[name]


def _forget_earlier_session() -> None:
    global _session
    if (session := current_session()) != _session:
        _session = session
        _groups.clear()
        _taken.clear()


def _checked_actors(actors: Iterable[Actor]) -> list[Actor]:
    handle = import_ray().actor.ActorHandle
    if isinstance(actors, handle):
        raise TypeError("expected a list of actors, not one actor; write [actor]")
    actors = list(actors)
    for actor in actors:
        if not isinstance(actor, handle):
            raise TypeError(f"expected actor handles, as from Class.remote(), not {actor!r}")
    return actors


def _check_backend(backend: str) -> None:
    if backend not in _BACKENDS:
        raise ValueError(f"backend must be one of {_BACKENDS}, not {backend!r}")
