"""What rank 0 shows while a query takes long."""

import io
import os
import pty
import re
import subprocess
import sys
import termios
import threading
from contextlib import redirect_stderr, suppress

import polars as pl
import pytest
from tqdm.utils import disp_len

import polars_spmd as spmd
from polars_spmd.engine.profiling import progress
from tests.collectives.support import PATIENCE, eventually
from tests.engine.profiling.support import AWKWARD
from tests.engine.support import assert_usable, held_table
from tests.support.mpi_launch import environment, without_progress
from tests.support.ranks import on_ranks


class Terminal(io.StringIO):
    def isatty(self):
        return True


def screen_after(output):
    """The lines that a terminal would show, and the cursor's line and column."""
    lines, row, column = [[]], 0, 0
    for token in re.findall(r"\x1b\[A|.|\n", output):
        if token == "\x1b[A":
            row -= 1
        elif token in "\r\n":
            row, column = row + (token == "\n"), 0
            lines += [[]] * (row == len(lines))
        else:
            assert token.isprintable()
            lines[row][column : column + 1] = token
            column += 1
    return [text for line in lines if (text := "".join(line).rstrip())], (row, column)


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", 0.0)
    monkeypatch.setattr(progress, "_REFRESH", 0.01)
    monkeypatch.setenv("TERM", "xterm")


def held_until(engine, is_shown):
    return held_table(engine, lambda _seconds: eventually(is_shown))


