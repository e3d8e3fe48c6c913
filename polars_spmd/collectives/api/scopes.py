"""Opens ID scopes and reserves IDs, for programs that run collectives concurrently."""

from collections.abc import Iterator
from contextlib import contextmanager

from polars_spmd.collectives.api.communicator import Communicator, endpoint_of
from polars_spmd.collectives.progress.endpoint import Endpoint, ScopeOwnership, current_caller
from polars_spmd.collectives.progress.operation import Operation
from polars_spmd.collectives.protocol.ids import OpID, path_of, show
from polars_spmd.common.errors import ScopeError


@contextmanager
def collective_id_scope(comm: Communicator, name: str | None = None) -> Iterator[None]:
    """A fresh pool of operation IDs on `comm`, owned by the thread and task that enter it.

    Without a name, all ranks must open the scope at the same point of the enclosing scope, which
    the caller must own. With a name, any thread may open it at any time: ranks match it by the
    name, and by how often that name has been used.

    Entering and leaving never wait. An exception that leaves the scope on one rank is raised on
    the others by their pending and later operations in it.
    """
    endpoint = endpoint_of(comm)
    outer = endpoint.current()
    if name is None:
        scope = endpoint.tree.open(endpoint.owned_scope("a scope without a name"))
    elif isinstance(name, str):
        scope = endpoint.tree.open(outer.scope, str.__repr__(name))
    else:
        raise TypeError(f"a scope's name must be a string, not {name!r}")
    ownership = ScopeOwnership(scope, current_caller(), outer)
    endpoint.make_current(ownership)
    try:
        yield
    except BaseException as error:
        _leave(endpoint, ownership, error)
        raise
    if endpoint.current() is ownership:
        _leave(endpoint, ownership, None)
        return
    misuse = ScopeError(
        f"the scope {show(scope.path)} was left out of order; "
        "leave scopes innermost first, on the thread and task that entered them"
    )
    _leave(endpoint, ownership, misuse)
    raise misuse


def _leave(endpoint: Endpoint, ownership: ScopeOwnership, error: BaseException | None) -> None:
    endpoint.leave_scope(ownership.scope, error)
    if endpoint.current() is not ownership:
        ownership.was_left_out_of_order = True
        return
    outer = ownership.outer
    while outer is not None and outer.was_left_out_of_order:
        outer = outer.outer
    assert outer is not None
    endpoint.make_current(outer)


@contextmanager
def reserve_op_id(comm: Communicator) -> Iterator[OpID]:
    """Take the current scope's next ID, to pass as `op_id=` to one collective on any thread.

    The ID is good until its scope closes, and need not be used. If an exception leaves the block
    while it is unused, the other ranks get that exception from their collective under it.
    """
    endpoint = endpoint_of(comm)
    scope = endpoint.owned_scope("reserve_op_id")
    op_id = OpID(endpoint.name, scope.path, endpoint.tree.reserve(scope))
    try:
        yield op_id
    except GeneratorExit:
        raise
    except BaseException as error:
        key = path_of(op_id)
        if endpoint.tree.claim(key):
            Operation(endpoint.progress, endpoint.channel, key, None).fail(error)
        raise
