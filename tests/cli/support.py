"""Shared by the tests of the command."""

import sys
import textwrap

from tests.mpi_launch import run_command

COMMAND = [sys.executable, "-m", "polars_spmd"]


def polars_spmd(*arguments, **options):
    return run_command([*COMMAND, *arguments], check=False, **options)


def write_script(folder, source):
    script = folder / "job.py"
    script.write_text(textwrap.dedent(source))
    return script


def write_program(path, shell):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{textwrap.dedent(shell)}\n")
    path.chmod(0o755)
    return path
