"""Gives each rank's process a random seed of its own, derived from the one that the user set."""

from collections.abc import Sequence

import polars as pl

from polars_spmd.engine.agreement.process_state import ObservedState, draws_random_numbers
from polars_spmd.streaming.dsl.steps import Step
from polars_spmd.streaming.udfs.summary import THIS_PROCESS


def draw_apart(roots: Sequence[Step], by_rank: Sequence[ObservedState], rank: int) -> None:
    """After `pl.set_random_seed`, all ranks would draw the same numbers for their rows."""
    if rank != 0 and by_rank[0].process != THIS_PROCESS and draws_random_numbers(roots):
        bits = pl.Series([False, True]).sample(48, with_replacement=True)
        pl.set_random_seed(sum(bit << at for at, bit in enumerate(bits)) + rank)
