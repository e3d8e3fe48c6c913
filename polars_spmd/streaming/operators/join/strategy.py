"""How the rows of an equi-join meet, chosen at run time from sizes that all ranks agree on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import polars as pl

from polars_spmd.common.schemas import row_bytes, value_bytes
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.exchange.key_placement import place_by_hash, rank_by_range
from polars_spmd.streaming.memory.tables import MemoryTable
from polars_spmd.streaming.operators.join.local import POSITIONS, join_here
from polars_spmd.streaming.operators.join.runtime_filter import RuntimeFilter
from polars_spmd.streaming.operators.join.sides import DRIVING_SIDES, LEFT, RIGHT, SIDE_NAMES
from polars_spmd.streaming.operators.join.skew import Keys, SkewedKeys, SkewPartitioner
from polars_spmd.streaming.operators.join.validation import check_keys
from polars_spmd.streaming.out_of_core.state import size_here
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import (
    Layout,
    Partition,
    PartitionKey,
    are_placed_alike,
)

if TYPE_CHECKING:
    from polars_spmd.streaming.operators.join.operator import Join

# A side that filters have cut to less than this will leave most of the other without a partner.
SELECTIVE = 0.5
# How much room to leave for a wrong guess at the size of a side that has not been computed.
_GUESS_MARGIN = 2
_KEYS_SENT_AHEAD = 3
# The sides whose rows do not matter unless they have a partner.
_DROPS_UNMATCHED = {
    "inner": (LEFT, RIGHT),
    "semi": (LEFT, RIGHT),
    "left": (RIGHT,),
    "anti": (RIGHT,),
    "right": (LEFT,),
}


class JoinRun:
    """Joins in place if it can, all-gathers one side if that proves small, and else shuffles."""

    def __init__(self, join: "Join", exchanges: Exchanges) -> None:
        self._join = join
        self._dtypes = [key.dtype for key in join.keys]
        # All-gathering a side keeps the order of the other one.
        self._gatherable = [
            1 - side for side in join.driving_sides if join.order_sides[:1] in ((), (side,))
        ]
        is_checked = join.validate != "m:m"
        self.prunable = () if is_checked else _DROPS_UNMATCHED.get(join.how, ())
        # The fraction of each side that is left after the other's keys have filtered it.
        self.already_kept = [1.0, 1.0]
        self._measured_bytes = [0, 0]
        if self.prunable:
            self.ahead_counts = exchanges.add_minor("sizes")
            self.ahead = [exchanges.add_minor("key filters") for _ in join.keys[:_KEYS_SENT_AHEAD]]
        self._sizes = [exchanges.add_minor("sizes") for _ in SIDE_NAMES]
        if self._gatherable:
            sides = " or ".join(SIDE_NAMES[side] for side in sorted(self._gatherable))
            self._all_gather = exchanges.add(Kind.ALL_GATHER, f"{sides} side, if it proves small")
        if not join.keys:
            self._spread = exchanges.add(Kind.SEND, "the other side to all ranks, if on rank 0")
        if self.prunable:
            self._keys = exchanges.add_minor("key filters")
        self._shuffles = [
            exchanges.add(Kind.SHUFFLE, f"{name} side otherwise, unless in place")
            for name in SIDE_NAMES
            if join.keys
        ]
        self._check = exchanges.add_minor("validation") if is_checked else None
        self._hot_keys = None
        if join.keys and not is_checked:
            self._hot_keys = SkewedKeys(join.how, exchanges, nulls_equal=join.nulls_equal)
        if join.order_sides:
            self._restore = exchanges.add(Kind.SEND, "rows back into their order after a shuffle")

    def __call__(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        join, partitions = self._join, list(inputs)
        are_on_root = all(partition.on_root for partition in partitions)
        if are_on_root and not join.keys and self._gatherable and context.size > 1:
            driving = [1 - each for each in self._gatherable]
            larger = max(driving, key=lambda at: partitions[at].estimated_rows)
            table = movement.measure(context, self._sizes[larger], partitions[larger])
            partitions[larger] = movement.spread(context, self._spread, table)
        elif are_on_root or (not join.order_sides and self._are_aligned(partitions)):
            return self._in_place(context, partitions)
        side = self._side_to_gather(context, partitions)
        return (
            self._shuffled(context, partitions)
            if side is None
            else self._gathered(context, partitions, side)
        )

    def _sizes_of(self, partitions: Sequence[Partition]) -> list[float]:
        pairs = zip(partitions, self._join.inputs, strict=True)
        return [partition.estimated_rows * row_bytes(source.schema) for partition, source in pairs]

    def _measure(self, context: ExecutionContext, partitions: list[Partition], side: int) -> None:
        measured = movement.measure(context, self._sizes[side], partitions[side])
        partitions[side], self._measured_bytes[side] = measured.partition, measured.total_bytes

    def _smaller(self, partitions: Sequence[Partition]) -> int:
        return min((LEFT, RIGHT), key=self._sizes_of(partitions).__getitem__)

    def _is_selective(self, partitions: Sequence[Partition], side: int) -> bool:
        """Whether its keys would drop much of what is left of the other side."""
        is_few = partitions[side].estimated_rows * 2 < partitions[1 - side].estimated_rows
        is_filtered = partitions[side].kept < SELECTIVE * self.already_kept[1 - side]
        return 1 - side in self.prunable and is_few and is_filtered

    def _joined(
        self,
        context: ExecutionContext,
        partitions: Sequence[Partition],
        small: int,
        *,
        in_order: bool = True,
    ) -> Partition:
        join, is_selective = self._join, self._is_selective(partitions, small)
        if self._check is not None:
            partitions = [context.hold(partition) for partition in partitions]
            check_keys(context, self._check, join, partitions)
        frame = join_here(
            context, join, partitions, small, is_selective=is_selective, in_order=in_order
        )
        # What one side's keys have dropped of the other must not count twice.
        left, right = (
            partition.filtered_to(1 / kept)
            for partition, kept in zip(partitions, self.already_kept, strict=True)
        )
        kept = {"left": left.kept, "anti": left.kept, "right": right.kept, "full": 1.0}.get(
            join.how, left.kept * right.kept
        )
        if join.key_values is None:
            # As if each row of the larger table had one partner in the smaller, before any filter.
            rows = kept * join.estimate_rows(*(s.estimated_rows / s.kept for s in (left, right)))
        else:
            rows = join.estimate_rows(left.estimated_rows, right.estimated_rows)
        layouts = (partitions[side].placed_by for side in DRIVING_SIDES[join.how])
        placed_by = next(filter(None, layouts), ())
        if join.how == "inner":
            placed_by = tuple(map(self._with_twins, placed_by))
        on_root = left.on_root and right.on_root
        return Partition(frame, rows, on_root=on_root, placed_by=placed_by).having_kept(kept)

    def _with_twins(self, key: PartitionKey) -> PartitionKey:
        pairs = (each.names for each in self._join.keys if each.dtype == key.dtype)
        twins = {name for pair in pairs if not key.names.isdisjoint(pair) for name in pair}
        return replace(key, names=key.names | twins)

    def _in_place(self, context: ExecutionContext, partitions: list[Partition]) -> Partition:
        context.recorder.note("in place")
        small = self._smaller(partitions)
        if self._join.keys and partitions[small].kept < 1:
            self._measure(context, partitions, small)
            # In other joins Polars itself sends the keys into the other side.
            if self._join.how in ("left", "right") and self._is_selective(partitions, small):
                partitions[1 - small] = self._pruned(context, partitions, 1 - small)
                return self._joined(context, partitions, small)
        return self._joined(context, partitions, self._smaller(partitions))

    def _gathered(
        self, context: ExecutionContext, partitions: list[Partition], side: int
    ) -> Partition:
        context.recorder.note(f"{SIDE_NAMES[side]} side all-gathered")
        if self._join.keys:
            table = movement.replicate_held(context, self._all_gather, partitions[side])
        else:  # It has no key to be worked through by.
            what = "the smaller side of a cross join"
            table = MemoryTable(
                movement.replicate(context, self._all_gather, partitions[side], what)
            )
        whole = movement.received(
            table, partitions[side].estimated_rows, kept=partitions[side].kept
        )
        partitions[side] = whole.counted(table.height)
        return replace(
            self._joined(context, partitions, side), on_root=partitions[1 - side].on_root
        )

    def _side_to_gather(self, context: ExecutionContext, partitions: list[Partition]) -> int | None:
        """Replaces the shares that it has to compute, or can prune, to decide."""
        join, settings = self._join, context.settings
        strategy = settings.join_strategy
        if strategy == "shuffle" and join.keys:
            return None
        sizes = self._sizes_of(partitions)

        def measure(side: int) -> None:
            self._measure(context, partitions, side)
            sizes[side] = max(self._sizes_of(partitions)[side], self._measured_bytes[side])

        def pays(side: int, other_bytes: float | None = None) -> bool:
            """Every rank builds a table of what is gathered; a shuffle moves each side once."""
            other = 1 - side
            moved = sizes[side] if not self._layout(partitions, side) else 0
            if not self._layout(partitions, other):
                # Rows that are placed by another key are likely to be moved back for it.
                trips = 2 if partitions[other].placed_by else 1
                moved += trips * (sizes[other] if other_bytes is None else other_bytes)
            fits = sizes[side] <= settings.gather_bytes
            return side in candidates and fits and sizes[side] * context.size <= moved

        # A side on rank 0 must not be the one that stays, or rank 0 would do all the work.
        candidates = [side for side in self._gatherable if not partitions[1 - side].on_root]
        if self._gatherable and (not join.keys or strategy == "all-gather"):
            return min(candidates or self._gatherable, key=sizes.__getitem__)

        small = self._smaller(partitions)
        large = 1 - small
        is_whole = partitions[small].kept == 1 and join.key_values is not None
        if is_whole and not pays(small, sizes[large] / partitions[large].kept):
            return None
        measure(small)
        is_guess = join.key_values is None
        if strategy != "prune" and pays(small, sizes[large] / (_GUESS_MARGIN if is_guess else 1)):
            return small
        is_worth_pruning = self._is_selective(partitions, small) or strategy == "prune"
        if is_worth_pruning and large in self.prunable and not self._layout(partitions, large):
            partitions[large] = self._pruned(context, partitions, large)
            return None
        if pays(small, sizes[large] / partitions[large].kept):
            measure(large)
        return next(filter(pays, sorted(candidates, key=sizes.__getitem__)), None)

    def _pruned(
        self, context: ExecutionContext, partitions: Sequence[Partition], side: int
    ) -> Partition:
        """A side without most of the rows that have no partner."""
        context.recorder.note(f"{SIDE_NAMES[side]} side filtered by the other's keys")
        join, other = self._join, partitions[1 - side]
        width: float = sum(map(value_bytes, self._dtypes))
        if not all(dtype.is_numeric() or dtype.is_temporal() for dtype in self._dtypes):
            width = self._measured_bytes[1 - side] / max(other.estimated_rows, 1)
        keys = RuntimeFilter(
            context,
            self._keys,
            other,
            self._keys_of(1 - side),
            values=other.estimated_rows,
            width=width,
            nulls_equal=join.nulls_equal,
        )
        pruned = keys.applied_to(
            partitions[side], join.key_names(side), in_order=side in join.order_sides
        )
        fraction = min(1.0, other.kept / self.already_kept[side])
        self.already_kept[side] *= fraction
        return pruned.filtered_to(fraction)

    def _keys_of(self, side: int, positions: Sequence[int] | None = None) -> Keys:
        keys = self._join.keys
        return [(keys[at].names[side], keys[at].dtype) for at in positions or range(len(keys))]

    def _layout(self, partitions: Sequence[Partition], side: int) -> Layout | None:
        return partitions[side].layout(self._join.key_names(side), self._dtypes)

    def _are_aligned(self, partitions: Sequence[Partition]) -> bool:
        left_keys, right_keys = map(self._join.key_names, (LEFT, RIGHT))
        return are_placed_alike(
            partitions[LEFT], left_keys, partitions[RIGHT], right_keys, self._dtypes
        )

    def _shuffled(self, context: ExecutionContext, partitions: list[Partition]) -> Partition:
        join = self._join
        small = self._smaller(partitions)
        large = 1 - small
        layouts = [self._layout(partitions, side) for side in (LEFT, RIGHT)]
        # Ranges that divide the smaller side evenly need not divide the larger one so.
        by_hash = each if (each := layouts[small]) and each.bounds is None else None
        layout = layouts[large] or by_hash or Layout(tuple(range(len(join.keys))))
        hot_keys = self._hot_keys if len(layout.positions) == len(join.keys) else None
        dealt: list[pl.DataFrame | None] = [None, None]
        for side in (LEFT, RIGHT):
            if side in join.order_sides:
                partitions[side] = movement.with_positions(
                    context, partitions[side], POSITIONS[side]
                )
            if layouts[side] != layout:
                partitions[side], dealt[side] = self._moved(
                    context, partitions[side], side, layout, deals=hot_keys is not None
                )
        # Each rank builds its table from the side that is smaller here.
        small = min((LEFT, RIGHT), key=lambda side: self._bytes_here(context, partitions, side))
        if hot_keys is not None:
            partitions = hot_keys.reunite(
                context, partitions, [*map(self._keys_of, (LEFT, RIGHT))], dealt
            )
        joined = self._joined(context, partitions, small, in_order=False)
        if not join.order_sides:
            return joined
        by = [POSITIONS[side] for side in join.order_sides]
        return movement.restore_order(context, self._restore, joined, by)

    def _bytes_here(
        self, context: ExecutionContext, partitions: Sequence[Partition], side: int
    ) -> float:
        width = row_bytes(self._join.inputs[side].schema)
        return size_here(context, partitions[side], width)[1]

    def _moved(
        self,
        context: ExecutionContext,
        partition: Partition,
        side: int,
        layout: Layout,
        *,
        deals: bool,
    ) -> tuple[Partition, pl.DataFrame | None]:
        """One side in the layout, but for the rows of the hot keys that come with it."""
        context.recorder.note(f"{SIDE_NAMES[side]} side shuffled")
        keys = self._keys_of(side, layout.positions)
        placed_by = tuple(PartitionKey(frozenset({n}), dtype, layout.bounds) for n, dtype in keys)
        if layout.bounds is None:
            home = place_by_hash(keys, context.size)
        else:
            home = rank_by_range(keys[0][0], placed_by[0])
        exchange = self._shuffles[side]
        if not deals:
            moved = movement.route(context, exchange, partition, home, in_order=False)
            return replace(moved, placed_by=placed_by), None
        partitioner = SkewPartitioner(context, partition, self._keys_of(side), home)
        moved = movement.scatter(context, exchange, partition, partitioner.ranks_of, in_order=False)
        return replace(moved, placed_by=placed_by), partitioner.dealt_keys
