"""The base class of operators: what the optimiser, the planner and the executor ask of each."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import InitVar, dataclass
from typing import Any

import polars as pl

from polars_spmd.common.schemas import Schema, empty_frame, only, value_bytes
from polars_spmd.common.text import listed
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.steps import Step
from polars_spmd.streaming.exchange.distribution import Strategies
from polars_spmd.streaming.runtime.context import ExecutionContext
from polars_spmd.streaming.runtime.exchanges import Exchanges
from polars_spmd.streaming.runtime.partition import Partition
from polars_spmd.streaming.storage.snapshot import InputFile, Snapshot


class Operator:
    """A node of a query's plan. Every default is the safe one.

    A new one needs `describe`, `apply` and `execute`, and `strategies` if its inputs' rows have to
    be on certain ranks. A plan runs once, so an operator may keep the state of that run.
    """

    # Whether `apply` on rank 0 can stand in for `execute`, when all inputs are there.
    runs_on_root_as_is = True
    # Whether it may run before its turn, beside other stages.
    may_run_concurrently = True
    # Whether many of its rows can have one position, which makes restoring their order a sort.
    repeats_positions = False
    # The fraction of its input's rows that it keeps, if it is a filter.
    selectivity = 1.0
    # Whether it has to read all its input before it gives a row.
    reads_all_before_output = False
    # For profiles: what is unusual about it.
    note: str | None = None
    # Whether one row can become any number of rows.
    multiplies_rows = False
    # Whether the user has chosen the ranks of its rows, so that row-wise steps leave them there.
    places_rows = False
    # From the optimiser: every rank computes all its rows, for joins to which any order will do.
    is_replicated = False
    # From the optimiser: it is a filter that none of a join's making may pass, into a scan.
    is_barrier = False
    # The step that it was translated from, unless the optimiser has made it.
    origin_step: Step | None = None
    # With checkpoints: runs in place of its strategies and `execute`, and saves as it goes.
    resumable: Callable[..., Partition] | None = None

    def __init__(self, inputs: Sequence["Operator"], schema: Schema) -> None:
        self.inputs = list(inputs)
        self.schema = schema
        # Whether the partitions in rank order must be in Polars' order. The optimiser clears it.
        self.ordered = True
        # Whether the table is small whatever the data, so that one rank is the place for it.
        self.bounded: bool = bool(inputs) and all(each.bounded for each in inputs)
        # For translation: what Polars has answered about expressions on this table.
        self.probed: dict[object, Any] = {}
        self._empty: tuple[Schema, pl.LazyFrame] | None = None

    def stays_on_root(self, context: ExecutionContext, estimated_rows: float) -> bool:
        """Whether, with all inputs on rank 0, `apply` is called there instead of `execute`."""
        return self.runs_on_root_as_is

    def describe(self) -> str:
        raise NotImplementedError

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        """The operator on whole tables."""
        raise NotImplementedError

    @property
    def is_deterministic(self) -> bool:
        """Whether `apply` provably gives every rank the same rows, so each may compute them."""
        return False

    def strategies(self) -> Strategies:
        """Its ways to run, each with the partitioning and order that it needs of each input."""
        return {}

    def declare(self, exchanges: Exchanges) -> None:
        """Number the exchanges that it makes itself, such as of sizes or of neighbouring rows."""

    def choose(self, context: ExecutionContext, inputs: list[Partition]) -> str:
        """Collective: pick one of the `strategies`, from what all ranks agree on.

        It may replace inputs that it has measured, filtered or partly aggregated.
        """
        (only,) = self.strategies()
        return only

    def execute(self, context: ExecutionContext, *inputs: Partition) -> Partition:
        """Collective: this rank's part of the output, from inputs that meet the chosen strategy."""
        raise NotImplementedError

    def may_run_long(self, context: ExecutionContext, output: Partition) -> bool:
        """Whether its batches should pass a check that stops them once the query has failed."""
        return False

    def forms(self) -> list[pl.LazyFrame]:
        """What `execute` may compute, on tables without rows. A GPU has to translate them all."""
        return [self.apply(*(each.empty for each in self.inputs))]

    def estimate_rows(self, *input_rows: float) -> float:
        return max(input_rows, default=1)

    def observe(self) -> Any:
        """What this rank sees of the outside world, such as files; it goes to every rank."""
        return None

    def agree(self, observations: Sequence[Any]) -> None:
        """Given all ranks' observations, raise if they conflict."""

    def input_files(self, snapshot: Snapshot) -> Sequence[InputFile]:
        """Those that it reads itself, which must not change meanwhile. Called after `observe`."""
        return ()

    def row_sources(self) -> Sequence["Operator"]:
        """The inputs whose values can reach the output."""
        return self.inputs

    def narrow(self, needed: set[str]) -> list[set[str]]:
        """Stop producing what is not `needed`, where possible; return each input's columns."""
        return [set(each.schema) for each in self.inputs]

    def pass_down(self, predicate: Expression) -> list[tuple[int, Expression]]:
        """Filters on inputs, by position, that do the same as this row-wise one on the output."""
        return []

    def defines_order(self, inputs_do: Sequence[bool]) -> bool:
        """Whether Polars promises an order for the output, given whether it does for inputs."""
        return True

    def observes_order(self) -> list[bool]:
        """For each input, whether its order matters; `self.ordered` is settled by then."""
        return [True] * len(self.inputs)

    @property
    def empty(self) -> pl.LazyFrame:
        """No rows, in the output's schema."""
        if self._empty is None or self._empty[0] is not self.schema:
            shared = next((each for each in self.inputs if each.schema is self.schema), None)
            is_ready = shared is not None and shared._empty is not None
            frame = shared.empty if shared and is_ready else empty_frame(self.schema).lazy()
            self._empty = (self.schema, frame)
        return self._empty[1]

    def at_least_one(self, names: Iterable[str]) -> set[str]:
        """`names`, or else the cheapest column: a table needs one to carry its row count."""
        return set(names) or ({self.cheapest_column()} if self.schema else set())

    def cheapest_column(self) -> str:
        return min(self.schema, key=lambda name: value_bytes(self.schema[name]))

    def keep_columns(self, names: Iterable[str], *, added: Iterable[str] = ()) -> set[str]:
        """Narrow an operator that hands on its first input's columns; return those it reads."""
        added = set(added)
        read = self.inputs[0].at_least_one(set(names) - added)
        if len(read) + len(added) != len(self.schema):
            self.schema = only(self.schema, read | added)
        return read


