"""Finds the `mpiexec` that belongs to mpi4py's MPI library, and builds its command line."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from polars_spmd.common.errors import CommandError
from polars_spmd.engine.launcher import loopback
from polars_spmd.engine.launcher.placement import is_this_host

# MPICH's launcher also starts the libraries that derive from MPICH, such as MVAPICH and Intel's.
Dialect = Literal["MPICH", "Open MPI"]

INSTALL_MPI = (
    "Install 'polars-spmd[mpich]', which brings MPI along. To use the cluster's own MPI instead, "
    "install 'polars-spmd[mpi]' and load it, as with `module load openmpi`"
)

# Debian adds a suffix, so that both kinds can be installed.
_NAMES = ("mpiexec", "mpirun", "mpiexec.openmpi", "mpiexec.hydra")

# In a process of its own: a broken library may crash, and a loaded one cannot be unloaded.
_DESCRIBE_LIBRARY = """
import json, re, mpi4py, psutil
mpi4py.rc.initialize = False
from mpi4py import MPI
maps = psutil.Process().memory_maps() if psutil.LINUX else []
path = next((each.path for each in maps if re.search(r"/libmpi(ch|_\\w+)?\\.so", each.path)), None)
name, version = MPI.get_vendor()
print(json.dumps([name, ".".join(map(str, version)), path]))
"""


@dataclass(frozen=True)
class MpiLibrary:
    """The MPI implementation that mpi4py loads. `path` is its shared library, where known."""

    name: str
    version: str
    path: str | None

    @property
    def dialect(self) -> Dialect:
        return "Open MPI" if self.name == "Open MPI" else "MPICH"

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


@dataclass(frozen=True)
class Mpiexec:
    """An MPI launcher program. Its `dialect` decides which options and signals it takes."""

    path: str
    dialect: Dialect
    version: str

    def command(
        self,
        ranks: int,
        *,
        hosts: Mapping[str, int] | None = None,
        variables: Iterable[str] = (),
        output: Literal["default", "labelled", "immediate"] = "default",
    ) -> list[str]:
        """What goes before the program. `variables` are the names that other hosts must get too."""
        if self.dialect == "MPICH":  # It passes on all variables.
            flags = ["-prepend-rank"] if output == "labelled" else []
        else:
            # By default it refuses more ranks than cores, and pins a rank's threads to one core.
            flags = ["--oversubscribe", "--bind-to", "none"]
            flags += ["--allow-run-as-root"] if os.geteuid() == 0 else []
            flags += ["--tag-output"] if output == "labelled" else []
            if output == "immediate" and not self.version.startswith(("3.", "4.")):
                flags += ["--output", ":raw"]  # Or it holds back a prompt or a progress bar.
            flags += [word for name in variables for word in ("-x", name)]
        if hosts:
            flags += ["-hosts" if self.dialect == "MPICH" else "--host"]
            flags += [",".join(f"{host}:{count}" for host, count in hosts.items())]
        before = loopback.command(self.dialect) if is_this_host(hosts or ()) else []
        return [*before, self.path, *flags, "-n", str(ranks)]


def find_library() -> MpiLibrary:
    """The MPI library that mpi4py loads in this interpreter."""
    probe = _capture([sys.executable, "-P", "-c", _DESCRIBE_LIBRARY])
    if probe.returncode == 0:
        return MpiLibrary(*json.loads(probe.stdout.splitlines()[-1]))
    if "No module named 'mpi4py'" in probe.stderr:
        raise CommandError(f"MPI is not installed. {INSTALL_MPI}")
    errors = re.findall(r"^\w+Error: (.*)", probe.stderr, re.MULTILINE)
    cause = errors[-1] if errors else probe.stderr.strip() or f"status {probe.returncode}"
    raise CommandError(f"mpi4py finds no MPI library that works ({cause}). {INSTALL_MPI}")


def find_launcher(library: MpiLibrary | None = None) -> Mpiexec:
    """Another library's launcher would start ranks that cannot find each other."""
    library = library or find_library()
    found = []
    for launcher in filter(None, map(identify, _candidates(library))):
        if (launcher.dialect, launcher.version) == (library.dialect, library.version):
            return launcher
        found.append(launcher)
    for launcher in found:
        if launcher.dialect == library.dialect:
            return launcher
    other = f" ({found[0].path} belongs to {found[0].dialect})" if found else ""
    raise CommandError(
        f"mpi4py uses {library}, but no mpiexec of that library was found{other}. Put its `bin` "
        "folder on PATH, start the job with the cluster's own launcher, such as srun, or install "
        "'polars-spmd[mpich]', which brings a library and its launcher"
    )


def identify(path: str) -> Mpiexec | None:
    """`None` for a launcher of an unknown kind, or a broken one."""
    text = _capture([path, "--version"]).stdout
    version = match[0] if (match := re.search(r"\d+\.\d+(\.\d+)?", text)) else ""
    if re.search(r"Open MPI|OpenRTE", text):
        return Mpiexec(path, "Open MPI", version)
    if re.search(r"HYDRA|Intel\(R\) MPI", text):
        return Mpiexec(path, "MPICH", version)
    return None


def _candidates(library: MpiLibrary) -> Iterator[str]:
    """Beside the library, in this environment, which need not be activated, and on PATH."""
    beside = [str(Path(library.path).parent.parent / "bin")] if library.path else []
    for folder in dict.fromkeys([*beside, sysconfig.get_path("scripts"), *os.get_exec_path()]):
        for name in _NAMES:
            if path := shutil.which(name, path=folder):
                # Open MPI finds itself on other hosts only if it was started by its full path.
                yield os.path.abspath(path)


def _capture(command: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))
