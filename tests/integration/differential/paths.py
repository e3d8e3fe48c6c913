"""Notes which of the paths for large tables a query takes, so that a run shows what it tested."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from polars_spmd.collectives.serialization import compression, flat_frames
from polars_spmd.streaming.exchange import movement
from polars_spmd.streaming.exchange.stealing import Stealing
from polars_spmd.streaming.memory.spill_file import SpillFile
from polars_spmd.streaming.operators import aggregations
from polars_spmd.streaming.operators.group_totals import GroupTotals
from polars_spmd.streaming.operators.join.runtime_filter import RuntimeFilter
from polars_spmd.streaming.operators.selection import Selection
from polars_spmd.streaming.operators.spread_groups import SpreadGroups
from polars_spmd.streaming.optimizer import rules
from polars_spmd.streaming.scans.operator import FileScan
from polars_spmd.streaming.scans.pruning import PruningPredicate
from polars_spmd.streaming.translate.scan_tables import ColumnarTable

BY_RANGE = "placed by range"
STATISTICS = "row groups ruled out by statistics"
HIVE = "files ruled out by hive keys"
KEY_FILTER = "pruned by a join's keys"

_all_files = ColumnarTable.files
# A method, and whether a call of it with this result and these arguments counts.
_PROBES: dict[str, tuple[object, str, Callable[..., bool]]] = {
    "sampled": (FileScan, "sample", lambda sample, *_: sample is not None),
    BY_RANGE: (FileScan, "_by_range", lambda *_: True),
    STATISTICS: (PruningPredicate, "kept", lambda kept, *_: not all(kept)),
    HIVE: (ColumnarTable, "files", lambda files, table, *_: len(files) < len(_all_files(table))),
    KEY_FILTER: (RuntimeFilter, "applied_to", lambda *_: True),
    "filtered by a list of keys": (RuntimeFilter, "applied_as_predicate", lambda *_: True),
    "open to stealing": (Stealing, "run", lambda *_: True),
    "replicated scan": (FileScan, "partition", lambda partition, *_: partition.is_replicated),
    "shared scan": (rules, "share_scans", lambda has_shared, *_: has_shared),
    "rows sent with their size": (movement, "measure_eagerly", lambda m, *_: m.whole is not None),
    "quantiles selected": (Selection, "run", lambda *_: True),
    "reductions stacked": (aggregations, "_stacked", lambda *_: True),
    "totals joined to a window": (GroupTotals, "run", lambda result, *_: result[1]),
    "groups spread": (SpreadGroups, "run", lambda *_: True),
    "sent without a copy": (flat_frames, "write", lambda *_: True),
    "compressed": (compression, "compress", lambda *_: True),
    "spilled": (SpillFile, "write", lambda *_: True),
}


@contextlib.contextmanager
def noting_paths(note: Callable[[str], None]) -> Iterator[None]:
    """Calls `note` with a path's name, on the thread that takes it."""

    def probe(path: str, method: Callable[..., Any], counts: Callable[..., bool]) -> Any:
        def noted(*arguments: Any, **options: Any) -> Any:
            result = method(*arguments, **options)
            if counts(result, *arguments):
                note(path)
            return result

        return noted

    with contextlib.ExitStack() as stack:
        for path, (owner, name, counts) in _PROBES.items():
            noted = probe(path, getattr(owner, name), counts)
            stack.enter_context(mock.patch.object(owner, name, noted))
        yield
