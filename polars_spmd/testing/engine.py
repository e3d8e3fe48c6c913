"""Makes the `spmd_engine`, on which small tables take the paths of large ones."""

from collections.abc import Mapping
from typing import Any

from polars_spmd.collectives.api.communicator import Communicator
from polars_spmd.engine.spmd.engine import SPMDEngine
from polars_spmd.streaming.scans.even_split import EvenSplitSettings

# No table is kept on rank 0, or read whole by every rank, for being small.
_SPREAD: dict[str, Any] = {"spread_rows": 0, "replicated_bytes": 0, "eager_bytes": 0}


def spreading_engine(comm: Communicator, options: Mapping[str, Any]) -> SPMDEngine:
    """Collective. It has no timeout, since the report on a hang says more than that error."""
    engine = SPMDEngine(comm, timeout=None, **options)
    runner = engine._runner
    runner.settings = EvenSplitSettings(**vars(runner.settings) | _SPREAD)
    return engine
