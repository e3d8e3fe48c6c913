"""Shows on stderr how far the queries that take long have come."""

import contextlib
import os
import stat
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal

from polars_spmd.common.sizes import show_size
from polars_spmd.streaming.runtime.records import Profile

ProgressOption = bool | Literal["bars", "lines"]

# A launcher that passes stderr on to a terminal through a pipe sets this to the terminal's width.
TERMINAL_COLUMNS = "POLARS_SPMD_TERMINAL_COLUMNS"

# All in seconds. A query shows nothing until it has run for the first.
_DELAY = 3.0
_REFRESH = 0.25
# The time between a query's lines doubles from the first to the second.
_SHORTEST_SILENCE = 10.0
_LONGEST_SILENCE = 120.0
# The thread ends this long after the last query.
_IDLE = 10.0

_MOST_BARS = 4
_USUAL_COLUMNS = 80
_NOTEBOOK_COLUMNS = 110
_LONGEST_PLACE = 16
# Left free for a launcher to start the line with "[0] ".
_LABEL_COLUMNS = 4


def check_progress(option: object) -> None:
    if not isinstance(option, bool) and option not in ("bars", "lines"):
        raise ValueError(f"progress must be True, False, 'bars' or 'lines', not {option!r}")


class Progress:
    """Shows progress bars or lines. Its own thread polls the queries, which do no work for it."""

    def __init__(self, option: ProgressOption, running: Callable[[float], list[Profile]]) -> None:
        """`running(seconds)` gives the queries that have run for so long, oldest first."""
        self._option = option
        self._running = running
        self._is_closed = threading.Event()
        if option is False:
            self._is_closed.set()
        self._display: _Bars | _Lines | None = None
        # Two locks, so that a terminal which takes no output holds up no short query.
        self._drawing = threading.Lock()
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None
        self._quiet_seconds = 0.0

    def watch(self) -> None:
        """A query has begun."""
        if self._is_closed.is_set():
            return
        with self._starting:
            self._quiet_seconds = 0.0
            if self._thread is None:
                thread = threading.Thread(target=self._follow, name="spmd-display", daemon=True)
                with contextlib.suppress(RuntimeError):  # The system has no more threads.
                    thread.start()
                    self._thread = thread

    def end(self, seconds: float, profile: Callable[[], Profile]) -> None:
        """A query is no longer running. Its bar is gone before its caller prints anything."""
        if seconds >= _DELAY and not self._is_closed.is_set():
            self._draw(ended=profile())

    def close(self) -> None:
        self._is_closed.set()
        if (thread := self._thread) is not None:
            thread.join(_DELAY)

    def _follow(self) -> None:
        while not self._is_closed.wait(_REFRESH):
            self._draw()
            is_busy = bool(self._running(0.0))
            with self._starting:
                self._quiet_seconds = 0.0 if is_busy else self._quiet_seconds + _REFRESH
                if self._quiet_seconds >= _IDLE:
                    self._thread = None
                    return
        self._draw()

    def _draw(self, ended: Profile | None = None) -> None:
        # A stderr that is closed or gone is no reason for a query to fail.
        with self._drawing, contextlib.suppress(OSError, ValueError):
            profiles = [] if self._is_closed.is_set() else self._running(_DELAY)
            if profiles and self._display is None and sys.stderr is not None:
                has_bars = self._option == "bars" or (self._option is True and _is_interactive())
                self._display = _Bars() if has_bars else _Lines()
            if self._display is not None:
                self._display.show(profiles, ended)


class _Lines:
    def __init__(self) -> None:
        # For each query that has had a line: the age at which the next is due, and the gap to it.
        self._due: dict[str, tuple[float, float]] = {}

    def show(self, profiles: Sequence[Profile], ended: Profile | None) -> None:
        lines, width = [], _line_width()
        if ended is not None and ended.query in self._due:
            del self._due[ended.query]
            lines.append(summary(ended, is_brief=width is not None))
        for each in profiles:
            due, gap = self._due.get(each.query, (0.0, _SHORTEST_SILENCE / 2))
            if each.seconds >= due:
                gap = min(2 * gap, _LONGEST_SILENCE)
                self._due[each.query] = each.seconds + gap, gap
                form = "{} of {} fragments done, " if width is None else "{}/{}, "
                done = form.format(each.fragments_done, each.fragments)
                title = f"{_title(each, is_brief=width is not None)}, {each.seconds:.0f} s"
                lines.append(f"{title}: {done if each.fragments else ''}{_activity(each)}")
        if lines:
            sys.stderr.write(
                "".join(_fitted(f"polars-spmd: {line}", width) + "\n" for line in lines)
            )
            sys.stderr.flush()


