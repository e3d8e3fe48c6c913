"""The settings that a query runs with. Every rank must have the same."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import polars as pl

from polars_spmd.collectives.algorithms.all_to_all import DEFAULT_OPTIONS, ExchangeOptions

LocalEngine = Literal["streaming", "in-memory"]


class Device(Protocol):
    """A rank's GPU. `streaming/gpu/device.py` implements it."""

    @property
    def room(self) -> int:
        """The bytes of device memory that one piece of work may plan with."""

    @property
    def forbids_cpu(self) -> bool:
        """The user's `raise_on_fail`."""

    def refusal(self, plan: Any) -> str | None:
        """Why the device cannot give Polars' answer to an optimised plan, if it cannot."""

    def collect(
        self, frame: pl.LazyFrame, optimizations: pl.QueryOptFlags, check: Callable[[], None]
    ) -> pl.DataFrame:
        """Compute `frame` there. `check` raises if the work is no longer wanted by its turn."""


@dataclass(frozen=True)
class Settings:
    """The first three come from the user; tests set the rest to reach the paths of large data."""

    # For work on the CPU.
    local_engine: LocalEngine = "streaming"
    # Either every rank has its own, or none has any.
    device: Device | None = None
    # The largest table that a join may all-gather. It follows from the lowest `memory_limit`.
    gather_bytes: int = 1 << 30
    # As if the memory pool were always spent: every store spills, and every step works in pieces.
    always_spill: bool = False
    # The ranks' hosts, and how frames are encoded and routed.
    exchanges: ExchangeOptions = DEFAULT_OPTIONS
    # Rows of a batch on its way into an exchange.
    batch_rows: int = 1 << 18
    # A table with fewer rows stays on rank 0: spreading it would cost more than it saves.
    spread_rows: int = 1 << 12
    # A top-k of more rows than this is a full sort; up to here, each rank's best are merged.
    top_k_rows: int = 1 << 16
    # A source with this many rows for each rank is checked for failure batch by batch. A smaller
    # one ends within seconds anyway, and is spared the call into Python.
    stoppable_rows: int = 1 << 26
    # From this many rows for each rank, a shared engine can pause a fragment between batches.
    pausable_rows: int = 1 << 17
    join_strategy: Literal["by size", "shuffle", "all-gather", "prune"] = "by size"
    # Sources are sampled if one of them is stored in this many bytes.
    sampling_bytes: int = 1 << 22
    sample_rows: int = 1 << 13
    # A table is read by ranges of a key if no rank then reads more than this many times the mean.
    placement_slack: float = 1.2
    # Joins change their order if their cost then falls to this fraction.
    reordering_gain: float = 0.75
    # A rank reads this much more than its share of a join's side, to be spared an exchange.
    replicated_bytes: int = 1 << 22
    # Branches share one scan if their own would read this many times as much.
    sharing_gain: float = 2.5
    # A table of up to this size travels with the message that announces it, as in MPI.
    eager_bytes: int = 1 << 21
    # Up to this many keys, which every rank has, filter a scan as the list of an `is_in`.
    listed_keys: int = 1 << 16
    # Keys travel as they are if all ranks' copies have at most this many; else as a Bloom filter.
    exact_keys: int = 1 << 21
    # A key with fewer rows on a rank is never hot.
    hot_key_rows: int = 1 << 12
    # A scan with fewer rows for each rank is over before taking another rank's would pay.
    stealing_rows: int = 1 << 20
    # Set for a query with UDFs on the CPU.
    balances_udfs: bool = False
    # An aggregation of fewer rows for each rank is not worth asking whether it will shrink them.
    partial_aggregation_rows: int = 1 << 16
    # The size of the samples by which the search for a quantile narrows down its values.
    selection_rows: int = 1 << 11
    # Up to this many rows, rank 0 makes the draw of an unseeded `sample`, just as Polars would.
    drawn_rows: int = 1 << 18
    # From this many like reductions of a table on, their partial results are merged as one.
    stacked_reductions: int = 8
    # A window joins its groups' totals if their partial results are this fraction of a rank's rows.
    window_totals_fraction: float = 1 / 8
    # Large groups are spread for a distinct count if that leaves this fraction of the rows.
    spread_groups_fraction: float = 1 / 16
    # A rank sends this much of one of a table's partitions to its writer, and writes the rest.
    partition_bytes: int = 1 << 27
    # With checkpoints, a scan of this many bytes and files for each rank is saved as it runs.
    resumable_scan: tuple[int, int] = (1 << 27, 4)
    # How many stages may run beside the one whose turn it is.
    concurrent_stages: int = 2
    # A stage whose sources all have fewer rows is not worth a thread.
    concurrent_rows: int = 1 << 16
    # Scans are divided by row count, so that even the smallest file gives every rank some.
    splits_evenly: bool = False
    # With a seed, each rank starts its ready stages in a random order of its own.
    stage_order_seed: int | None = None
