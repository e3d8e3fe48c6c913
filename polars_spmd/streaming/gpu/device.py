"""Checks and runs plans on a rank's GPU, through cudf-polars."""

import textwrap
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import polars as pl

from polars_spmd.streaming.gpu.conditions import Differs
from polars_spmd.streaming.gpu.transfer import compacted, relabelled

# The release of cudf-polars and rapidsmpf whose internals we use.
CUDF_VERSION = "26.10"
# libcudf uses one device in a process, so this is that device's lock.
_IN_USE = threading.Lock()
_LONGEST_CAUSE = 160


class DeviceFull(Exception):
    """The work needs more memory than the device has, or more rows than a cuDF column holds."""


@dataclass(frozen=True)
class CudfDevice:
    """One rank's GPU. Threads of a process take turns on it."""

    # It names the device, uses the in-memory executor, and never falls back by itself.
    engine: pl.GPUEngine
    # The bytes of device memory that one piece of work may plan with.
    room: int
    # The user's `raise_on_fail`.
    forbids_cpu: bool = False

    def refusal(self, plan: Any) -> str | None:
        """Why cuDF cannot give Polars' answer to an optimised plan, if it cannot."""
        self.make_current()
        try:
            self._translated(plan, upload=lambda rows: rows)
        except Differs as error:
            return str(error)
        return None

    def collect(
        self, frame: pl.LazyFrame, optimizations: pl.QueryOptFlags, check: Callable[[], None]
    ) -> pl.DataFrame:
        """The only time that the device is held. A frame never waits for another rank.

        `check` may raise, if the work is no longer wanted once its turn has come. `Differs` is
        raised if a guard meets a value that cuDF would treat otherwise than Polars.
        """
        with _IN_USE:
            check()
            self.make_current()
            try:
                rows = self.engine.collect(
                    frame, optimizations=optimizations, post_opt_callback=self._hand_to_cudf
                )
                return relabelled(rows, frame.collect_schema())
            except (MemoryError, OverflowError) as error:
                if isinstance(error, OverflowError) and "column size limit" not in str(error):
                    raise
                failure: Exception = DeviceFull(_sentence(error))
            except Differs as error:
                failure = Differs(str(error))
        # Not from the handler: its traceback holds the device's buffers.
        raise failure

    def _hand_to_cudf(self, plan: Any, _elapsed: int | None) -> None:
        """As `cudf_polars.execute_with_cudf`, but with our translator."""
        from cudf_polars import callback

        translated, options = self._translated(plan, upload=compacted)
        plan.set_udf(
            partial(
                callback._callback,
                translated,
                memory_resource=self.engine.memory_resource,
                config_options=options,
                timer=None,
            )
        )

    def _translated(
        self, plan: Any, upload: Callable[[pl.DataFrame], pl.DataFrame]
    ) -> tuple[Any, Any]:
        """cuDF's plan and its options."""
        from polars_spmd.streaming.gpu.plan_translator import PlanTranslator

        translator = PlanTranslator(plan, self.engine, upload)
        translated = translator.translate_ir()
        if not translator.errors:
            return translated, translator.config_options
        # Later errors tend to follow from the first.
        first = translator.errors[0]
        if isinstance(first, Differs):
            raise first
        raise Differs(f"cuDF cannot translate it ({_sentence(first)})")

    def make_current(self) -> None:
        """For this thread. cuDF translates on the current device, whichever the engine names."""
        from rmm._cuda import gpu

        gpu.setDevice(self.engine.device)


def _sentence(error: Exception) -> str:
    """Some print the whole plan."""
    text = textwrap.shorten(str(error), _LONGEST_CAUSE, placeholder=" [...]")
    return text.rstrip(".") or type(error).__name__