def columns_of(expressions: Iterable[Expression]) -> set[str]:
    return {name for expression in expressions for name in expression.columns}


def named(expressions: dict[str, Expression]) -> list[pl.Expr]:
    return [expression.polars.alias(name) for name, expression in expressions.items()]


def assigned(outputs: Mapping[str, Expression]) -> str:
    """For `explain`: what each new column holds."""
    return listed(outputs, show=lambda name: f"{name} = {outputs[name].without_alias()}")


@dataclass(eq=False, repr=False)
class AddsColumns(Operator):
    """An operator that keeps its first input's rows and adds `outputs` under new names."""

    source: InitVar[Operator]
    outputs: dict[str, Expression]
    dtypes: InitVar[Schema]

    def __post_init__(self, source: Operator, dtypes: Schema) -> None:
        Operator.__init__(self, [source], source.schema | dtypes)

    def apply(self, *frames: pl.LazyFrame) -> pl.LazyFrame:
        return frames[0].with_columns(named(self.outputs))

    def keys_read(self) -> set[str]:
        return set()

    def narrow(self, needed: set[str]) -> list[set[str]]:
        unused = self.outputs.keys() - needed
        self.outputs = {name: each for name, each in self.outputs.items() if name in needed}
        read = (needed | columns_of(self.outputs.values()) | self.keys_read()) - unused
        return [self.keep_columns(read, added=self.outputs)]