def test_short_queries_show_nothing_and_share_one_thread(monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", PATIENCE)

    def work(engine):
        threads = set()
        for _ in range(3):
            assert_usable(engine)
            threads.add(engine._runner.history._progress._thread)
        return threads

    with redirect_stderr(Terminal()) as terminal:
        (thread,), others = on_ranks(work, 2)
    assert others == {None}
    assert not thread.is_alive()
    assert terminal.getvalue() == ""


@pytest.mark.usefixtures("at_once")
def test_a_log_gets_plain_lines_from_rank_0(monkeypatch):
    monkeypatch.setattr(progress, "_SHORTEST_SILENCE", 0.01)
    waiting = (
        r"polars-spmd: collect at test_progress.py:\d+, \d+ s: \d of 2 fragments done, waiting"
    )

    def work(engine):
        table = held_until(engine, lambda: engine.rank == 0 or re.search(waiting, log.getvalue()))
        table.collect(engine=engine)

    with redirect_stderr(io.StringIO()) as log:
        on_ranks(work, 2)
    *lines, last = log.getvalue().splitlines()
    assert all(line.isprintable() and "done after" not in line for line in lines)
    assert re.search(r": done after [\d.]+ s, [\d.]+ s of it waiting for other ranks$", last)
    # Tests of jobs rely on this to drop these lines, and nothing else.
    others = "polars-spmd: rank 1 is ending the job: lost\njob.py:3: UserWarning: odd\n"
    assert without_progress(log.getvalue() + others) == others


@pytest.mark.usefixtures("at_once")
@pytest.mark.parametrize("ending", ["success", "failure", "cancellation"])
def test_bars_for_concurrent_queries_leave_the_terminal_tidy(ending):
    release = threading.Event()

    def wait(seconds):
        assert release.wait(seconds)
        if ending == "failure":
            raise ValueError("no rows today")

    def shows_all():
        bars = screen_after(terminal.getvalue())[0]
        return len(bars) == 4 and "(and 1 more)" in bars[3] and "fragment 0" in bars[0]

    with redirect_stderr(Terminal()) as terminal, spmd.SPMDEngine() as engine:
        tables = [held_table(engine, wait).select(pl.col("n").alias(AWKWARD)) for _ in range(5)]
        handles = [table.collect(engine=engine, background=True) for table in tables]
        eventually(shows_all)
        assert all(len(bar) < 80 for bar in screen_after(terminal.getvalue())[0])
        for handle in handles if ending == "cancellation" else ():
            handle.cancel()
        release.set()
        for handle in handles:
            with suppress(ValueError, pl.exceptions.ComputeError, spmd.QueryCancelledError):
                handle.fetch_blocking()
        assert screen_after(terminal.getvalue()) == ([], (0, 0))
        assert engine.profiles()["status"].n_unique() == 1


@pytest.mark.usefixtures("at_once")
def test_lines_fit_a_terminal_of_80_columns(monkeypatch):
    monkeypatch.setattr(progress, "_SHORTEST_SILENCE", 0.01)

    def work(engine):
        table = held_until(engine, lambda: "fragment 0" in terminal.getvalue())
        table.select(pl.col("n").alias("\N{CJK UNIFIED IDEOGRAPH-5217}" * 60)).collect(
            engine=engine
        )

    with redirect_stderr(Terminal()) as terminal:
        on_ranks(work, 3, progress="lines")
    *_, last = lines = terminal.getvalue().splitlines()
    assert max(map(disp_len, lines)) in (78, 79)
    assert last.endswith("s waiting")
    assert without_progress(terminal.getvalue()) == ""


@pytest.mark.usefixtures("at_once")
def test_a_notebook_gets_one_bar():
    output = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    with redirect_stderr(output), spmd.SPMDEngine() as engine:
        tables = [held_until(engine, lambda: "(and 1 more)" in output.getvalue()) for _ in "ab"]
        for handle in [table.collect(engine=engine, background=True) for table in tables]:
            handle.fetch_blocking()
    assert "\n" not in output.getvalue()
    assert screen_after(output.getvalue()) == ([], (0, 0))


@pytest.mark.usefixtures("at_once")
def test_ranks_may_differ_in_the_option_and_rank_0_decides():
    def run(comm):
        with spmd.SPMDEngine(comm, progress="bars" if comm.rank else False) as engine:
            assert_usable(engine)
            assert engine._runner.history._progress._thread is None

    with redirect_stderr(Terminal()) as terminal:
        spmd.run_threads(run, 2)
    assert terminal.getvalue() == ""


def test_a_wrong_option_on_one_rank_fails_all():
    def run(comm):
        with pytest.raises(ValueError, match="progress must be True, False, 'bars' or 'lines'"):
            spmd.SPMDEngine(comm, progress="yes" if comm.rank else True)

    spmd.run_threads(run, 2)


@pytest.mark.usefixtures("at_once")
@pytest.mark.parametrize("style", ["bars", "lines"])
def test_a_broken_stderr_fails_no_query(style):
    was_written = threading.Event()

    class Broken(io.StringIO):
        def write(self, _text):
            was_written.set()
            raise BrokenPipeError

    with redirect_stderr(Broken()), spmd.SPMDEngine(progress=style) as engine:
        assert held_table(engine, was_written.wait).collect(engine=engine).item() == 0


JOB = """
import pathlib, sys
import polars_spmd as spmd
from polars_spmd.engine.profiling import progress
from tests.collectives.support import eventually
from tests.engine.support import held_table

progress._DELAY, progress._REFRESH = 0.0, 0.01
with spmd.SPMDEngine() as engine:
    table = held_table(engine, lambda _: eventually(pathlib.Path(sys.argv[1]).exists))
    table.collect(engine=engine)
    if engine.rank == 0:
        print("ranks", engine.profiles()["rank"].unique().sort().to_list(), file=sys.stderr)
"""


def test_the_launcher_tells_rank_0_of_its_terminal(tmp_path):
    script, seen = tmp_path / "job.py", tmp_path / "seen"
    script.write_text(JOB)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 50))
    command = [sys.executable, "-m", "polars_spmd", "run", "-n", "2", script, seen]
    output = b""
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stderr=theirs, env=environment({"TERM": "xterm"})
    ) as job:
        os.close(theirs)
        try:
            with suppress(OSError):  # Linux reports the end of a terminal's output so.
                while chunk := os.read(ours, 4096):
                    output += chunk
                    if b"| 0/2 00:" in output:
                        seen.touch()
            assert job.wait(PATIENCE) == 0
        finally:
            job.terminate()
            os.close(ours)
    assert max(map(len, output.decode().split("\r"))) == 49
    assert screen_after(output.decode())[0] == ["ranks [0, 1]"]
