"""Runs Python under the environment's `mpirun`, and never leaves a process behind."""

import functools
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from polars_spmd.engine.launcher.mpiexec import find_launcher
from polars_spmd.engine.launcher.supervision import run_captured

PROJECT = Path(__file__).resolve().parents[2]

_PROGRESS_LINE = re.compile(
    r"^polars-spmd: \w+ at \S+(, \d+ s: |: \w+ after [\d.]+ s, ).*\n", re.MULTILINE
)

_launcher = functools.cache(find_launcher)


def run_script(
    source: str,
    ranks: int,
    *,
    timeout: float = 60.0,
    env: Mapping[str, str] | None = None,
    check: bool = True,
) -> subprocess.CompletedProcess[str]:
    """Run Python source code, which may be indented, on `ranks` ranks. See `run_python`."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "job.py")
        script.write_text(textwrap.dedent(source))
        return run_python([script], ranks, timeout=timeout, env=env, check=check)


def run_python(
    arguments: Sequence[str | Path],
    ranks: int,
    *,
    timeout: float = 60.0,
    env: Mapping[str, str] | None = None,
    check: bool = True,
) -> subprocess.CompletedProcess[str]:
    """Run `python *arguments` on `ranks` ranks, with `env` added to the environment.

    The job can import `tests` and `benchmarks`. Raises `AssertionError`, with the job's output, if
    it outlasts `timeout` or, under `check`, ends with a non-zero status. Progress lines are left
    out of the `stderr` that it returns.
    """
    command = [*_launcher().command(ranks), sys.executable, *map(str, arguments)]
    return run_command(command, timeout=timeout, env=env, check=check)


def run_command(
    command: Sequence[str | Path],
    *,
    timeout: float = 60.0,
    env: Mapping[str, str] | None = None,
    check: bool = True,
) -> subprocess.CompletedProcess[str]:
    """The same for a command that starts its ranks itself."""
    status, stdout, stderr = run_captured([*map(str, command)], environment(env), timeout)
    if status is None or (check and status != 0):
        problem = f"ran for over {timeout:g} s" if status is None else f"ended with {status}"
        raise AssertionError(f"the job {problem}\n--- stdout\n{stdout}\n--- stderr\n{stderr}")
    return subprocess.CompletedProcess(command, status, stdout, without_progress(stderr))


def without_progress(stderr: str) -> str:
    """Whether a query lasts long enough to show progress depends on the machine."""
    return _PROGRESS_LINE.sub("", stderr)


def environment(additions: Mapping[str, str] | None = None) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(PROJECT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **(additions or {})}
