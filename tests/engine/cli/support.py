"""Shared by the tests of the command."""

import contextlib
import subprocess
import sys
import textwrap
from pathlib import Path

from polars_spmd.engine.launcher.supervision import ProcessTree
from tests.support.mpi_launch import environment, run_command

COMMAND = [sys.executable, "-m", "polars_spmd"]
RANK = 'import os, sys; rank = int(os.environ.get("PMI_RANK") or os.environ["PMIX_RANK"])\n'


def polars_spmd(*arguments, **options):
    return run_command([*COMMAND, *arguments], check=False, **options)


@contextlib.contextmanager
def started(command, **variables):
    """A job to steer while it runs, and its `ProcessTree`. Nothing of it is left afterwards."""
    with subprocess.Popen(
        [*map(str, command)],
        env=environment(variables),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        tree = ProcessTree(job.pid)
        try:
            yield job, tree
        finally:
            tree.kill()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def write_ranked_script(folder, source):
    """One that knows its `rank`, and has imported `os` and `sys`."""
    return write_script(folder, RANK + textwrap.dedent(source))


def write_script(folder, source):
    script = folder / "job.py"
    script.write_text(textwrap.dedent(source))
    return script


def write_program(path, shell):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{textwrap.dedent(shell)}\n")
    path.chmod(0o755)
    return path
