"""Join strategies: in place, broadcast or partitioned. Sizes that all ranks agree on pick one."""

from collections.abc import Sequence
from dataclasses import replace

from polars_spmd.common.schemas import row_bytes, value_bytes
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.exchange.distribution import Distribution, Replicated, Strategies
from polars_spmd.streaming.operators.join.local import POSITIONS, join_here
from polars_spmd.streaming.operators.join.logical import LEFT, RIGHT, SIDE_NAMES, LogicalJoin
from polars_spmd.streaming.operators.join.runtime_filter import FilterExchanges, RuntimeFilter
from polars_spmd.streaming.operators.join.shuffle import CoPartitioned
from polars_spmd.streaming.operators.join.skew import SkewedKeys
from polars_spmd.streaming.operators.join.validation import check_keys
from polars_spmd.streaming.out_of_core.state import piece_cost_here, size_here
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.runtime.partitioning import SINGLE, KeyLayout, Partitioning, PartitionKey

# A side that filters have cut to less than this will leave most of the other without a partner.
SELECTIVE = 0.5
# How much room to leave for a wrong guess at the size of a side that has not been computed.
_GUESS_MARGIN = 2
_KEYS_WITH_FILTERS = 3
# Putting a row into a hash table takes as long as shuffling this many bytes.
_BUILD_BYTES = 16
_BROADCAST = [f"{name} side all-gathered" for name in SIDE_NAMES]
_CROSS_JOIN = ("the smaller side of a cross join", "make that table smaller")
# The sides whose rows do not matter unless they have a partner.
_DROPS_UNMATCHED = {
    "inner": (LEFT, RIGHT),
    "semi": (LEFT, RIGHT),
    "left": (RIGHT,),
    "anti": (RIGHT,),
    "right": (LEFT,),
}


