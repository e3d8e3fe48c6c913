"""The engine of `polars-spmd run --driver`, which sends only the queries that gain from ranks."""

import functools
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial, partialmethod
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
import psutil

from polars_spmd.common import polars_compat
from polars_spmd.common.errors import FallbackWarning, SPMDError, UnportableError
from polars_spmd.common.patches import Patch
from polars_spmd.engine.agreement.process_state import draws_random_numbers
from polars_spmd.engine.base.affinity import is_local_work
from polars_spmd.engine.base.sinks import SinkCall
from polars_spmd.engine.host.call_site import (
    Warn,
    place_in_the_program,
    users_frame,
    warning_at_caller,
)
from polars_spmd.engine.process import costs
from polars_spmd.engine.process.driver_history import DriverHistory, on_the_driver
from polars_spmd.engine.process.engine import ProcessEngine
from polars_spmd.engine.remote import driver_queries
from polars_spmd.engine.remote.packing import PackedQuery
from polars_spmd.streaming.dsl.portable import PortablePlans
from polars_spmd.streaming.dsl.steps import StepReader
from polars_spmd.streaming.dsl.unreadable import outline_of
from polars_spmd.streaming.dsl.unsupported import Unsupported
from polars_spmd.streaming.executor.pipeline import plan_query
from polars_spmd.streaming.operators.results import Collect
from polars_spmd.streaming.runtime.records import Profile
from polars_spmd.streaming.runtime.settings import Settings
from polars_spmd.streaming.translate.sink_steps import read_root
from polars_spmd.streaming.translate.sinks import writes_to_a_path
from polars_spmd.streaming.udfs.item_loader import item_loader_in
from polars_spmd.streaming.udfs.partition_function import may_map_partitions

_SMALL = "it takes less time there than it would take to send it"


class _Choice(NamedTuple):
    """Why a query stays on the driver, or `None`; and its UDFs, if their time decides."""

    reason: str | None
    work: costs.UdfWork | None = None
    # Whether it is one that the ranks should have run.
    is_fallback: bool = False


_STAYS = _Choice(_SMALL)


