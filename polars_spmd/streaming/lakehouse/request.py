"""A write to a table as the user has asked for it, and the plan that carries it to the ranks."""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import polars as pl

from polars_spmd.common.errors import SPMDError
from polars_spmd.streaming.dsl import fingerprint
from polars_spmd.streaming.dsl.helper_columns import helper_name
from polars_spmd.streaming.dsl.portable import ShippedSink
from polars_spmd.streaming.dsl.references import wrapped
from polars_spmd.streaming.dsl.steps import StepReader

if TYPE_CHECKING:
    from polars_spmd.streaming.lakehouse.target import TableTarget

Mode = Literal["error", "ignore", "append", "overwrite", "upsert"]

# The column in which the rows of an upsert carry the value of its `delete`.
DELETE = helper_name("delete")


@dataclass(frozen=True, eq=False, repr=False)
class TableWrite(ShippedSink):
    """It stands in a plan as the function of a `sink_batches`, which `translate` knows."""

    target: "TableTarget"
    mode: Mode
    schema_mode: Literal["merge", "overwrite"] | None = None
    partition_by: Sequence[str] | None = None
    # The rows that an overwrite replaces: an expression, or a filter in the format's own terms.
    predicate: Any = None
    # Whether an overwrite replaces just the partitions that it writes.
    is_dynamic: bool = False
    # Of an upsert: its keys, and the columns that its `delete` reads, if it has one.
    on: Sequence[str] = ()
    delete_reads: Sequence[str] | None = None
    in_order: bool = True
    parquet_options: Mapping[str, Any] = field(default_factory=dict)
    # Recorded by the commit, so that it is made at most once. Rank 0's counts.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __call__(self, _rows: pl.DataFrame) -> NoReturn:
        raise SPMDError(
            f"{self.call} needs a query that Polars can serialise, and this one has a step that "
            "it cannot, such as the scan of an open file. Scan its path, or collect it first"
        )

    @property
    def call(self) -> str:
        return "upsert" if self.mode == "upsert" else f"sink_{self.target.format.lower()}"

    @property
    def replaces_some(self) -> bool:
        """Whether it has to find the files that hold the rows which it replaces."""
        return self.mode == "upsert" or self.predicate is not None or self.is_dynamic

    @property
    def replaces_all(self) -> bool:
        return self.mode == "overwrite" and not self.replaces_some

    def serve(self, request: Any) -> Any:
        return self.target.serve(request)

    def ask_through(self, ask: Callable[[Any], Any]) -> None:
        self.target.ask_through(ask)

    def attach(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        return rows.sink_batches(self, maintain_order=self.in_order, lazy=True, engine="streaming")

    def compared(self) -> dict[str, str]:
        """What ranks must agree on."""
        predicate = self.predicate
        if isinstance(predicate, pl.Expr):  # Its own text leaves values out.
            predicate = fingerprint.describe([StepReader().read(pl.LazyFrame().filter(predicate))])
        elif predicate is not None and not isinstance(predicate, str):
            predicate = "".join(sorted(repr(predicate)))  # It may hold a set.
        own = ("mode", "schema_mode", "partition_by", "is_dynamic", "on", "delete_reads")
        values = {name: getattr(self, name) for name in own}
        values |= {"table": self.target.identity, "predicate": predicate}
        return {name: str(value) for name, value in values.items()}


def table_write_in(objects: Iterable[Any]) -> TableWrite | None:
    """Among a plan's Python objects, as Polars has wrapped them."""
    layers = (layer for each in objects for layer in wrapped(each))
    return next((each for each in layers if isinstance(each, TableWrite)), None)
