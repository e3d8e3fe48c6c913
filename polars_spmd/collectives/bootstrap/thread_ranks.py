"""Runs ranks as threads of this process, for tests and for trying things out."""

import operator
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.collectives.bootstrap import launch
from polars_spmd.collectives.progress.endpoint import Endpoint
from polars_spmd.collectives.progress.thread import ProgressThread
from polars_spmd.collectives.protocol.failure import Failure, capture, origin_of
from polars_spmd.collectives.transports.threads import connect_threads
from polars_spmd.common.text import one_line, show_ranks
from polars_spmd.common.waiting import wait_interruptibly

T = TypeVar("T")

# Seconds that ranks get to unwind after Ctrl-C.
_INTERRUPT_GRACE = 2.0


def run_threads(
    fn: Callable[[Communicator], T], ranks: int, *, timeout: float | None = 60.0
) -> list[T]:
    """Run `fn(comm)` on `ranks` threads, and return the results in rank order.

    If a rank raises, so do the others' pending and later operations, and the first error is raised
    here. `timeout` is how many seconds an operation waits for a rank that has not entered it.
    """
    timeout = launch.valid_timeout(timeout)
    if operator.index(ranks) < 1:
        raise ValueError(f"ranks must be at least 1, not {ranks}")
    # Threads of one process freeze together or not at all.
    settings = replace(launch._settings, lost_after=None)
    progress_threads: list[ProgressThread] = []
    results: dict[int, T] = {}
    errors: list[tuple[BaseException, Failure]] = []
    ended = threading.Semaphore(0)

    def run_rank(rank: int) -> None:
        failure = None
        progress = progress_threads[rank]
        try:
            results[rank] = fn(Communicator(Endpoint(progress), timeout))
        except BaseException as error:
            failure = capture(error, rank)
            if origin_of(error) is None:
                error.add_note(f"Raised on rank {rank}.")
            errors.append((error, failure))
        finally:
            progress.post(progress.node.depart, failure)
            ended.release()

    threads = [
        threading.Thread(target=run_rank, args=(rank,), name=f"spmd-rank-{rank}", daemon=True)
        for rank in range(ranks)
    ]
    try:
        for transport, thread in zip(connect_threads(ranks), threads, strict=True):
            progress_threads.append(ProgressThread(transport, settings, "threads", program=thread))
        for thread in threads:
            thread.start()
        for _ in threads:
            if not errors or timeout is None:
                wait_interruptibly(lambda seconds: ended.acquire(timeout=seconds))
            elif not ended.acquire(timeout=timeout):
                break  # After a failure, a rank stuck in its own code must not hide the error.
        else:
            for thread in threads:
                thread.join()
            for progress in progress_threads:
                progress.stop()
                progress.join()
    except BaseException as interruption:
        for progress in progress_threads:
            progress.post(progress.node.depart, capture(interruption, progress.node.rank))
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(_INTERRUPT_GRACE / ranks)
        raise
    finally:
        for progress in progress_threads:
            progress.stop()
    if errors:
        raise _first_cause(errors)
    return [results[rank] for rank in range(ranks)]


def _first_cause(errors: list[tuple[BaseException, Failure]]) -> BaseException:
    """The earliest error, in the form that it had on the rank where it began, if that is here.

    Only one error can be raised, so it tells of those that other ranks had by themselves.
    """
    first, raised = errors[0]
    for error, failure in errors:
        if origin_of(error) is None and _headline(failure) == _headline(raised):
            first = error
            break
    ranks = defaultdict[str, set[int]](set)
    for _, each in errors:
        if each.rank is not None and each.rank != raised.rank:
            place = f" at {each.place}" if each.place else ""
            ranks[one_line(f"{each.name}{place}: {each.message}")].add(each.rank)
    for text, where in ranks.items():
        first.add_note(f"Also on {show_ranks(where)}: {text}")
    return first


def _headline(failure: Failure) -> tuple[str, str, int | None]:
    # Not the whole note: its traceback grows as the exception travels up the stack.
    return failure.name, failure.message, failure.rank
