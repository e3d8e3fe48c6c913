"""Runs Python under the environment's `mpirun`, and never leaves a process behind."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent

# Open MPI needs these to run in a container and on few cores. MPICH ignores them.
_OPEN_MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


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
    it outlasts `timeout` or, under `check`, ends with a non-zero status.
    """
    command = [mpirun(), "-n", str(ranks), sys.executable, *map(str, arguments)]
    path = os.pathsep.join(filter(None, [str(PROJECT), os.environ.get("PYTHONPATH")]))
    environment = {**_OPEN_MPI_SETTINGS, **os.environ, "PYTHONPATH": path, **(env or {})}
    # Files rather than pipes: a stopped rank would keep a pipe open, and its reader waiting.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        job = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=environment
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(timeout)
        finally:
            has_hung = job.poll() is None
            if has_hung:
                _kill_with_descendants(job)
        out.seek(0)
        err.seek(0)
        stdout, stderr = (stream.read().decode(errors="replace") for stream in (out, err))
    if has_hung or (check and job.returncode != 0):
        problem = f"ran for over {timeout:g} s" if has_hung else f"ended with {job.returncode}"
        raise AssertionError(f"the job {problem}\n--- stdout\n{stdout}\n--- stderr\n{stderr}")
    return subprocess.CompletedProcess(command, job.returncode, stdout, stderr)


def mpirun() -> str:
    """The launcher beside this interpreter, even if its environment is not activated."""
    found = shutil.which("mpirun", path=Path(sys.executable).parent) or shutil.which("mpirun")
    if found is None:
        raise FileNotFoundError("no mpirun; install the `mpich` extra")
    return found


def _kill_with_descendants(job: subprocess.Popen[bytes]) -> None:
    # The launcher starts each rank in a session of its own, so its process group is not enough.
    pids = [job.pid]
    for pid in pids:
        pids.extend(_children_of(pid))
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    job.wait()


def _children_of(parent: int) -> list[int]:
    children = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            # The fields after the command's name, which may itself hold spaces and brackets.
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == parent:
                children.append(int(stat.parent.name))
    return children
