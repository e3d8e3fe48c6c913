"""Makes the `spmd_engine`, on which small tables take the paths of large ones."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.engine.spmd.engine import SPMDEngine


def spreading_engine(comm: Communicator, options: Mapping[str, Any]) -> SPMDEngine:
    """Collective. It has no timeout, since the report on a hang says more than that error."""
    engine = SPMDEngine(comm, timeout=None, **options)
    runner = engine._runner
    # No table is kept on rank 0, or read whole by every rank, for being small.
    runner.settings = replace(
        runner.settings, spread_rows=0, replicated_bytes=0, eager_bytes=0, splits_evenly=True
    )
    return engine
