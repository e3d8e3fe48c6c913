"""The last operator of a plan, which says where the result goes."""

import itertools
from collections.abc import Callable
from types import MappingProxyType

import polars as pl

from polars_spmd.streaming import movement
from polars_spmd.streaming.exchanges import Exchanges, Kind
from polars_spmd.streaming.operators.base import Operator, Run
from polars_spmd.streaming.operators.memory import PlainFrame
from polars_spmd.streaming.operators.positional import Reverse
from polars_spmd.streaming.operators.sort import Sort
from polars_spmd.streaming.runtime import Runtime
from polars_spmd.streaming.share import Share
from polars_spmd.streaming.spread_table import Origin

_HEAD_ROWS = 5


class Result(Operator):
    """Its run returns a share whose `rows` are what the caller gets."""

    runs_on_root_as_is = False
    # Whether the run needs to know which files its rows come from.
    needs_origin = False
    origin: Origin = MappingProxyType({})

    def __init__(self, source: Operator) -> None:
        super().__init__([source], source.schema)

    def refuse_misaligned(self, height: int) -> None:
        """A caller may put the whole result beside its own copy of a frame that it came from."""
        seen, pending = set[Operator](), list(self.inputs)
        while pending:
            operator = pending.pop()
            if operator in seen or not operator.ordered or isinstance(operator, Sort | Reverse):
                continue
            seen.add(operator)
            if isinstance(operator, PlainFrame):
                operator.refuse_misaligned(height)
            pending += itertools.compress(operator.inputs, operator.observes_order())


class Collect(Result):
    def describe(self) -> str:
        return "result on every rank"

    def lower(self, exchanges: Exchanges) -> Run:
        all_gather = exchanges.add(Kind.ALL_GATHER, "the result")
        remedy = "leave the result on the ranks with execute(), or write it with a sink"

        def run(runtime: Runtime, share: Share) -> Share:
            rows = movement.replicate(runtime, all_gather, share, "the query's result", remedy)
            self.refuse_misaligned(rows.height)
            return share.holding(rows)

        return run


class Keep(Result):
    """Each rank keeps its share; all learn the first rows and the row count."""

    needs_origin = True
    head: pl.DataFrame
    total_rows: int

    def describe(self) -> str:
        return "result stays on the ranks"

    def lower(self, exchanges: Exchanges) -> Run:
        summary = exchanges.add(Kind.ALL_GATHER, "row counts")
        first_rows = exchanges.add(Kind.SEND, "the first rows")

        def run(runtime: Runtime, share: Share) -> Share:
            measured = movement.measure(runtime, summary, share)
            rows = runtime.load(
                measured.table, "a share of the query's result", "write it with a sink"
            )
            self.total_rows = measured.total
            wanted = [range(_HEAD_ROWS)] * runtime.size
            self.head = movement.fetch(runtime, first_rows, measured, wanted).read()
            # A rank without rows has only the planned schema; computed rows have the exact one.
            return share.holding(rows if len(rows) else self.head.clear())

        return run


class Batches(Result):
    """Every rank is handed every batch as it is computed, in the table's order."""

    def __init__(self, source: Operator, consume: Callable[[pl.DataFrame], None]) -> None:
        super().__init__(source)
        self._consume = consume

    def describe(self) -> str:
        return "result on every rank, in batches"

    def lower(self, exchanges: Exchanges) -> Run:
        early = exchanges.add(Kind.ALL_GATHER, "rank 0's batches, as they are computed")
        late = exchanges.add(Kind.ALL_GATHER, "the other ranks' rows")

        def run(runtime: Runtime, share: Share) -> Share:
            everyone, heights = range(runtime.size), []

            def consume(batch: pl.DataFrame) -> None:
                heights.append(batch.height)
                self._consume(batch)

            with runtime.sending(early, lambda _, batch: consume(batch)) as send:
                if runtime.is_root:
                    runtime.stream(share, lambda batch: send(batch, everyone))
                    share = share.then(self.empty)
                else:
                    share = runtime.hold(share)
            if not share.on_root:
                for batch in runtime.batches(movement.replicate_held(runtime, late, share)):
                    consume(batch)
            self.refuse_misaligned(sum(heights))
            return share.holding(pl.DataFrame())

        return run
