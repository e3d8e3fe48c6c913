"""Finds the operators whose work may be saved, and names it by what it holds."""

import secrets
from collections import Counter
from collections.abc import Iterable, Sequence

from polars_spmd.common.graph import at_or_above, count_readers
from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.fingerprint import canonical
from polars_spmd.streaming.dsl.references import in_each_place, referenced
from polars_spmd.streaming.executor.checkpoints.identity import IdentifiedQuery, key_of
from polars_spmd.streaming.executor.checkpoints.pieces import can_be_saved
from polars_spmd.streaming.operators.aggregate import Aggregate
from polars_spmd.streaming.operators.base import Operator, columns_of
from polars_spmd.streaming.operators.grouped import WholeGroups
from polars_spmd.streaming.operators.join.logical import LogicalJoin
from polars_spmd.streaming.operators.results import Keep, Result
from polars_spmd.streaming.operators.rowwise import Filter, Project, RowWise
from polars_spmd.streaming.operators.sources import Source
from polars_spmd.streaming.optimizer import udf_balance
from polars_spmd.streaming.scans.items import ItemScan
from polars_spmd.streaming.scans.operator import FileScan


def repeatable_scans(operators: Sequence[Operator]) -> set[Operator]:
    """Sources and their row-wise steps that give the same rows, in the same order, in every run."""
    found: set[Operator] = set()
    for each in operators:
        is_step = isinstance(each, RowWise) and each.inputs[0] in found and each.is_deterministic
        if is_step or (isinstance(each, Source) and each.repeatable and not each.inputs):
            found.add(each)
    return found


def pinned(operators: Sequence[Operator], query: IdentifiedQuery) -> set[Operator]:
    """Those whose rows the user has put on certain ranks, where the program could tell."""
    can_tell = any(isinstance(each, Keep) for each in operators) or bool(query.doubts)
    return at_or_above(operators, lambda each: can_tell and each.places_rows)


def table_keys(operators: Sequence[Operator], query: IdentifiedQuery) -> dict[Operator, str]:
    """For the operators, after the optimiser's rules, that a saved table may stand in for."""
    keys: dict[Operator, str] = {}
    for each in operators:
        step = each.origin_step
        # Of those that the optimiser makes, only these are told whole by `_changes`.
        is_known = step in query.keys if step else isinstance(each, Filter | Project)
        if is_known and step not in query.doubts and all(e in keys for e in each.inputs):
            own = (
                step and query.keys[step],
                type(each).__name__,
                each.describe(),
                _changes(each, query),
            )
            keys[each] = key_of(own, each.schema, each.ordered, [keys[e] for e in each.inputs])
    unfit = pinned(operators, query) | _entangled(operators)
    return {
        each: key
        for each, key in keys.items()
        if each not in unfit and not isinstance(each, Result)
        if can_be_saved([*each.schema.values()])
    }


def _changes(operator: Operator, query: IdentifiedQuery) -> object:
    """All that the optimiser's rules may have changed in it, but for its columns and order."""
    if isinstance(operator, Source):
        return _described(operator.conditions, query), operator.row_limit
    if isinstance(operator, LogicalJoin):
        return operator.how, operator.keys
    if isinstance(operator, Project):
        return [*operator.computed], _described(operator.computed.values(), query), operator.renamed
    return _described(operator.conditions, query) if isinstance(operator, Filter) else ()


def _described(expressions: Iterable[Expression], query: IdentifiedQuery) -> list[object]:
    """With the identity of the UDF in each place. One that has none is unlike any other."""
    return [
        [canonical(each.raw)]
        + [query.udfs.get(id(udf)) or secrets.token_hex() for udf in in_each_place(each.encoded)]
        for each in expressions
    ]


