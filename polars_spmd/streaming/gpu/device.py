"""Checks and runs plans on a rank's GPU through cudf-polars, and copies frames there and back."""

import textwrap
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import polars as pl

from polars_spmd.streaming.gpu.conditions import Differs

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
                return _relabelled(rows, frame.collect_schema())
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

        translated, options = self._translated(plan, upload=_compacted)
        arguments = {"memory_resource": self.engine.memory_resource, "config_options": options}
        plan.set_udf(partial(callback._callback, translated, **arguments, timer=None))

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


def _compacted(rows: pl.DataFrame) -> pl.DataFrame:
    """cuDF uploads, for each chunk, all the buffers that its strings point into."""
    rows = rows.rechunk()
    return pl.DataFrame([_copied(each) if _has_slack(each) else each for each in rows])


def _has_slack(column: pl.Series) -> bool:
    if pl.String not in pl.datatypes.unpack_dtypes(column.dtype):
        return False
    held = column.to_arrow(compat_level=pl.CompatLevel.newest()).get_total_buffer_size()
    # `estimated_size` counts only the characters, and a view takes 16 bytes.
    return bool(held > 1.25 * (column.estimated_size() + 16 * len(column)))


def _copied(column: pl.Series) -> pl.Series:
    # Gathering leaves out the items of other lists, and the oldest layout those of other strings.
    own = column.gather(pl.int_range(len(column), eager=True))
    return pl.Series(column.name, own.to_arrow(compat_level=pl.CompatLevel.oldest()))


def _relabelled(rows: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """cuDF's `rows`, with the precisions and time zones that Polars gives them.

    They are no part of cuDF's own types, so it skips a cast that changes nothing else.
    """
    if rows.columns == schema.names():
        names = [name for name, dtype in rows.schema.items() if dtype in (pl.Decimal, pl.Datetime)]
        rows = rows.with_columns(rows[name].cast(schema[name]) for name in names)
    if rows.schema != schema:
        raise Differs("cuDF has given other columns or types than Polars declares")
    return rows
