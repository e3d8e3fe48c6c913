"""Chooses the operators whose UDFs' work the ranks balance among themselves."""

from collections.abc import Sequence

from polars_spmd.streaming.dsl.expression import Expression
from polars_spmd.streaming.dsl.references import referenced, wrapped
from polars_spmd.streaming.operators.base import Operator
from polars_spmd.streaming.operators.positional import Slice
from polars_spmd.streaming.operators.results import Result
from polars_spmd.streaming.operators.rowwise import RowWise
from polars_spmd.streaming.operators.sources import Source
from polars_spmd.streaming.udfs.rank_local import is_rank_local


def balance_udfs(operators: Sequence[Operator]) -> None:
    """Balancing computes all rows at once, so it is not for a reader that may stop early."""
    candidates = [each for each in operators if isinstance(each, RowWise) and each.udfs]
    if not candidates:
        return
    may_stop: set[Operator] = set()
    for operator in reversed(operators):
        stops = isinstance(operator, Slice) and operator.is_head
        stops |= isinstance(operator, Result) and operator.is_read_as_a_stream
        if stops or (operator in may_stop and not operator.reads_all_before_output):
            may_stop.update(operator.inputs)
    is_endless: dict[Operator, bool] = {}
    is_placed: dict[Operator, bool] = {}
    for each in operators:
        is_stream = isinstance(each, Source) and not each.repeatable
        is_endless[each] = is_stream or any(map(is_endless.get, each.inputs))
        is_placed[each] = each.places_rows or any(map(is_placed.get, each.inputs))
    for each in candidates:
        # The user has put these rows on their ranks, perhaps beside the state that they need.
        is_local = any(is_rank_local(layer) for udf in each.udfs for layer in wrapped(udf))
        stays = (is_local and is_placed[each]) or any(map(_has_guarded_udf, each.expressions))
        each.is_balanced = not (each in may_stop or is_endless[each] or stays)
        each.may_spread = not is_placed[each]


def _has_guarded_udf(expression: Expression) -> bool:
    """Polars spares it the rows that `when` rules out, but only where those are most of a batch."""
    choices = (each for each in expression.walk() if each.kind == "Ternary")
    return any(referenced(branch.encoded) for each in choices for branch in each.children[1:])
