"""What an equi-join or a cross join computes, wherever its rows are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from polars_spmd.common.polars_compat import IS_POLARS_1
from polars_spmd.common.schemas import only
from polars_spmd.common.text import listed
from polars_spmd.streaming.dsl.array_joins import join_frames
from polars_spmd.streaming.dsl.expression import Expression, column
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.partitioning import TypedKeys

LEFT, RIGHT = 0, 1
SIDE_NAMES = ("left", "right")

# The sides whose rows reach the output only with their values intact, never as padding. Such a
# side can be filtered early, and can stay in place while every rank gets all of the other.
DRIVING_SIDES = {
    "inner": (LEFT, RIGHT),
    "cross": (LEFT, RIGHT),
    "left": (LEFT,),
    "semi": (LEFT,),
    "anti": (LEFT,),
    "right": (RIGHT,),
    "full": (),
}
_INDEXES = (helper_name("left_index"), helper_name("right_index"))
_CONSTANT = helper_name("constant")
_LARGE_PRODUCT = 1 << 16
# Keeps the estimate for a long chain of joins finite.
_MOST_ROWS = 1e18
_ORDER_SIDES = {
    "none": (),
    "left": (LEFT,),
    "right": (RIGHT,),
    "left_right": (LEFT, RIGHT),
    "right_left": (RIGHT, LEFT),
}


@dataclass(frozen=True)
class JoinKey:
    """A column of each side, whose values must be equal."""

    names: tuple[str, str]
    # Values that Polars finds equal are equal after a cast to this type.
    dtype: pl.DataType


class LogicalJoin(Operator):
    """The two inputs have no column name in common. `strategy.Join` adds how they meet."""

    # From statistics: one in this many pairs of rows has equal keys.
    key_values: float | None = None

    def __init__(
        self,
        left: Operator,
        right: Operator,
        how: str,
        keys: Sequence[JoinKey] = (),
        *,
        nulls_equal: bool = False,
        validate: str = "m:m",
        maintain_order: str = "none",
    ) -> None:
        super().__init__([left, right], left.schema | ({} if _is_filter(how) else right.schema))
        self.bounded = False
        self.how = how
        self.keys = list(keys)
        self.nulls_equal = nulls_equal
        self.validate = validate
        self.maintain_order = maintain_order

    def describe(self) -> str:
        on = listed(" = ".join(key.names) for key in self.keys)
        return f"{self.how} join" + (f" on {on}" if on else "")

    def row_sources(self) -> Sequence[Operator]:
        return self.inputs[:1] if _is_filter(self.how) else self.inputs

    def key_names(self, side: int) -> list[str]:
        return [key.names[side] for key in self.keys]

    def typed_keys(self, side: int) -> TypedKeys:
        return [(key.names[side], key.dtype) for key in self.keys]

    @property
    def unpadded_sides(self) -> tuple[int, ...]:
        return DRIVING_SIDES[self.how]

    @property
    def driving_sides(self) -> tuple[int, ...]:
        # A check for duplicate keys has to see every row of a key, on one rank.
        return self.unpadded_sides if self.validate == "m:m" else ()

    @property
    def order_sides(self) -> tuple[int, ...]:
        sides = _ORDER_SIDES[self.maintain_order] if self.ordered else ()
        return tuple(side for side in sides if side == LEFT or not _is_filter(self.how))

    def apply(
        self, *frames: pl.LazyFrame, build_side: str = "auto", is_checked: bool = False
    ) -> pl.LazyFrame:
        options: dict[str, Any] = {"how": self.how, "build_side": build_side}
        if self.ordered:
            options["maintain_order"] = self.maintain_order
        if self.how != "cross":
            options |= {
                "left_on": [column(name) for name in self.key_names(LEFT)],
                "right_on": [column(name) for name in self.key_names(RIGHT)],
                "nulls_equal": self.nulls_equal,
                "validate": "m:m" if is_checked else self.validate,
                "coalesce": False,
            }
        elif any(pl.Struct in each.schema.values() for each in self.inputs):
            # A cross join repeats a row as a scalar, and Polars panics on a null struct in that
            # form. Which side is repeated depends on the sizes of a rank's partitions.
            left, right = (frame.with_columns(pl.lit(0).alias(_CONSTANT)) for frame in frames)
            options["how"] = "inner"
            return join_frames(left, right, on=_CONSTANT, **options).drop(_CONSTANT)
        if IS_POLARS_1 and self._orders_unmatched_rows:
            # Its streaming engine leaves those of the second side in any order.
            left, right = map(pl.LazyFrame.with_row_index, frames, _INDEXES)
            by = [_INDEXES[side] for side in self.order_sides]
            return join_frames(left, right, **options).sort(by, nulls_last=True).drop(by)
        return join_frames(frames[LEFT], frames[RIGHT], **options)

    @property
    def _orders_unmatched_rows(self) -> bool:
        return len(self.order_sides) > 1 and self.how in ("full", SIDE_NAMES[self.order_sides[1]])

    def stays_on_root(self, context: ExecutionContext, estimated_rows: float) -> bool:
        if context.on_gpu and self.validate != "m:m":  # cuDF would skip the check.
            return False
        # A cross join can make a large table from two small ones.
        return bool(self.keys) or context.size == 1 or estimated_rows < _LARGE_PRODUCT

    def estimate_rows(self, *input_rows: float) -> float:
        left, right = input_rows
        if self.how == "cross":
            return min(left * right, _MOST_ROWS)
        if self.key_values is None:
            return left if _is_filter(self.how) else max(left, right)
        pairs = min(left * right / self.key_values, _MOST_ROWS)
        unmatched = {"left": left, "right": right, "full": max(left, right)}.get(self.how, 0)
        return {"semi": min(left, pairs), "anti": left}.get(self.how, max(pairs, unmatched))

    def narrow(self, needed: set[str]) -> list[set[str]]:
        read = [
            source.at_least_one((needed & source.schema.keys()) | set(self.key_names(side)))
            for side, source in enumerate(self.inputs)
        ]
        self.schema = only(self.schema, read[LEFT] | read[RIGHT])
        return read

    def cheapest_column(self) -> str:
        return self.keys[0].names[LEFT] if self.keys else super().cheapest_column()

    def pass_down(self, predicate: Expression) -> list[tuple[int, Expression]]:
        for side in self.driving_sides:
            if predicate.columns <= self.inputs[side].schema.keys():
                return [(side, predicate), *self._on_other_side(side, predicate)]
        return []

    def _on_other_side(self, side: int, predicate: Expression) -> list[tuple[int, Expression]]:
        """A condition on keys also holds for the rows that match them."""
        other = 1 - side
        twins = {
            key.names[side]: key.names[other]
            for key in self.keys
            if all(self.inputs[at].schema[key.names[at]] == key.dtype for at in (LEFT, RIGHT))
            # 0.0 matches -0.0, and a condition could tell them apart.
            and not (key.dtype.is_float() or key.dtype.is_nested())
        }
        if not predicate.columns or not predicate.columns <= twins.keys():
            return []
        return [(other, predicate.with_columns_renamed(twins))]

    def defines_order(self, inputs_do: Sequence[bool]) -> bool:
        return any(inputs_do[side] for side in _ORDER_SIDES[self.maintain_order])

    def observes_order(self) -> list[bool]:
        return [side in self.order_sides for side in (LEFT, RIGHT)]


def _is_filter(how: str) -> bool:
    return how in ("semi", "anti")
