"""The communicator on which a user's step of a query makes its collectives."""

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.collectives.progress.endpoint import Endpoint
from polars_spmd.collectives.progress.operation import Operation
from polars_spmd.collectives.protocol.channel import Channel
from polars_spmd.collectives.protocol.failure import failure_of
from polars_spmd.common.errors import SPMDError

_ENDED = failure_of(
    SPMDError, "this communicator has ended with its step of map_partitions, or with its query"
)


class StepCommunicator:
    """It is named after the query's ID, so its IDs match whatever else runs.

    The calling thread owns its root scope. Those that are made from it end with it.
    """

    def __init__(self, query: Operation, index: int) -> None:
        progress = self._progress = query.progress
        channel = Channel(progress.node, f"{query.id}:step {index}", query.channel.link.members)
        endpoint = Endpoint(progress, channel)
        endpoint.derived = self._endpoints = [endpoint]
        self.comm = Communicator(endpoint, query.timeout)
        progress.post(progress.node.attach, channel)
        query.call_on_failure(self.dissolve)

    def leave(self) -> None:
        """This rank makes no more calls, so one that still waits for it gets an error."""
        for each in self._endpoints.copy():
            if not each.tree.root.is_closed:
                each.leave_scope(each.tree.root, None)

    def dissolve(self) -> None:
        """Fail all calls on this rank. The others hear of it from the query."""
        for each in self._endpoints.copy():
            each.begin_closing()
            self._progress.post(each.channel.dissolve, _ENDED)