def _entangled(operators: Sequence[Operator]) -> set[Operator]:
    """Those that share an input with another reader, if a new run could give that other rows.

    One would then have the rows of the old run, and the other those of the new.
    """
    readers, repeatable = count_readers(operators), repeatable_scans(operators)
    # For each operator: by shared table under it, the edges to that table which lie under it too.
    edges: dict[Operator, dict[Operator, set[tuple[Operator, int]]]] = {}
    for operator in operators:
        own: dict[Operator, set[tuple[Operator, int]]] = {}
        for at, source in enumerate(operator.inputs):
            for shared, theirs in edges[source].items():
                own.setdefault(shared, set()).update(theirs)
            if readers[source] > 1 and source not in repeatable:
                own.setdefault(source, set()).add((operator, at))
        edges[operator] = {each: found for each, found in own.items() if len(found) < readers[each]}
    return {each for each in operators if edges[each]}


def progress_keys(operators: Sequence[Operator], query: IdentifiedQuery) -> dict[Operator, str]:
    """For the operators that call a UDF. Each piece also has a checksum of the rows it was given.

    So the key leaves out what has been pushed under it, which an edit of a later step may change.
    """
    may_stop = udf_balance.read_in_part(operators, udf_balance.is_head)
    endless = at_or_above(operators, lambda each: isinstance(each, Source) and not each.repeatable)
    may_stop |= endless & udf_balance.read_in_part(operators, _stops)
    must_stay, keys = pinned(operators, query), dict[Operator, str]()
    alike = Counter[str]()
    for each in operators:
        if (step := each.origin_step) not in query.keys or step is None:
            continue
        if isinstance(each, ItemScan):
            keys[each] = key_of("items", query.keys[step], each.schema)
        elif isinstance(each, Project | Filter):
            is_guarded = any(map(udf_balance.has_guarded_udf, each.expressions))
            if each.udfs and each not in may_stop and not is_guarded:
                key = key_of("columns", query.udf_keys[step], _work_of(each, query))
                keys[each] = key_of(key, alike[key])  # Equal steps each draw their own numbers.
                alike[key] += 1
        elif _calls_udf(each) and each not in must_stay:
            is_row_wise = isinstance(each, RowWise)
            if not (is_row_wise and each in may_stop):
                own = each.describe(), each.schema, each.inputs[0].schema
                keys[each] = key_of("rows", query.keys[step], own, is_row_wise or each.ordered)
    return keys


def scans_with_steps(operators: Sequence[Operator]) -> dict[FileScan, list[Operator]]:
    """For each scan of files, the row-wise steps without a UDF that alone read all its rows."""
    readers, may_stop = count_readers(operators), udf_balance.read_in_part(operators, _stops)
    # By the last step so far.
    chains: dict[Operator, tuple[FileScan, list[Operator]]] = {}
    for each in operators:
        if isinstance(each, FileScan) and each.file_weights and each not in may_stop:
            chains[each] = each, []
        elif isinstance(each, RowWise) and not each.udfs:
            (source,) = each.inputs
            if source in chains and readers[source] == 1:
                chains[each] = chains.pop(source)
                chains[each][1].append(each)
    return dict(chains.values())


def _stops(operator: Operator) -> bool:
    return udf_balance.is_head(operator) or udf_balance.is_stream(operator)


def _work_of(operator: Project | Filter, query: IdentifiedQuery) -> object:
    saved = operator.udf_columns if isinstance(operator, Project) else None
    expressions = [*(saved.values() if saved else operator.expressions)]
    dtypes = [operator.inputs[0].schema[name] for name in sorted(columns_of(expressions))]
    return [*(saved or ())], _described(expressions, query), dtypes


def _calls_udf(operator: Operator) -> bool:
    if isinstance(operator, Aggregate):
        expressions = (each.expression for each in operator.aggregations.values())
        return bool(operator.keys) and any(referenced(each.encoded) for each in expressions)
    if isinstance(operator, WholeGroups):
        return operator.label == "map_groups"
    return isinstance(operator, RowWise) and bool(operator.udfs)