class Join(LogicalJoin):
    """An equi-join or a cross join.

    A new strategy is an entry in `strategies`, and a branch of `choose` that returns its name.
    """

    # Set by `choose`: the side that Polars should build its table from, if that is known by then.
    _small: int | None = None

    @property
    def filterable_sides(self) -> tuple[int, ...]:
        """Those to which a runtime filter of the other side's keys may be applied."""
        return _DROPS_UNMATCHED.get(self.how, ()) if self.validate == "m:m" else ()

    @property
    def broadcast_sides(self) -> list[int]:
        """Broadcasting a side keeps the order of the other one."""
        return [1 - side for side in self.driving_sides if self.order_sides[:1] in ((), (side,))]

    def strategies(self) -> Strategies:
        strategies: dict[str, Sequence[Distribution | None]] = {"in place": [None, None]}
        for side in sorted(self.broadcast_sides):
            # Without a key, there is no way to work through it in pieces.
            must_fit = None if self.keys else _CROSS_JOIN
            whole = Replicated(f"{SIDE_NAMES[side]} side, if it proves small", must_fit)
            strategies[_BROADCAST[side]] = [whole, None] if side == LEFT else [None, whole]
        if self.keys:
            strategies["partitioned"] = self._shuffles = [
                CoPartitioned(side, self.typed_keys(side), keeps_order=side in self.order_sides)
                for side in (LEFT, RIGHT)
            ]
        return strategies

    def declare(self, exchanges: Exchanges) -> None:
        # The fraction of each side that is left after the other's keys have filtered it.
        self.already_kept = [1.0, 1.0]
        self._measured_bytes = [0, 0]
        self._measured: dict[int, movement.Measured] = {}
        self._sizes = [exchanges.add_minor("sizes") for _ in SIDE_NAMES]
        if self.filterable_sides:
            self.key_counts = exchanges.add_minor("sizes")
            keys = self.keys[:_KEYS_WITH_FILTERS]
            self.key_filters = [FilterExchanges(exchanges) for _ in keys]
            self._own_filter = FilterExchanges(exchanges)
        self._check = exchanges.add_minor("validation") if self.validate != "m:m" else None
        self._skew = None
        if not self.keys:
            self._spread = exchanges.add(Kind.SEND, "the other side to all ranks, if on rank 0")
        elif self._check is None:
            self._skew = SkewedKeys(self, exchanges)

    def choose(self, context: ExecutionContext, inputs: list[Partition]) -> str:
        try:
            return self._choose(context, inputs)
        finally:
            self._measured.clear()  # They hold rows.

    def _choose(self, context: ExecutionContext, inputs: list[Partition]) -> str:
        left, right = (each.partitioning for each in inputs)
        are_on_root = left == right == SINGLE
        is_aligned = left.matches(self.typed_keys(LEFT), right, self.typed_keys(RIGHT))
        if are_on_root and not self.keys and self.broadcast_sides and context.size > 1:
            driving = [1 - each for each in self.broadcast_sides]
            larger = max(driving, key=lambda at: inputs[at].estimated_rows)
            table = movement.measure(context, self._sizes[larger], inputs[larger])
            inputs[larger] = movement.spread(context, self._spread, table)
        elif are_on_root or (is_aligned and not self.order_sides):
            self._small = self._small_in_place(context, inputs)
            return "in place"
        # Aligned sides only have to be numbered, to keep their order.
        may_broadcast = (
            not (is_aligned and self.keys) or context.settings.join_strategy == "all-gather"
        )
        if may_broadcast and (side := self._side_to_broadcast(context, inputs)) is not None:
            if side in self._measured:
                inputs[side] = self._measured[side].whole or inputs[side]
            return _BROADCAST[side]
        self._choose_layout(context, inputs)
        return "partitioned"

    def _small_in_place(self, context: ExecutionContext, inputs: list[Partition]) -> int:
        small = self._smaller(inputs)
        if self.keys and inputs[small].kept < 1:
            # In other joins Polars itself sends the keys into the other side.
            may_filter = self.how in ("left", "right")
            inputs[small] = self.measured(
                context, inputs[small], small, eagerly=may_filter
            ).partition
            if may_filter and self._is_selective(inputs, small):
                inputs[1 - small] = self._filtered(context, inputs, 1 - small)
                return small
        return self._smaller(inputs)

    def _side_to_broadcast(self, context: ExecutionContext, inputs: list[Partition]) -> int | None:
        """Replaces the inputs that it has to compute, or can filter, to decide."""
        settings, sides = context.settings, self.broadcast_sides
        forced = settings.join_strategy
        if forced == "shuffle" and self.keys:
            return None
        sizes = self._sizes_of(inputs)

        def measure(side: int) -> None:
            self._measure(context, inputs, side)
            sizes[side] = max(self._sizes_of(inputs)[side], self._measured_bytes[side])

        def pays(side: int, other_bytes: float | None = None) -> bool:
            """Every rank builds a table of what is broadcast; a shuffle moves each side once."""
            other = 1 - side
            moved = sizes[side] if not self._layout(inputs, side) else 0
            if not self._layout(inputs, other):
                # Rows that are partitioned by another key are likely to be moved back for it.
                trips = 2 if inputs[other].partitioning.keys else 1
                moved += trips * (sizes[other] if other_bytes is None else other_bytes)
            fits = sizes[side] <= settings.gather_bytes
            repeated_builds = inputs[side].estimated_rows * _BUILD_BYTES * (context.size - 1)
            copies = sizes[side] * context.size + repeated_builds
            return side in candidates and fits and copies <= moved

        # A side on rank 0 must not be the one that stays, or rank 0 would do all the work.
        candidates = [side for side in sides if not inputs[1 - side].on_root]
        if sides and (not self.keys or forced == "all-gather"):
            return min(candidates or sides, key=sizes.__getitem__)

        small = self._smaller(inputs)
        large = 1 - small
        is_guess = self.key_values is None
        is_whole = inputs[small].kept == 1 and not is_guess
        if is_whole and not pays(small, sizes[large] / inputs[large].kept):
            return None
        measure(small)
        if forced != "prune" and pays(small, sizes[large] / (_GUESS_MARGIN if is_guess else 1)):
            return small
        is_worth_filtering = self._is_selective(inputs, small) or forced == "prune"
        can_filter = large in self.filterable_sides and not self._layout(inputs, large)
        if is_worth_filtering and can_filter:
            inputs[large] = self._filtered(context, inputs, large)
            return None
        if pays(small, sizes[large] / inputs[large].kept):
            measure(large)
        return next(filter(pays, sorted(candidates, key=sizes.__getitem__)), None)

    def _choose_layout(self, context: ExecutionContext, inputs: Sequence[Partition]) -> None:
        """If a side is partitioned by some of the keys, only the other one moves."""
        small = self._smaller(inputs)
        # Ranges that divide the smaller side evenly need not divide the larger one so.
        by_hash = each if (each := self._layout(inputs, small)) and each.bounds is None else None
        by_all = KeyLayout(tuple(range(len(self.keys))))
        layout = self._layout(inputs, 1 - small) or by_hash or by_all
        if len(layout.positions) != len(self.keys):
            self._skew = None
        cost = sum(piece_cost_here(context, each) for each in inputs)
        for name, shuffle, partition in zip(SIDE_NAMES, self._shuffles, inputs, strict=True):
            shuffle.piece_cost = cost
            shuffle.layout, shuffle.spreads_hot_keys = layout, self._skew is not None
            if not shuffle.is_in_layout(partition):
                context.recorder.note(f"{name} side shuffled")

    def _filtered(
        self, context: ExecutionContext, inputs: Sequence[Partition], side: int
    ) -> Partition:
        """A side without most of the rows that have no partner."""
        context.recorder.note(f"{SIDE_NAMES[side]} side filtered by the other's keys")
        other = self._measured[1 - side].whole or inputs[1 - side]
        dtypes = [key.dtype for key in self.keys]
        width: float = sum(map(value_bytes, dtypes))
        if not all(dtype.is_numeric() or dtype.is_temporal() for dtype in dtypes):
            width = self._measured_bytes[1 - side] / max(other.estimated_rows, 1)
        keys = RuntimeFilter(
            context,
            self._own_filter,
            other,
            self.typed_keys(1 - side),
            values=other.estimated_rows,
            width=width,
            nulls_equal=self.nulls_equal,
        )
        fraction = min(1.0, other.kept / self.already_kept[side])
        self.already_kept[side] *= fraction
        rest = keys.applied_to(
            inputs[side], self.key_names(side), in_order=side in self.order_sides
        )
        return rest.filtered_to(fraction)

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        sides = list(inputs)
        self._measured.clear()
        small = next((side for side in (LEFT, RIGHT) if sides[side].is_replicated), self._small)
        if small is not None:
            return self._joined(context, sides, small, in_order=True)
        # Each rank builds its table from the side that is smaller here.
        widths = [row_bytes(each.schema) for each in self.inputs]
        small = min((LEFT, RIGHT), key=lambda at: size_here(context, sides[at], widths[at])[1])
        if self._skew is not None:
            spread = [each.spread_keys for each in self._shuffles]
            sides = self._skew.replicate_partners(context, sides, spread)
        joined = self._joined(context, sides, small, in_order=False)
        return joined.replace(positions=tuple(POSITIONS[side] for side in self.order_sides))

    def _joined(
        self, context: ExecutionContext, inputs: Sequence[Partition], small: int, *, in_order: bool
    ) -> Partition:
        selective = self._is_selective(inputs, small)
        if self._check is not None:
            inputs = [*map(context.hold, inputs)]
            check_keys(context, self._check, self, inputs)
        joined = join_here(context, self, inputs, small, is_selective=selective, in_order=in_order)
        # What one side's keys have dropped of the other must not count twice.
        left, right = (inputs[at].filtered_to(1 / self.already_kept[at]) for at in (LEFT, RIGHT))
        kept = {"left": left.kept, "anti": left.kept, "right": right.kept, "full": 1.0}.get(
            self.how, left.kept * right.kept
        )
        if self.key_values is None:
            # As if each row of the larger table had one partner in the smaller, before any filter.
            rows = kept * self.estimate_rows(*(s.estimated_rows / s.kept for s in (left, right)))
        else:
            rows = self.estimate_rows(left.estimated_rows, right.estimated_rows)
        return joined.as_table(rows, self._partitioning(inputs)).having_kept(kept)

    def _partitioning(self, inputs: Sequence[Partition]) -> Partitioning:
        if all(each.on_root or each.is_replicated for each in inputs):
            return SINGLE
        by_side = (inputs[side].partitioning.keys for side in self.unpadded_sides)
        keys = next(filter(None, by_side), ())
        return Partitioning(
            keys=tuple(map(self._with_twins, keys)) if self.how == "inner" else keys
        )

    def _with_twins(self, key: PartitionKey) -> PartitionKey:
        pairs = (each.names for each in self.keys if each.dtype == key.dtype)
        twins = {name for pair in pairs if not key.names.isdisjoint(pair) for name in pair}
        return replace(key, names=key.names | twins)

    def _sizes_of(self, inputs: Sequence[Partition]) -> list[float]:
        pairs = zip(inputs, self.inputs, strict=True)
        return [each.estimated_rows * row_bytes(source.schema) for each, source in pairs]

    def _measure(self, context: ExecutionContext, inputs: list[Partition], side: int) -> None:
        inputs[side] = self.measured(context, inputs[side], side).partition

    def measured(
        self, context: ExecutionContext, partition: Partition, side: int, *, eagerly: bool = True
    ) -> movement.Measured:
        """Collective, once for each side: a runtime filter may have asked before."""
        if side not in self._measured:
            measure = movement.measure_eagerly if eagerly else movement.measure
            self._measured[side] = measure(context, self._sizes[side], partition)
            self._measured_bytes[side] = self._measured[side].total_bytes
        return self._measured[side]

    def _smaller(self, inputs: Sequence[Partition]) -> int:
        return min((LEFT, RIGHT), key=self._sizes_of(inputs).__getitem__)

    def _is_selective(self, inputs: Sequence[Partition], side: int) -> bool:
        """Whether its keys would drop much of what is left of the other side."""
        is_few = inputs[side].estimated_rows * 2 < inputs[1 - side].estimated_rows
        matched = min(inputs[side].kept, inputs[side].estimated_rows / (self.key_values or 1e-9))
        is_filtered = matched < SELECTIVE * self.already_kept[1 - side]
        return 1 - side in self.filterable_sides and is_few and is_filtered

    def _layout(self, inputs: Sequence[Partition], side: int) -> KeyLayout | None:
        return inputs[side].partitioning.layout(self.typed_keys(side))
