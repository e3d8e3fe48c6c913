"""Defines `cudf_engine`, which checks packages and options on all ranks and makes the engine."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from polars_spmd.collectives.api.communicator import Communicator, endpoint_of, operation_at
from polars_spmd.collectives.bootstrap.launch import abandon, duplicate, valid_timeout
from polars_spmd.common.errors import SPMDError
from polars_spmd.engine.base.options import DEFAULT_TIMEOUT, require_equal, timeout_for_joining
from polars_spmd.engine.cudf import device
from polars_spmd.streaming.gpu.device import CUDF_VERSION

if TYPE_CHECKING:
    from mpi4py import MPI

    from polars_spmd.engine.cudf.internals import CudfEngine

_INSTALL = "install 'polars-spmd[gpu]'"


def cudf_engine(comm: "Communicator | MPI.Intracomm | None" = None, **options: Any) -> "CudfEngine":
    """cudf-polars' streaming SPMD engine over the ranks of `comm`, each on a GPU of its own.

    Unlike `SPMDEngine`, in-memory frames and results are rank-local: a query returns this rank's
    part. Creating and closing it are collective. Open scopes for its queries on `engine.spmd_comm`.

    Args:
        comm: As for `SPMDEngine`.
        options: `timeout` as for `SPMDEngine`, and the fields of cudf-polars' `StreamingOptions`.
            `raise_on_fail` is true by default.
    """
    timeout = options.pop("timeout", DEFAULT_TIMEOUT)
    problem: Exception | None = None
    try:
        valid_timeout(timeout)
        # Before joining, which loads MPI: that may bring its own UCX, and start CUDA.
        _load_packages()
        from polars_spmd.engine.cudf import internals

        settings = internals.read_options(options)
    except Exception as error:
        problem = error
    # Even a rank that cannot go on joins, so that the others hear why.
    ranks = duplicate(comm, timeout=timeout_for_joining(timeout))
    try:
        if problem is not None:
            # Ranks that have different problems still raise the same one.
            operation_at(ranks, endpoint_of(ranks).take("cudf_engine")).finish(problem)
        require_equal(ranks.allgather(internals.planning_options(settings)))
        return internals.CudfEngine(ranks, settings)
    except BaseException as error:
        abandon(ranks, error)
        raise


def _load_packages() -> None:
    _import("cuda.bindings")
    device.claim()
    for name in ("rapidsmpf", "cudf_polars"):
        version = _import(name).__version__
        if not version.startswith(f"{CUDF_VERSION}."):
            raise SPMDError(
                f"cudf_engine reaches into {name} {CUDF_VERSION}, but this is {version}; {_INSTALL}"
            )


def _import(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        if "undefined symbol" in str(error) and "mpi4py.MPI" in sys.modules:
            remedy = (
                "MPI has already loaded an older UCX than rapidsmpf's. Call cudf_engine() before "
                "anything else uses MPI, or begin the program with `import rapidsmpf`"
            )
        else:
            remedy = _INSTALL
        raise SPMDError(f"cudf_engine cannot load {name} ({error}): {remedy}") from error
