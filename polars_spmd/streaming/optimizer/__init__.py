"""Rewrites that Polars cannot make for us, because they cross an exchange."""

from collections.abc import Sequence

from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.optimizer.columns import drop_unused_columns
from polars_spmd.streaming.optimizer.order import mark_ordered
from polars_spmd.streaming.optimizer.predicates import push_down_predicates
from polars_spmd.streaming.optimizer.sharing import unshare_sources
from polars_spmd.streaming.optimizer.slices import push_down_slices
from polars_spmd.streaming.runtime.settings import Settings


def optimize(results: Sequence[Operator], settings: Settings) -> None:
    """Change the plan under `results` in place."""
    unshare_sources(results)
    push_down_slices(results, settings.top_k_rows)
    push_down_predicates(results)
    drop_unused_columns(results)
    mark_ordered(results)