class DefaultEngine(ProcessEngine):
    """Stands in for Polars' own engine in a script that does not know of it.

    So what the ranks cannot do is no error: the driver does it, as a fallback.
    """

    _searches = (*ProcessEngine._searches, "eval", "exec")

    def __init__(
        self,
        ranks: int | None,
        *,
        always_distribute: bool = False,
        explain: bool = False,
        **options: Any,
    ) -> None:
        self._plain: pl.Engine = polars_compat.select_engine("auto")
        self._always_distribute, self._explains = always_distribute, explain
        self._times = costs.UdfTimes()
        self._history = DriverHistory()
        self._is_seeded = False
        super().__init__(ranks, **options)
        # Only what the ranks run is saved, and where a query runs must not depend on the clock.
        self._always_distribute |= self._pool.job is not None
        self._watch_seed()

    def _end_job(self) -> None:
        """It closes at any exit. The command, which sees the status, removes the checkpoints."""

    def _watch_seed(self) -> None:
        @functools.wraps(pl.set_random_seed)
        def set_random_seed(seed: int) -> None:
            self._is_seeded = True
            patch.original(seed)

        patch = Patch(pl, "set_random_seed", set_random_seed)
        self._patches.enter_context(patch)

    @property
    def plan_engine(self) -> str:
        return self._plain.plan_engine

    def explain(self, lf: pl.LazyFrame) -> str:
        reason = self._choose([lf], pl.QueryOptFlags()).reason
        return super().explain(lf) if reason is None else on_the_driver(reason)

    def _profiles(self) -> list[Profile]:
        own = self._history.profiles()
        return sorted([*super()._profiles(), *own], key=lambda each: each.began)

    def _is_plainly_small(self, frame: pl.LazyFrame) -> bool:
        """The commonest case of `_choose`, for which a script pays most often."""
        if self._always_distribute or self._explains:
            return False
        try:
            cost = costs.cost_as_written(frame)
        except (Exception, pl.exceptions.PanicException):
            return False
        return not (cost.is_large or cost.calls_python or cost.has_sink)

    def _choose(self, frames: Sequence[pl.LazyFrame], flags: pl.QueryOptFlags) -> _Choice:
        if self._queries.is_closing or self._pool.is_closed:  # In an exit handler, or a fork.
            return _Choice("this process has no ranks")
        try:
            scans = [costs.scan_cost(frame, flags) for frame in frames]
        except (Exception, pl.exceptions.PanicException):
            # Polars' own error is the script's output. It cannot describe a few valid plans.
            if not all(map(_is_valid, frames)):
                return _Choice("Polars finds an error in it")
            scans = [costs.ScanCost(0, 0, False)]
        is_wanted = self._always_distribute or any(each.is_large for each in scans)
        if not is_wanted and not any(each.calls_python for each in scans):
            return _STAYS
        # The answer of `map_partitions` depends on the ranks, so its time must not decide.
        is_wanted, work = is_wanted or may_map_partitions(map(outline_of, frames)), None
        try:
            plans = None if is_wanted else PortablePlans(frames)
            # Only loading them shows how long the items of `from_map` take.
            is_wanted = plans is None or item_loader_in(plans.functions.values()) is not None
            if plans is not None and not is_wanted:
                work = costs.udf_work(frames, plans, max(each.rows for each in scans))
                if not self._times.is_worth_sending(work):
                    return _Choice(_SMALL, work)
            if self._has_fallbacks(frames) and not is_wanted:
                return _Choice("it is small, and a step of it would run on one rank")
            self._portable(frames)
        except (Unsupported, SPMDError) as reason:
            is_small = not is_wanted and work is None
            return _STAYS if is_small else _Choice(str(reason), is_fallback=True)
        return _Choice(None, work)

    def _has_fallbacks(self, frames: Sequence[pl.LazyFrame]) -> bool:
        """Raises for what the ranks would refuse, or would answer differently."""
        reader = StepReader()
        try:
            steps = [read_root(reader, frame) for frame in frames]
            fallbacks = plan_query(steps, Collect, Settings()).logical.fallbacks
        except (OSError, pl.exceptions.PolarsError) as error:
            raise Unsupported(f"planning it raises {type(error).__name__}") from None
        if self._is_seeded and draws_random_numbers(steps):
            raise Unsupported("it draws random numbers after pl.set_random_seed")
        return bool(fallbacks)

    def _pack(self, call: str, plans: PortablePlans, flags: pl.QueryOptFlags) -> PackedQuery:
        try:
            return super()._pack(call, plans, flags)
        except UnportableError as error:
            raise Unsupported(str(error)) from None

    @staticmethod
    def _warning() -> Warn:
        """A fallback is no concern of the script's, so its filters do not apply."""
        warn, frame = warning_at_caller(), users_frame()
        place = frame.f_code.co_filename, frame.f_lineno

        def show(text: str, category: type[Warning]) -> None:
            if category is not FallbackWarning:
                warn(text, category)
            else:
                _print_once(warnings.formatwarning(text, category, *place))

        return show

    def _belongs_to_driver(self, sink: SinkCall) -> bool:
        """A commit would replace the file, and the script's handle would keep the old one."""
        return super()._belongs_to_driver(sink) or _is_open_for_writing(sink.target)

    def _route(
        self,
        call: str,
        frames: Sequence[pl.LazyFrame],
        flags: pl.QueryOptFlags,
        on_driver: Callable[[], Any],
        on_ranks: Callable[[], Any],
        *,
        waits: bool = True,
    ) -> Any:
        choice = self._choose(frames, flags)
        if self._explains:
            self._print_plan(call, frames, choice)
        if choice.reason is None:
            began = time.monotonic()
            try:
                result = on_ranks()
            except _StaysOnDriver as reason:
                choice = _Choice(str(reason), is_fallback=True)
            except UnportableError as error:  # Raised only while the query has left no trace.
                again = "The ranks may have called its functions already"
                choice = _Choice(f"{error}. {again}", is_fallback=True)
            else:
                if choice.work is not None and waits:
                    seconds = time.monotonic() - began - costs.SENDING_SECONDS
                    self._times.note(choice.work, seconds * self.size)
                return result
        if choice.is_fallback:
            super()._report_driver_run(str(choice.reason), frames)
        began = time.monotonic()
        result = self._history.run(on_driver, call, str(choice.reason), choice.is_fallback)
        if choice.work is not None and waits:
            self._times.note(choice.work, time.monotonic() - began)
        return result

    def _report_driver_run(self, reason: str, frames: Sequence[pl.LazyFrame]) -> None:
        raise _StaysOnDriver(reason)

    def _print_plan(self, call: str, frames: Sequence[pl.LazyFrame], choice: _Choice) -> None:
        if choice.reason is None:
            text = "\n" + "\n".join(map(super().explain, frames))
        else:
            text = f" {on_the_driver(choice.reason)}"
        print(f"polars-spmd: {call} at {place_in_the_program()}:{text}", file=sys.stderr)

    # Polars calls the methods below. `_route` gets Polars' own way to answer each, and the ranks'.

    def collect(self, lf: pl.LazyFrame, **options: Any) -> Any:
        flags = options["optimizations"]
        plain: Callable[[], Any] = partial(self._plain.collect, lf, **options)
        if not polars_compat.is_eager(flags) and self._is_plainly_small(lf):
            return self._history.run(plain, "collect", _SMALL)
        if is_local_work(self, flags):
            return plain()
        waits = not options.get("background")
        if waits and _writes_to_a_path(lf):
            plain = partial(
                driver_queries.on_one_rank, lambda engine: engine.collect(lf, **options), self._pool
            )
        on_ranks = partial(super().collect, lf, **options)
        return self._route("collect", [lf], flags, plain, on_ranks, waits=waits)

    def collect_all(
        self, lfs: Iterable[pl.LazyFrame], *, optimizations: pl.QueryOptFlags
    ) -> list[pl.DataFrame]:
        frames = list(lfs)

        def on(engine: pl.Engine) -> list[pl.DataFrame]:
            return engine.collect_all(frames, optimizations=optimizations)

        plain = partial(on, self._plain)
        if is_local_work(self, optimizations) or not frames:
            return plain()
        if any(map(_writes_to_a_path, frames)):
            plain = partial(driver_queries.on_one_rank, on, self._pool)
        on_ranks = partial(super().collect_all, frames, optimizations=optimizations)
        return list(self._route("collect_all", frames, optimizations, plain, on_ranks))

    def _without_waiting(self, method: str, query: Any, **options: Any) -> Any:
        query = query if isinstance(query, pl.LazyFrame) else list(query)
        frames, flags = query if isinstance(query, list) else [query], options["optimizations"]
        plain = partial(getattr(self._plain, method), query, **options)
        if is_local_work(self, flags) or not frames:
            return plain()
        on_ranks = partial(getattr(super(), method), query, **options)
        return self._route(method, frames, flags, plain, on_ranks, waits=False)

    collect_async = partialmethod(_without_waiting, "collect_async")
    collect_all_async = partialmethod(_without_waiting, "collect_all_async")
    collect_batches = partialmethod(_without_waiting, "collect_batches")

    def execute(
        self, lf: pl.LazyFrame, *, optimizations: pl.QueryOptFlags
    ) -> "polars_compat.QueryResult":
        """The rows come to the driver, since the script may go on with any engine."""
        rows: pl.DataFrame = self.collect(lf, optimizations=optimizations)
        return self._plain.execute(rows.lazy(), optimizations=optimizations)

    def _write(self, lf: pl.LazyFrame, sink: SinkCall, flags: pl.QueryOptFlags) -> None:
        """A path gets the same commit wherever the query runs."""
        plain = partial(driver_queries.write_alone, lf, sink, flags, self._pool)
        if sink.method == "sink_batches" or self._belongs_to_driver(sink):
            write = partial(getattr(lf, sink.method), sink.target, **sink.options)
            plain = partial(write, engine=self._plain, optimizations=flags)
        self._route(sink.method, [lf], flags, plain, partial(super()._write, lf, sink, flags))


class _StaysOnDriver(Exception):
    """Leaves the engine before a query is sent, so that the script's own thread runs it."""


def _is_valid(frame: pl.LazyFrame) -> bool:
    with suppress(Exception, pl.exceptions.PanicException):
        frame.collect_schema()
        return True
    return False


def _writes_to_a_path(frame: pl.LazyFrame) -> bool:
    with suppress(Exception):  # Polars raises it again.
        return writes_to_a_path(frame)
    return False


def _is_open_for_writing(target: object) -> bool:
    if not isinstance(target, str | Path) or not os.path.isfile(target):
        return False
    path, files = os.path.realpath(target), psutil.Process().open_files()
    return any(each.path == path and getattr(each, "mode", "w") != "r" for each in files)


@functools.lru_cache(256)
def _print_once(text: str) -> None:
    sys.stderr.write(text)