class _Bars:
    """Bars belong to places on the screen and not to queries, so they never leave a gap."""

    def __init__(self) -> None:
        from tqdm import tqdm

        class Bar(tqdm):  # type: ignore[type-arg]
            monitor_interval = 0  # No thread.

        self._new_bar = Bar
        self._bars: list[Any] = []

    def show(self, profiles: Sequence[Profile], _ended: Profile | None) -> None:
        # A notebook can rewrite a line, but cannot go up to an earlier one.
        shown = profiles[: 1 if _is_notebook() else _MOST_BARS]
        while len(self._bars) > len(shown):
            self._bars.pop().close()
        for at, each in enumerate(shown):
            more = len(profiles) - len(shown) if each is shown[-1] else 0
            done = f" {each.fragments_done}/{each.fragments}" if each.fragments else ""
            text = f"{done} {self._new_bar.format_interval(each.seconds)} "
            text += _name(each) + each.location
            text += f" (and {more} more): " if more else ": "
            if at == len(self._bars):
                self._bars.append(self._open_bar())
            bar = self._bars[at]
            bar.n, bar.total, bar.ncols = each.fragments_done, each.fragments or 1, _columns() - 1
            bar.set_description_str(text + _activity(each))

    def _open_bar(self) -> Any:
        # No estimate of the time left: fragments differ too much in length.
        layout = "|{bar:12}|{desc}"
        return self._new_bar(
            total=1, leave=False, bar_format=layout, ncols=_columns() - 1, nrows=20
        )


def summary(profile: Profile, *, is_brief: bool = False) -> str:
    """One line about a query that has ended."""
    waited = sum(step.waiting_seconds for step in profile.steps)
    text = f"{_title(profile, is_brief=is_brief)}: {profile.status} after {profile.seconds:.1f} s"
    waiting = "waiting" if is_brief else "of it waiting for other ranks"
    text += f", {waited:.1f} s {waiting}{_disk_use(profile)}"
    return text if profile.error is None else f"{text}: {profile.error}"


def _title(profile: Profile, *, is_brief: bool) -> str:
    place = profile.location
    if is_brief and len(place) > _LONGEST_PLACE:
        place = "..." + place[3 - _LONGEST_PLACE :]
    return f"{profile.call} {_name(profile)}at {place}"


def _name(profile: Profile) -> str:
    return "" if profile.name is None else f"'{profile.name}' "


def _fitted(line: str, width: int | None) -> str:
    from tqdm.utils import disp_len, disp_trim  # They know which characters take two columns.

    return line if width is None or disp_len(line) <= width else disp_trim(line, width - 3) + "..."


def _line_width() -> int | None:
    """`None` for a file. A pipe may well end in a terminal, as a launcher's does."""
    try:
        if stat.S_ISREG(os.fstat(sys.stderr.fileno()).st_mode):
            return None
    except (AttributeError, OSError, ValueError):
        if not sys.stderr.isatty():
            return None
    return _columns() - (1 if _is_interactive() else _LABEL_COLUMNS)


def _activity(profile: Profile) -> str:
    if not profile.spans:
        return ""
    span = profile.spans[-1]
    step = profile.steps[span.step]
    if step.fragment is None and step.exchange is None:
        return step.description
    title = f"waiting in {step.title}" if span.is_waiting else step.title
    rows = f", {step.rows:,} rows" if step.rows else ""
    return f"{title}{rows}{_disk_use(profile)}: {step.description}"


def _disk_use(profile: Profile) -> str:
    spilled = sum(step.spilled_bytes for step in profile.steps)
    reused = f", {profile.reused_rows:,} saved rows reused" if profile.reused_rows else ""
    return reused + (f", {show_size(spilled)} spilled" if spilled else "")


def _is_interactive() -> bool:
    if _is_notebook():
        return True
    is_passed_on = TERMINAL_COLUMNS in os.environ and sys.stderr is sys.__stderr__
    return (is_passed_on or sys.stderr.isatty()) and os.environ.get("TERM") != "dumb"


def _is_notebook() -> bool:
    return type(sys.stderr).__module__.startswith(("ipykernel.", "marimo."))


def _columns() -> int:
    if _is_notebook():
        return _NOTEBOOK_COLUMNS
    # First, since `mpirun` may give a rank a terminal of its own, whose size means nothing.
    if (told := os.environ.get(TERMINAL_COLUMNS, "")).isdecimal() and int(told):
        return int(told)
    with contextlib.suppress(AttributeError, OSError, ValueError):
        return os.get_terminal_size(sys.stderr.fileno()).columns or _USUAL_COLUMNS
    return _USUAL_COLUMNS
