"""Joins the rows that one rank has, within the memory limit."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import polars as pl

from polars_spmd.common.schemas import row_bytes
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.memory import anchors
from polars_spmd.streaming.operators.join.runtime_filter import seen_as_filtered
from polars_spmd.streaming.operators.join.sides import DRIVING_SIDES, LEFT, RIGHT, SIDE_NAMES
from polars_spmd.streaming.operators.keyed_steps import in_pieces
from polars_spmd.streaming.out_of_core.state import is_held, state_bytes
from polars_spmd.streaming.runtime.context import Runtime
from polars_spmd.streaming.runtime.partition import Share

if TYPE_CHECKING:
    from polars_spmd.streaming.operators.join.operator import Join

POSITIONS = (helper_name("left_position"), helper_name("right_position"))
# Polars holds the side that it builds a table from as it came, and again in partitions.
_COPIES = 2


def join_here(
    runtime: Runtime,
    join: "Join",
    inputs: Sequence[Share],
    small: int,
    *,
    is_selective: bool,
    in_order: bool,
) -> pl.LazyFrame:
    """`is_selective` says that the small side's keys are worth sending into the other's scan.

    The caller sees to `validate`, and without `in_order` to the order of the result.
    """
    shares = list(inputs)
    if all(share.on_root for share in shares) and not runtime.is_root:
        return join.empty
    apply = functools.partial(join.apply, is_checked=True)
    if not runtime.has_room(*shares):
        shares[small] = runtime.hold(shares[small])
        if _can_stay_whole(runtime, join, shares, small):
            return beside_whole_side(runtime, apply, shares, small)
        shares = [*map(runtime.hold, shares)]
    if not join.keys:
        return join.apply(*(share.frame for share in shares))
    is_free = join.how not in ("semi", "anti") and not join.order_sides
    built = small if is_free else 1 - (join.order_sides or (LEFT,))[0]
    width = row_bytes(join.inputs[built].schema)
    shares[built], state = state_bytes(runtime, shares[built], width, _COPIES)
    if not is_held(shares[built]) and _runs_long(runtime, shares[built]):
        shares[built] = shares[built].then(runtime.stoppable(shares[built]))
    if runtime.has_room(*shares) and (lease := runtime.workspace.reserve(state)):
        frames = [share.frame for share in shares]
        build_side = f"force_{SIDE_NAMES[small]}" if is_free else "auto"
        if is_selective:
            frames[small] = seen_as_filtered(frames[small])
            # Polars makes no filter for a side that is forced on it.
            build_side = build_side.replace("force", "prefer")
        return anchors.anchored(apply(*frames, build_side=build_side), lease)
    keys = [[(key.names[side], key.dtype) for key in join.keys] for side in (LEFT, RIGHT)]
    positions = {side: POSITIONS[side] for side in join.order_sides if in_order}
    return in_pieces(runtime, apply, shares, keys, positions, streams_hot_keys=True)


def beside_whole_side(
    runtime: Runtime, join: Callable[..., pl.LazyFrame], shares: Sequence[Share], side: int
) -> pl.LazyFrame:
    """The join, such that a GPU can take the rows of the other side a piece at a time."""
    whole = shares[side]

    def step(frame: pl.LazyFrame) -> pl.LazyFrame:
        return join(whole.frame, frame) if side == LEFT else join(frame, whole.frame)

    return runtime.in_parts(shares[1 - side], step, beside=whole).frame


def _can_stay_whole(runtime: Runtime, join: "Join", shares: Sequence[Share], side: int) -> bool:
    other_drives = 1 - side in DRIVING_SIDES[join.how] and join.order_sides[:1] != (side,)
    return other_drives and (not join.keys or runtime.has_room(shares[side], shares[side]))


def _runs_long(runtime: Runtime, share: Share) -> bool:
    return share.estimated_rows >= runtime.settings.stoppable_rows * runtime.size
