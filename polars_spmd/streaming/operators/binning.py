"""`qcut`, `bin_quantiles`, `bin_ranks` and `bin_intervals`, whose breaks come from all rows.

The breaks are found by selection, or from the extremes, so no rows move.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import polars as pl

from polars_spmd.common.polars_compat import IS_POLARS_1, variant
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.operators.base import AddsColumns, assigned, columns_of
from polars_spmd.streaming.operators.prefix_scan import PrefixFunction, scanned
from polars_spmd.streaming.operators.selection import Selection
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges, Kind
from polars_spmd.streaming.runtime.partition import Partition

_Counts = npt.NDArray[np.int64]
# Larger intermediate columns would each take fresh memory from the system.
_BLOCK_ROWS = 1 << 18


def extremes(values: pl.Series) -> pl.Series:
    """At most two values, which have the same minimum and maximum."""
    x = pl.first()
    return values.to_frame().select(x.min().append(x.max())).to_series().drop_nulls()


class EqualWidthBins(PrefixFunction[pl.Series]):
    """`bin_intervals` with a number of bins."""

    looks_ahead = True

    def summary(self, *operands: pl.Series) -> pl.Series:
        return extremes(*operands)

    def merge(self, earlier: pl.Series, later: pl.Series) -> pl.Series:
        return extremes(pl.concat([earlier, later]))

    def values(
        self, before: pl.Series | None, after: pl.Series | None, *operands: pl.Series
    ) -> pl.Series:
        others = [each for each in (before, after) if each is not None]
        return self.plain(pl.concat([*operands, *others])).head(len(operands[0]))


class _NoBins(PrefixFunction[None]):
    """In a table without values, a stretch's own result is the right one."""

    def values(self, _before: None, _after: None, *operands: pl.Series) -> pl.Series:
        return self.plain(*operands)


class _Bins(PrefixFunction[Any]):
    """Bins whose breaks lie at certain positions among the column's sorted values."""

    # The rows that have no value to bin.
    missing = 0

    def positions(self, count: int) -> Sequence[Sequence[int]]:
        """For each break, the neighbouring positions among `count` that it follows from."""
        raise NotImplementedError

    def take_breaks(self, found: pl.Series) -> None:
        """The values at those positions, one after another."""
        self._breaks = found


class _QCut(_Bins):
    """Of a column of Float64."""

    def positions(self, count: int) -> Sequence[Sequence[int]]:
        # Polars 1.44 counts them in, which changes the rounding, and with it the bins' names.
        before, probs = self.missing * IS_POLARS_1, self.expression.options["probs"]
        self._places = [(count - 1) * each + before - before for each in probs]
        return [(math.floor(at), math.ceil(at)) for at in self._places]

    def take_breaks(self, found: pl.Series) -> None:
        places = enumerate(self._places)
        breaks: list[Any] = [found.slice(2 * n, 2).quantile(at % 1, "linear") for n, at in places]
        if any(map(math.isnan, breaks)):
            raise pl.exceptions.ComputeError(
                "quantile breakpoint is NaN (the input may contain infinite values)"
            )
        self._breaks = pl.Series(sorted(breaks), dtype=pl.Float64)
        # Polars checks the breaks and names the bins, on values that have just these quantiles.
        examples = np.repeat([-math.inf, *sorted(breaks), math.inf], 3)
        probs = [(3 * at + 4) / (len(examples) - 1) for at in range(len(breaks))]
        cut = Expression.column("x").function({"QCut": {**self.expression.options, "probs": probs}})
        bins = pl.DataFrame({"x": [*examples, None]}).select(cut.polars).to_series().gather_every(3)
        # One for each bin, and then the result for a null.
        self._bins = bins if self.expression.options["left_closed"] else bins.slice(1)

    def values(self, _before: None, _after: None, *operands: pl.Series) -> pl.Series:
        (values,) = operands
        is_left_closed = self.expression.options["left_closed"]
        numbers = self._breaks.search_sorted(values, "right" if is_left_closed else "left")
        if (is_missing := values.is_nan().fill_null(True)).any():
            numbers = numbers.set(is_missing, len(self._bins) - 1)
        return self._bins.gather(numbers)


