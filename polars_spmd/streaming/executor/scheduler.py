"""Runs a graph of tasks, those that do not depend on each other at once.

A task may wait for the same task on other ranks, and ranks may start tasks in different orders.
That cannot deadlock: tasks take turns in a depth-first order that is the same on all ranks, and a
rank always runs the one whose turn it is. Others run ahead of their turn if a thread and memory are
free.
"""

import contextvars
import heapq
import math
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from polars_spmd.streaming.memory.pool import MemoryReservation
from polars_spmd.streaming.runtime.context import ExecutionContext


@dataclass(eq=False)
class Task:
    """A piece of work that every rank does."""

    run: Callable[[], None]
    # Groups of tasks that it waits for. A group is asked for when those before it are done.
    prerequisites: Iterable[Sequence["Task"]] = ()
    # The bytes that it may take, asked once it is ready. With infinity it waits for its turn.
    memory: Callable[[], float] = lambda: math.inf
    # Among the ready tasks, the lowest runs ahead first.
    priority: float = 0


@dataclass
class _TaskState:
    groups: Iterator[Sequence[Task]]
    # Those of the groups so far, and how many of them are not done.
    awaited: list[Task] = field(default_factory=list)
    missing: int = 0
    dependents: list[Task] = field(default_factory=list)
    is_started: bool = False
    is_done: bool = False


class Scheduler:
    """Runs one graph. The caller's thread takes the turns."""

    def __init__(self, context: ExecutionContext) -> None:
        self._context = context
        seed = context.settings.stage_order_seed
        self._random = None if seed is None else random.Random(f"{seed} {context.rank}")
        self._changed = threading.Condition(threading.Lock())
        self._progress: dict[Task, _TaskState] = {}
        self._ready: list[tuple[float, int, Task]] = []
        self._free_threads = context.settings.concurrent_stages
        self._errors: list[BaseException] = []

    def run(self, last: Task) -> None:
        """Return when `last` is done. A task's error is raised before the next turn begins."""
        try:
            with self._changed:
                self._progress[last] = _TaskState(iter(last.prerequisites))
                self._advance(last)
            for task in self._turns(last):
                self._take_turn(task)
        except Exception as error:
            # An earlier error on another thread may be the cause of this one.
            if not self._errors or error is self._errors[0]:
                raise
            raise self._errors[0] from self._errors[0].__cause__
        finally:
            with self._changed:  # Tasks and tracebacks hold rows.
                for each in (self._progress, self._ready, self._errors):
                    each.clear()

    def _turns(self, last: Task) -> Iterator[Task]:
        """Each task after its prerequisites, without recursion. `awaited` grows on the way."""
        path = [(last, iter(self._progress[last].awaited))]
        while path:
            _, awaited = path[-1]
            with self._changed:
                first = next((each for each in awaited if not self._progress[each].is_done), None)
            if first is None:
                yield path.pop()[0]
            else:
                path.append((first, iter(self._progress[first].awaited)))

    def _take_turn(self, task: Task) -> None:
        progress = self._progress[task]
        with self._changed:
            if self._random is not None:
                self._start_threads()
            is_free, progress.is_started = not progress.is_started, True
            self._start_threads()
            if not is_free:
                self._context.recorder.idle()
                self._changed.wait_for(lambda: progress.is_done or self._errors)
            if self._errors:
                raise self._errors[0]
        if is_free:
            self._context.check()
            task.run()
            with self._changed:
                self._complete(task)

    def _advance(self, task: Task) -> None:
        """Ask a task that waits for nothing what it needs next, and so on for what that needs."""
        pending = [task]
        while pending:
            progress = self._progress[task := pending.pop()]
            while not progress.missing and (group := next(progress.groups, None)) is not None:
                progress.awaited += group
                for each in group:
                    if each not in self._progress:
                        self._progress[each] = _TaskState(iter(each.prerequisites))
                        pending.append(each)
                    if not self._progress[each].is_done:
                        self._progress[each].dependents.append(task)
                        progress.missing += 1
            if not progress.missing:
                priority = task.priority if self._random is None else self._random.random()
                heapq.heappush(self._ready, (priority, id(task), task))

    def _complete(self, task: Task) -> None:
        self._progress[task].is_done = True
        for dependent in self._progress[task].dependents:
            self._progress[dependent].missing -= 1
            if not self._progress[dependent].missing:
                self._advance(dependent)
        self._changed.notify_all()

    def _admitted(self) -> tuple[Task, MemoryReservation] | None:
        """A ready task for which there is room. One that is refused waits for its turn."""
        while self._ready and not self._errors and not self._context.stopped:
            *_, task = heapq.heappop(self._ready)
            if self._progress[task].is_started:
                continue
            if room := self._context.workspace.reserve_concurrent(task.memory()):
                self._progress[task].is_started = True
                return task, room
        return None

    def _start_threads(self) -> None:
        while self._free_threads and (admitted := self._admitted()):
            arguments = (self._run_ahead, *admitted)
            thread = threading.Thread(
                target=contextvars.copy_context().run,
                args=arguments,
                name="spmd-stage",
                daemon=True,
            )
            try:
                thread.start()
            except RuntimeError:  # The system has no more threads.
                self._progress[admitted[0]].is_started = False
                return
            self._free_threads -= 1
            self._context.threads.append(thread)

    def _run_ahead(self, task: Task, room: MemoryReservation) -> None:
        try:
            with self._context.recorder.following_this_thread():
                while True:
                    task.run()
                    room.release()
                    with self._changed:
                        self._complete(task)
                        if (admitted := self._admitted()) is None:
                            self._free_threads += 1
                            return
                    task, room = admitted
        except BaseException as error:
            with self._changed:
                if self._progress:  # Or else the query has ended with another error.
                    self._errors.append(error)
                self._changed.notify_all()
