"""Chooses the operators whose UDFs' work the ranks balance among themselves."""

from collections.abc import Callable, Sequence

from polars_spmd.common.graph import at_or_above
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
    may_stop = read_in_part(operators, lambda each: is_head(each) or is_stream(each))
    endless = at_or_above(operators, lambda each: isinstance(each, Source) and not each.repeatable)
    placed = at_or_above(operators, lambda each: each.places_rows)
    for each in candidates:
        # The user has put these rows on their ranks, perhaps beside the state that they need.
        is_local = any(is_rank_local(layer) for udf in each.udfs for layer in wrapped(udf))
        stays = (is_local and each in placed) or any(map(has_guarded_udf, each.expressions))
        each.is_balanced = not (each in may_stop or each in endless or stays)
        each.may_spread = each not in placed


def is_head(operator: Operator) -> bool:
    return isinstance(operator, Slice) and operator.is_head


def is_stream(operator: Operator) -> bool:
    return isinstance(operator, Result) and operator.is_read_as_a_stream


def read_in_part(operators: Sequence[Operator], stops: Callable[[Operator], bool]) -> set[Operator]:
    """Those whose last rows may never be asked for, since a reader that `stops` has had enough."""
    found: set[Operator] = set()
    for operator in reversed(operators):
        if stops(operator) or (operator in found and not operator.reads_all_before_output):
            found.update(operator.inputs)
    return found


def has_guarded_udf(expression: Expression) -> bool:
    """Polars spares it the rows that `when` rules out, but only where those are most of a batch."""
    choices = (each for each in expression.walk() if each.kind == "Ternary")
    return any(referenced(branch.encoded) for each in choices for branch in each.children[1:])
