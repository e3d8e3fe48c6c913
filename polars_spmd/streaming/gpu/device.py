"""The GPU that a rank has taken: what cuDF can translate, and the one place that launches work."""

import copy
import textwrap
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import polars as pl

from polars_spmd.streaming.gpu.differences import difference, relabelled

# libcudf uses one device in a process, so this is that device's lock.
_IN_USE = threading.Lock()
_LONGEST_CAUSE = 160


class DeviceFull(Exception):
    """The work needs more memory than the device has, or more rows than a cuDF column holds."""


@dataclass(frozen=True)
class Device:
    # It names the device, uses the in-memory executor, and never falls back by itself.
    engine: pl.GPUEngine
    # The bytes of device memory that one piece of work may plan with.
    room: int
    # The user's `raise_on_fail`.
    forbids_cpu: bool = False

    def refusal(self, plan: Any) -> str | None:
        """Why cuDF cannot give Polars' answer to an optimised plan, if it cannot."""
        from cudf_polars import Translator

        self.make_current()
        translator = Translator(plan, self.engine)
        translated = translator.translate_ir()
        if not translator.errors:
            return difference(translated)
        # Later errors tend to follow from the first.
        return f"cuDF cannot translate it ({_sentence(translator.errors[0])})"

    def collect(
        self, frame: pl.LazyFrame, optimizations: pl.QueryOptFlags, check: Callable[[], None]
    ) -> pl.DataFrame:
        """The only time that the device is held. A frame never waits for another rank.

        `check` may raise, if the work is no longer wanted once its turn has come.
        """
        # Polars must not drop the order that `unique` is told to keep here: see `Distinct`.
        optimizations = copy.copy(optimizations)
        optimizations.check_order_observe = False
        with _IN_USE:
            check()
            self.make_current()
            try:
                rows = frame.collect(engine=self.engine, optimizations=optimizations)
                return relabelled(rows, frame)
            except (MemoryError, OverflowError) as error:
                if isinstance(error, OverflowError) and "column size limit" not in str(error):
                    raise
                cause = _sentence(error)
        # Not from the handler: its traceback holds the device's buffers.
        raise DeviceFull(cause)

    def make_current(self) -> None:
        """For this thread. cuDF translates on the current device, whichever the engine names."""
        from rmm._cuda import gpu

        gpu.setDevice(self.engine.device)


def _sentence(error: Exception) -> str:
    """Some print the whole plan."""
    text = textwrap.shorten(str(error), _LONGEST_CAUSE, placeholder=" [...]")
    return text.rstrip(".") or type(error).__name__