class _QuantileBins(_Bins):
    def __init__(self, expression: Expression, dtype: pl.DataType) -> None:
        super().__init__(expression, dtype)
        self._method = variant(expression.options["method"])[1]
        kind, self._spec = variant(self._method["spec"])
        self._is_uniform = kind == "Count"
        self._labels: Any = expression.options["labels"] or False
        self._has_intervals = expression.options["include_intervals"]

    def positions(self, count: int) -> Sequence[Sequence[int]]:
        if self._is_uniform:
            return [[at * (count - 1) // self._spec] for at in range(1, self._spec)]
        return [[math.floor((count - 1) * each)] for each in self._spec]

    def values(self, before: Any, after: Any, *operands: pl.Series) -> pl.Series:
        return operands[0].bin_intervals(
            self._breaks,
            labels=self._labels,
            include_intervals=self._has_intervals,
            right_closed=self._method["right_closed"],
        )


class _RankBins(_QuantileBins):
    """Only a value that ties with a break needs its rank, which counts of the ties give."""

    looks_ahead = True
    _stretches = 0

    def positions(self, count: int) -> Sequence[Sequence[int]]:
        if self._is_uniform:
            size, larger = divmod(count, self._spec)
            self._cuts = [at * size + min(at, larger) for at in range(1, self._spec)]
        else:
            self._cuts = [int(each * count) + (each * count % 1 >= 0.5) for each in self._spec]
        return [[each] for each in self._cuts if each < count]

    def _located(self, values: pl.Series) -> tuple[npt.NDArray[np.uint32], _Counts, _Counts]:
        """Each value's first break that is not below it, the rows that tie, and counts of both."""
        numbers, tied = np.empty(len(values), np.uint32), []
        counts, ends = (
            np.zeros((2, len(self._breaks) + 1), np.int64),
            self._breaks.extend_constant(None, 1),
        )
        for start in range(0, len(values), _BLOCK_ROWS):
            block = values.slice(start, _BLOCK_ROWS)
            found = self._breaks.search_sorted(block, "left")
            ties = (block == ends.gather(found)).arg_true()
            present = found.filter(block.is_not_null()) if block.has_nulls() else found
            counts += [
                np.bincount(e.to_numpy(), minlength=len(ends)) for e in (present, found[ties])
            ]
            numbers[start : start + len(block)] = found.to_numpy()
            tied.append(start + ties.to_numpy().astype(np.int64))
        return numbers, np.concatenate(tied), counts

    def summary(self, *operands: pl.Series) -> _Counts:
        self._stretches += 1
        located = self._located(*operands)
        self._only = located if self._stretches == 1 else None
        return located[-1]

    def merge(self, earlier: _Counts, later: _Counts) -> _Counts:
        return earlier + later

    def values(self, before: Any, after: Any, *operands: pl.Series) -> pl.Series:
        (values,) = operands
        bins, tied, own = self._only or self._located(values)
        up_to_break, ties = np.sum([e for e in (before, own, after) if e is not None], axis=0)
        first_ranks = up_to_break.cumsum() - ties + (0 if before is None else before[1])
        # Sorted by their breaks, the tied rows have consecutive ranks.
        tied = tied[np.argsort(bins[tied].astype(np.min_scalar_type(len(ties))), kind="stable")]
        ranks = np.arange(len(tied)) + np.repeat(first_ranks - (own[1].cumsum() - own[1]), own[1])
        bins[tied] = np.searchsorted(self._cuts, ranks, "right")
        numbers = pl.Series(bins, dtype=pl.UInt32)
        if values.has_nulls():
            numbers = numbers.set(values.is_null(), None)
        names = numbers
        if self._labels:
            names = pl.Series(self._labels, dtype=pl.Enum(self._labels)).gather(numbers)
        if not self._has_intervals:
            return names
        edges = self._breaks.clear(1).append(self._breaks)
        edges = edges.extend_constant(None, len(self._cuts) + 2 - len(edges))
        fields = {"bin": names, "left": edges.gather(numbers), "right": edges.gather(numbers + 1)}
        return pl.DataFrame(fields).to_struct()


_KINDS = {"QCut": _QCut, "Quantiles": _QuantileBins, "Ranks": _RankBins}


def kind_of(part: Expression) -> str:
    return "QCut" if part.operation == "QCut" else variant(part.options["method"])[0]


class Binning(AddsColumns):
    """The functions whose breaks are found by selection."""

    def describe(self) -> str:
        return f"with bins from all rows {assigned(self.outputs)}"

    def declare(self, exchanges: Exchanges) -> None:
        self._counts = exchanges.add(Kind.ALL_GATHER, "how many values each column has")
        self._selection = Selection(exchanges)
        self._ties = exchanges.add_minor("ties")

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        table = context.table(inputs[0])
        read = table.select(names := sorted(columns_of(self.outputs.values())))
        own = np.zeros((3, len(names)), np.int64)
        own[2] = table.height
        cut = columns_of(each for each in self.outputs.values() if kind_of(each) == "QCut")
        for batch in context.whole_or_batches(read):
            own[0] += [each.count() for each in batch]
            own[1] += [int(each.is_nan().sum()) if each.name in cut else 0 for each in batch]
        totals = np.sum(context.allgather(self._counts, own), axis=0).tolist()
        counts, nans, heights = (dict(zip(names, each, strict=True)) for each in totals)

        functions: dict[str, PrefixFunction[Any]] = {}
        wanted: dict[_Bins, list[tuple[str, Sequence[int]]]] = {}
        for name, part in self.outputs.items():
            (values,), kind = part.columns, kind_of(part)
            # Only `qcut` leaves out NaN, which sorts last.
            if count := counts[values] - nans[values] * (kind == "QCut"):
                bins = functions[name] = _KINDS[kind](part, self.schema[name])
                bins.missing = heights[values] - count
                wanted[bins] = [(values, tuple(each)) for each in bins.positions(count)]
            else:
                functions[name] = _NoBins(part, self.schema[name])
        places = list(dict.fromkeys(itertools.chain(*wanted.values())))
        found = self._selection.run(context, read, counts, places)
        for bins, its in wanted.items():
            none = pl.Series(dtype=self.inputs[0].schema[min(bins.expression.columns)])
            breaks = [found[values, at] for values, positions in its for at in positions]
            bins.take_breaks(pl.concat(breaks or [none], rechunk=True))
        return inputs[0].then(scanned(context, self._ties, table, functions, keeps_rows=True))
