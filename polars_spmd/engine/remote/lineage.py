"""On the driver: remembers how a result of `execute` was made, to compute it again after a loss."""

import weakref
from dataclasses import replace
from typing import TYPE_CHECKING

from polars_spmd.engine.remote.packing import PackedQuery
from polars_spmd.streaming.dsl.portable import PortablePlans

if TYPE_CHECKING:
    from polars_spmd.engine.remote.tables import RemoteTable

# It also keeps a loop of `execute` from piling up plans.
MOST_ANCESTORS = 16


class Lineage:
    """A query, and the lineage of the results that it reads. It keeps none of their rows alive."""

    def __init__(self, packed: PackedQuery, parents: dict[bytes, "Lineage"]) -> None:
        self.packed = replace(packed, spec=replace(packed.spec, needs_checksum=True), tables={})
        self.parents = parents
        self.ancestors: set[Lineage] = {
            each for one in parents.values() for each in (one, *one.ancestors)
        }
        # Of the rows that the query first gave, in their order.
        self.checksum: tuple[int, int] | None = None
        self.table: weakref.ref[RemoteTable] | None = None


def lineage_of(packed: PackedQuery, plans: PortablePlans) -> Lineage | str:
    """Or else why the result could not be computed again."""
    if plans.udfs:
        return "its query calls a Python function, which need not give the same rows twice"
    parents = {}
    for key, table in packed.tables.items():
        if isinstance(table.lineage, str):
            return table.lineage
        parents[key] = table.lineage
    lineage = Lineage(packed, parents)
    if len(lineage.ancestors) > MOST_ANCESTORS:
        return f"it rests on more than {MOST_ANCESTORS} earlier results of execute()"
    return lineage
