"""Ray itself, which is optional."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from polars_spmd.common.errors import RankLostError, SPMDError

# Ray's classes, which cannot be named without importing it.
Actor = Any
Ref = Any

_SECONDS_BETWEEN_CHECKS = 0.2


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


def check_session(session: object) -> None:
    if current_session() != session:
        raise SPMDError(
            "Ray has been shut down, and its engines and groups with it; create new ones"
        )


@contextmanager
def naming_shutdown(session: object) -> Iterator[None]:
    """`ray.shutdown` raises `SystemExit(0)` in threads that wait, which would end the program."""
    try:
        yield
    except (Exception, SystemExit):
        check_session(session)
        raise


def gather(refs: Sequence[Ref], check: Callable[[list[int]], None] = lambda _: None) -> list[Any]:
    """The results of one call to each rank, or the first error as soon as there is one.

    `check` is given the ranks that have yet to answer, several times a second, and may raise.
    """
    ray = import_ray()
    pending = {ref: rank for rank, ref in enumerate(refs)}
    results = {}
    session = current_session()
    while pending:
        check_session(session)
        ready, _ = ray.wait([*pending], num_returns=len(pending), timeout=_SECONDS_BETWEEN_CHECKS)
        for ref in ready:
            rank = pending.pop(ref)
            try:
                results[rank] = ray.get(ref)
            except ray.exceptions.RayTaskError as error:
                error.cause.add_note(f"Raised on rank {rank}:\n{error}")
                raise error.cause from None
            except ray.exceptions.RayError as error:
                raise lost(rank, error) from None
        if pending:
            check([*pending.values()])
    return [results[rank] for rank in range(len(refs))]


def answered(refs: Sequence[Ref], seconds: float) -> list[bool]:
    """Which of the calls succeed within that time."""
    ray = import_ray()
    ready = ray.wait([*refs], num_returns=len(refs), timeout=seconds)[0] if refs else []

    def has_succeeded(ref: Ref) -> bool:
        try:
            ray.get(ref)
        except ray.exceptions.RayError:
            return False
        return True

    return [ref in ready and has_succeeded(ref) for ref in refs]


def lost(rank: int, report: Exception) -> RankLostError:
    error = RankLostError(f"rank {rank} was lost with its actor ({type(report).__name__})")
    error.add_note(f"Ray reports: {report}")
    return error
