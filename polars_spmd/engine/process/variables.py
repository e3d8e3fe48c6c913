"""Decides which environment variables go where. It imports only the standard library."""

import functools
import re

from polars_spmd.engine.process.children import THREAD_VARIABLES

_DEVICES = r"\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|CUDA_DEVICE_ORDER"
# These describe one host or login, and would mislead a rank on another.
_LOCAL = r"_|HOSTNAME|DISPLAY|(OLD)?PWD|SHLVL|(SSH|SLURMD?)_.*"
_OF_A_LAUNCHER = re.compile(r"(PMIX?|OMPI_COMM_WORLD)_.*")
_OF_A_HOST = re.compile(f"{_LOCAL}|{_DEVICES}")
_FIXED = re.compile(
    "|".join([_DEVICES, *THREAD_VARIABLES, r"POLARS_\w*THREAD\w*", "PYTHONHASHSEED"])
    + r"|_POLARS_SPMD_\w+|POLARS_OOC_MEMORY_\w+|POLARS_OVERRIDE_TOTAL_MEMORY\w*"
    # `DriverEnvironment` sends this one.
    + "|TZ"
)
# They say where the driver's queries go, and would send a worker's fragments there too.
_OF_THE_DRIVER = re.compile(r"POLARS_ENGINE_AFFINITY|POLARS_QUERY_MONITORING\w*")
_FOR_A_LAUNCHER = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|LANG|LC_\w+|TMPDIR|(DY)?LD_LIBRARY_PATH|PYTHONHOME|KRB5CCNAME"
    r"|(SSH|SLURM|SRUN|PBS|LSB|LSF|PE|SGE|JOB|COBALT|LOADL|PALS|FLUX)_\w+|NSLOTS|NHOSTS|ARC"
    r"|(HYDRA|MPIEXEC|MPICH|MPIR|I_MPI|OMPI|OPAL|ORTE|PRTE|PMIX|HWLOC)_\w+"
)
_SECRET = re.compile(r"JWT|TOKEN|SECRET|PASSW|CREDENTIAL")


def belongs_to_host(name: str) -> bool:
    """Whether a worker on another host keeps the value that it has there."""
    return _OF_A_HOST.fullmatch(name) is not None


def is_inherited(name: str, *, is_local: bool) -> bool:
    """Whether a worker starts with the driver's value."""
    if _OF_THE_DRIVER.fullmatch(name) or _OF_A_LAUNCHER.fullmatch(name):
        return False
    return is_local or re.fullmatch(_LOCAL, name) is None


@functools.lru_cache(4096)
def is_followed(name: str, *, is_local: bool) -> bool:
    """Whether a worker also sees the driver's later changes to it."""
    return is_inherited(name, is_local=is_local) and _FIXED.fullmatch(name) is None


def is_for_a_launcher(name: str) -> bool:
    """Launchers send their environment in clear, so they get only what they need."""
    return _FOR_A_LAUNCHER.fullmatch(name) is not None and _SECRET.search(name) is None
