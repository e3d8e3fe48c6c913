"""Joins the rows that one rank has, within the memory limit."""

import functools
from collections.abc import Callable, Sequence

import polars as pl

from polars_spmd.common.schemas import row_bytes
from polars_spmd.streaming.dsl.array_joins import join_frames
from polars_spmd.streaming.dsl.expression import column
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.operators.join.logical import LEFT, RIGHT, SIDE_NAMES, LogicalJoin
from polars_spmd.streaming.operators.join.runtime_filter import seen_as_filtered
from polars_spmd.streaming.operators.keyed_steps import in_pieces
from polars_spmd.streaming.out_of_core.state import size_here, state_bytes
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partition import Partition

POSITIONS = (helper_name("left_position"), helper_name("right_position"))
# Polars holds the side that it builds a table from as it came, and again in partitions.
_COPIES = 2


def join_here(
    context: ExecutionContext,
    join: LogicalJoin,
    inputs: Sequence[Partition],
    small: int,
    *,
    is_selective: bool,
    in_order: bool,
) -> Partition:
    """`is_selective` says that the small side's keys are worth sending into the other's scan.

    The caller sees to `validate`, and without `in_order` to the order of the result. Only the
    rows of the returned partition mean anything.
    """
    partitions = list(inputs)
    if all(partition.on_root for partition in partitions) and not context.is_root:
        return inputs[0].then(join.empty)
    apply = functools.partial(join.apply, is_checked=True)
    if not context.has_room(*partitions):
        partitions[small] = context.hold(partitions[small])
        whole = partitions[small]
        other_drives = 1 - small in join.unpadded_sides and join.order_sides[:1] != (small,)
        if other_drives and (not join.keys or context.has_room(whole, whole)):
            return beside_whole_side(context, apply, partitions, small)
        partitions = [*map(context.hold, partitions)]
    if not join.keys:
        return inputs[0].then(join.apply(*(each.frame for each in partitions)))
    is_free = join.how not in ("semi", "anti") and not join.order_sides
    built = small if is_free else 1 - (join.order_sides or (LEFT,))[0]
    width = row_bytes(join.inputs[built].schema)
    partitions[built], state = state_bytes(context, partitions[built], width, _COPIES)
    runs_long = partitions[built].estimated_rows >= context.settings.stoppable_rows * context.size
    if runs_long and not partitions[built].table:
        partitions[built] = partitions[built].then(context.stoppable(partitions[built]))
    if context.has_room(*partitions) and (reservation := context.workspace.reserve(state)):
        frames = [partition.frame for partition in partitions]
        frames[built] = context.pausable(partitions[built])  # The other waits for its reader.
        build_side = f"force_{SIDE_NAMES[small]}" if is_free else "auto"
        if _may_be_larger(context, partitions, small):
            build_side = "auto"
        elif is_selective:
            frames[small] = seen_as_filtered(frames[small])
            # Polars makes no filter for a side that is forced on it.
            build_side = build_side.replace("force", "prefer")
        return inputs[0].then(reservation.attach(apply(*frames, build_side=build_side)))
    if join.how in ("semi", "anti") and small == LEFT and is_selective and not context.on_gpu:
        partitions = _without_unmatched_right(context, join, *partitions)
        return join_here(context, join, partitions, small, is_selective=False, in_order=in_order)
    keys = [*map(join.typed_keys, (LEFT, RIGHT))]
    positions = {side: POSITIONS[side] for side in join.order_sides if in_order}
    rows = in_pieces(context, apply, partitions, keys, positions, streams_hot_keys=True)
    return inputs[0].then(rows)


def _without_unmatched_right(
    context: ExecutionContext, join: LogicalJoin, left: Partition, right: Partition
) -> list[Partition]:
    """Polars may build a semi join's table from all of the right side. This leaves it little."""
    left = context.hold(left)
    left, state = state_bytes(context, left, 0, _COPIES)
    if not (reservation := context.workspace.reserve(state)):
        return [left, right]
    matched = join_frames(
        right.frame,
        seen_as_filtered(left.frame),
        left_on=[*map(column, join.key_names(RIGHT))],
        right_on=[*map(column, join.key_names(LEFT))],
        how="semi",
        nulls_equal=join.nulls_equal,
    )
    right = context.hold(right.then(reservation.attach(matched)))
    return [left, right]


def _may_be_larger(context: ExecutionContext, partitions: Sequence[Partition], side: int) -> bool:
    """Whether a replicated side is likely to outweigh this rank's part of the other one."""
    if not partitions[side].is_replicated or partitions[side].table:
        return False
    return size_here(context, partitions[1 - side], 0)[0] < partitions[side].estimated_rows


def beside_whole_side(
    context: ExecutionContext,
    join: Callable[..., pl.LazyFrame],
    partitions: Sequence[Partition],
    side: int,
) -> Partition:
    """The join, such that a GPU can take the rows of the other side a piece at a time."""
    whole = partitions[side]

    def step(frame: pl.LazyFrame) -> pl.LazyFrame:
        return join(whole.frame, frame) if side == LEFT else join(frame, whole.frame)

    return context.in_parts(partitions[1 - side], step, beside=whole)
