"""On the driver: the results of `execute`, whose rows stay on the actors."""

import functools
import queue
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from polars_spmd.collectives.serialization.frame_encoding import read_frame
from polars_spmd.common.errors import RankLostError, SPMDError
from polars_spmd.engine.base.handles import SpreadResult
from polars_spmd.engine.ray.backend import Actor
from polars_spmd.engine.remote.requests import Summary
from polars_spmd.engine.remote.worker_pool import Crew, Team
from polars_spmd.streaming.dsl.spread_table import SpreadTable

_dropped: queue.SimpleQueue[tuple[Crew, Sequence[Actor], str]] = queue.SimpleQueue()


class ActorTable(SpreadTable):
    """Has no rows itself. When the last plan that reads it is dropped, the actors free theirs."""

    def __init__(self, crew: Crew, team: Team, summaries: Sequence[Summary]) -> None:
        head = read_frame(summaries[0].head)
        super().__init__(summaries[0].table, crew, head.clear(), head.schema)
        self._holders = {r: team.actors[r] for r, each in enumerate(summaries) if each.own_rows}
        _start_janitor()
        # Finalisers never communicate: they can interrupt a thread that is inside Ray.
        weakref.finalize(self, _dropped.put, (crew, team.actors, str(self.id))).atexit = False

    def __call__(self, *_scan_options: Any) -> NoReturn:
        raise SPMDError(
            "this LazyFrame reads a result of execute(), whose rows are on the actors; "
            "pass engine= the RayEngine that made it. If you did, an open file in the query "
            "keeps it on the driver: use a path, or for a sink leave out lazy=True"
        )

    def check_whole(self, team: Team) -> None:
        for rank, holder in self._holders.items():
            if team.actors[rank] != holder:
                raise RankLostError(
                    f"rank {rank} was lost, and with it its rows of a result of execute() that "
                    "this query reads; run execute() again"
                )


def kept_result(crew: Crew, team: Team, summaries: Sequence[Summary]) -> SpreadResult:
    head, rows = read_frame(summaries[0].head), sum(each.own_rows for each in summaries)
    return SpreadResult(ActorTable(crew, team, summaries), head, rows)


def free(crew: Crew, actors: Sequence[Actor], table: str) -> None:
    if not crew.is_closed:
        for actor in actors:
            actor.free.remote(table)


@functools.cache
def _start_janitor() -> None:
    def serve() -> None:
        while True:
            with suppress(Exception):  # Ray is being shut down.
                free(*_dropped.get())

    threading.Thread(target=serve, name="spmd-free-tables", daemon=True).start()
