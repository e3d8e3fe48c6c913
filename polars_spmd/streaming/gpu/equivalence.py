"""The expressions that cuDF computes as Polars does. Any other runs on the CPU.

From reading cudf-polars 26.10 and libcudf. A rule yields the conditions that its operands' values
must meet, and raises `Differs` if none would do.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import polars as pl

from polars_spmd.streaming.gpu import conditions
from polars_spmd.streaming.gpu.calls import ExpressionCall
from polars_spmd.streaming.gpu.conditions import Differs, IsAscii, bounds_of_type, in_range
from polars_spmd.streaming.translate.durations import tick, ticks_a_day

Conditions = Iterator[conditions.Condition]
Rule = Callable[[ExpressionCall], Conditions | None]

_RULES: dict[str, Rule] = {}
_ROW_WISE: set[str] = set()

# The most rows that a cuDF column has.
_MOST_ROWS = 2**31 - 1
_COMPARES_NAN = "cuDF compares NaN otherwise than Polars"
_LARGEST_DECIMAL = 10**38 - 1
# The days from 1970 to the years 1 and 9999. cuDF holds a year in 16 bits.
_FIRST_DAY, _LAST_DAY = -719_162, 2_932_896
_MIRRORED = {"Lt": "Gt", "LtEq": "GtEq", "Gt": "Lt", "GtEq": "LtEq"}
# ASCII characters, `.` and plain classes. The two differ on `$`, `\d`, `\w`, `\s` and `\b`.
_ATOM = r"(?:[A-Za-z0-9 _,:;/@#%=<>!'\"-]|\.|\\[.*+?()|]|\[\^?(?:[A-Za-z0-9](?:-[A-Za-z0-9])?)+\])"
_BRANCH = rf"\^?{_ATOM}\+?(?:{_ATOM}[*+?]?)*"
_PLAIN_REGEX = re.compile(rf"{_BRANCH}(?:\|{_BRANCH})*")


def conditions_of(call: ExpressionCall) -> list[conditions.Condition]:
    """For this call alone; each of its operands has its own."""
    if call.context != "table" and not (call.is_literal or call.reads_rows):
        raise Differs("cuDF does not repeat an expression of literals for each group")
    if call.context != "table" and any(each.name == "Agg.implode" for each in call.operands):
        raise Differs("cuDF skips an implode inside a group's expression")
    _require(call, call.name in _RULES)
    return [*(_RULES[call.name](call) or ())]


def is_flat(dtype: Any) -> bool:
    """cuDF compares, orders and copies the nulls inside lists and structs in its own way."""
    return not dtype.is_nested()


def is_summable(dtype: Any) -> bool:
    return bool(dtype.is_numeric() or dtype in (pl.Boolean, pl.Duration))


def members(haystack: ExpressionCall) -> pl.Series | None:
    """The values that `is_in` looks among, if they are a literal."""
    if haystack.name == "Agg.implode" and haystack.operands[0].name == "Series":
        values = haystack.operands[0].value
    elif haystack.dtype != pl.List or haystack.value is None:
        return None
    elif haystack.is_literal:
        values = pl.Series(haystack.value, dtype=haystack.dtype.inner)
    else:
        values = haystack.value.item() if len(haystack.value) == 1 else None
    return None if values is None else values.drop_nulls()


def _rule(names: str, prefix: str = "", *, row_wise: bool = True) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        full_names = [prefix + name for name in names.split()]
        _RULES.update(dict.fromkeys(full_names, rule))
        _ROW_WISE.update(full_names if row_wise else ())
        return rule

    return register


def _require(call: ExpressionCall, is_known: object) -> None:
    if not is_known:
        types = ", ".join(str(each.dtype) for each in call.operands)
        operands = f" of {types}" if types else ""
        raise Differs(f"cuDF's {_short(call)}{operands} is not known to equal Polars'")


def _short(call: ExpressionCall) -> str:
    return call.name.rpartition(".")[2]


def _is_row_wise(call: ExpressionCall) -> bool:
    return call.name in _ROW_WISE and all(map(_is_row_wise, call.operands))


def _is_number(dtype: Any) -> bool:
    return bool(dtype.is_integer() or dtype.is_float())


def _are_alike(first: Any, *others: Any) -> bool:
    """Whether cuDF holds them in one type, which has neither precision nor time zone."""

    def held(dtype: Any) -> Any:
        return dtype.base_type(), getattr(dtype, "scale", 0), getattr(dtype, "time_unit", None)

    return is_flat(first) and all(held(each) == held(first) for each in others)


def _keeps_type(call: ExpressionCall, operands: Iterable[ExpressionCall] | None = None) -> bool:
    return _are_alike(call.dtype, *(each.dtype for each in operands or call.operands))


def _is_given(call: ExpressionCall) -> bool:
    return call.is_literal and call.value is not None


def _without_nans(operands: Iterable[ExpressionCall], reason: str) -> Conditions:
    for operand in operands:
        if operand.dtype.is_float():
            yield from in_range(operand, -math.inf, math.inf, reason)


def _has_no_nans(call: ExpressionCall) -> Conditions:
    return _without_nans(call.operands, f"cuDF's {_short(call)} treats NaN otherwise than Polars'")


# Columns, literals and what only picks among values.


@_rule("Column as_struct BooleanFunction.IsNull BooleanFunction.IsNotNull set_sorted rechunk")
@_rule("StructFunction.FieldByName")
@_rule("Len null_count BooleanFunction.HasNulls drop_nulls drop_nans reverse", row_wise=False)
def _always(call: ExpressionCall) -> None:
    pass


@_rule("Literal")
@_rule("Series", row_wise=False)
def _literal(call: ExpressionCall) -> None:
    if not is_flat(call.dtype):
        raise Differs("cuDF flattens a literal list")
    if _is_given(call) and call.dtype == pl.Datetime and call.dtype.time_unit == "ns":
        raise Differs("cuDF is given a literal Datetime without its nanoseconds")


_rule("Cast")(conditions.of_cast)


@_rule("to_physical")
def _physical(call: ExpressionCall) -> None:
    _require(call, is_flat(call.dtype) and not call.input_type.is_decimal())


@_rule("Ternary")
def _ternary(call: ExpressionCall) -> None:
    _require(call, _keeps_type(call, call.operands[1:]))


@_rule("fill_null coalesce")
def _filling(call: ExpressionCall) -> None:
    _require(call, _keeps_type(call) and not call.operands[0].is_literal)


@_rule("hash approx_n_unique")
def _hashing(call: ExpressionCall) -> None:
    raise Differs(f"cuDF's {call.name} gives other values than Polars'")


# Comparisons and logic.


@_rule("Eq NotEq EqValidity NotEqValidity Lt LtEq Gt GtEq", "Operator.")
def _comparison(call: ExpressionCall) -> Conditions:
    left, right = call.operands
    _require(call, _are_alike(left.dtype, right.dtype))
    # For Polars NaN equals itself and is the largest value; for cuDF it only differs from all.
    name = _short(call)
    if left.is_literal:
        left, right, name = right, left, _MIRRORED.get(name, name)
    is_harmless = right.is_literal and name not in ("Gt", "GtEq")
    yield from _without_nans([right] if is_harmless else [left, right], _COMPARES_NAN)


@_rule("BooleanFunction.IsBetween")
def _between(call: ExpressionCall) -> Conditions:
    _require(call, _are_alike(*(each.dtype for each in call.operands)))
    limits = call.operands[1:]
    # For both, NaN lies between no two numbers.
    checked = limits if all(map(_is_given, limits)) else call.operands
    yield from _without_nans(checked, _COMPARES_NAN)


@_rule("Operator.And Operator.Or Operator.Xor BooleanFunction.Not")
def _bitwise(call: ExpressionCall) -> None:
    _require(call, _keeps_type(call) and (call.dtype == pl.Boolean or call.dtype.is_integer()))


@_rule("Operator.LogicalAnd Operator.LogicalOr")
@_rule("Any All", "BooleanFunction.", row_wise=False)
def _logical(call: ExpressionCall) -> None:
    _require(call, _keeps_type(call))


@_rule("AllHorizontal AnyHorizontal", "BooleanFunction.")
def _logical_across(call: ExpressionCall) -> None:
    _require(call, _keeps_type(call) and all(each.reads_rows for each in call.operands))


@_rule("IsNan IsNotNan IsFinite IsInfinite", "BooleanFunction.")
def _float_class(call: ExpressionCall) -> None:
    _require(call, _is_number(call.input_type))


@_rule("BooleanFunction.IsIn")
def _membership(call: ExpressionCall) -> Conditions:
    needles, haystack = call.operands
    values, (nulls_equal,) = members(haystack), call.options
    _require(call, values is not None and _are_alike(needles.dtype, values.dtype))
    if nulls_equal:
        raise Differs("cuDF's is_in ignores nulls_equal")
    if haystack.is_literal and getattr(needles.dtype, "time_unit", None) == "ns":
        raise Differs("cuDF is given a list of times without their nanoseconds")
    yield from _without_nans([needles], _COMPARES_NAN)


# Arithmetic.


@_rule("Operator.Plus Operator.Minus Operator.Multiply fused")
def _arithmetic(call: ExpressionCall) -> Conditions:
    types = [each.dtype for each in call.operands]
    overflow = f"cuDF does not check that a result fits {call.dtype}"
    if call.dtype.is_decimal():
        is_product = call.name == "Operator.Multiply"
        _require(call, all(each.is_decimal() for each in types) and call.name != "fused")
        _require(call, is_product or _keeps_type(call))
        most = math.isqrt(_LARGEST_DECIMAL) if is_product else _LARGEST_DECIMAL // 2
        for operand in call.operands:
            yield from in_range(operand, -most, most, overflow)
    elif call.dtype.is_temporal():
        _require(call, call.name in ("Operator.Plus", "Operator.Minus"))
        _require(call, all(each.is_temporal() for each in types))
        if call.dtype == pl.Duration and types == [pl.Date, pl.Date]:
            most = int(bounds_of_type(call.dtype)[1]) // ticks_a_day(call.dtype) // 2
            for operand in call.operands:
                yield from in_range(operand, -most, most, overflow)
        else:
            _require(call, len({tick(each) for each in (call.dtype, *types)}) == 1)
    else:
        _require(call, _is_number(call.dtype) and _keeps_type(call))


@_rule("Operator.TrueDivide log sqrt cbrt exp sin cos tan arcsin arccos arctan sinh cosh tanh")
@_rule("degrees radians")
def _float_function(call: ExpressionCall) -> None:
    _require(call, call.dtype.is_float() and all(_is_number(each.dtype) for each in call.operands))


@_rule("pow")
def _power(call: ExpressionCall) -> None:
    base, exponent = call.operands
    # For 0.5 Polars takes a square root, which differs at -0.0 and minus infinity.
    is_whole = _is_given(exponent) and exponent.value % 1 == 0
    _require(call, call.dtype.is_float() and base.dtype == call.dtype and is_whole)


@_rule("Operator.FloorDivide Operator.Modulus")
def _integer_division(call: ExpressionCall) -> Conditions:
    _require(call, call.dtype.is_integer() and _keeps_type(call))
    dividend, divisor = call.operands
    low, high = bounds_of_type(call.dtype)
    reason = f"cuDF's {_short(call)} overflows near the ends of {call.dtype}"
    if low and not (_is_given(divisor) and divisor.value != -1):
        yield from in_range(dividend, low + 1, high, reason)
    if call.name == "Operator.Modulus":  # It adds the divisor to the remainder.
        yield from in_range(divisor, -(high // 2), high // 2, reason)


@_rule("abs negate sign floor ceil")
def _sign_or_whole(call: ExpressionCall) -> None:
    is_signed = call.dtype.is_signed_integer() and call.name not in ("floor", "ceil")
    _require(call, _keeps_type(call) and (call.dtype.is_float() or is_signed))


@_rule("round")
def _round(call: ExpressionCall) -> None:
    decimals, mode = call.options
    if decimals:
        raise Differs("cuDF rounds to decimal places otherwise than Polars")
    _require(call, call.dtype.is_float() and mode in ("half_to_even", "half_away_from_zero"))


@_rule("clip")
def _clip(call: ExpressionCall) -> Conditions:
    limits = call.operands[1:]
    _require(call, _is_number(call.dtype) and all(map(_is_given, limits)))
    _require(call, limits[0].value <= limits[-1].value)
    yield from _has_no_nans(call)


@_rule("min_horizontal max_horizontal sum_horizontal")
def _across(call: ExpressionCall) -> Conditions:
    _require(call, _is_number(call.dtype) and _keeps_type(call))
    if call.name != "sum_horizontal":
        yield from _has_no_nans(call)


# Strings.


@_rule("LenBytes LenChars", "StringFunction.")
def _length(call: ExpressionCall) -> None:
    _require(call, call.input_type == pl.String)


@_rule("StartsWith EndsWith StripPrefix StripSuffix", "StringFunction.")
@_rule("StripChars StripCharsStart StripCharsEnd", "StringFunction.")
def _with_text(call: ExpressionCall) -> None:
    text, pattern = call.operands
    # Without a pattern they strip whitespace, which for cuDF is any control character.
    _require(call, text.dtype == pattern.dtype == pl.String and _is_given(pattern))
    _require(call, pattern.value)


@_rule("StringFunction.Contains")
def _contains(call: ExpressionCall) -> None:
    _with_text(call)
    is_literal, _ = call.options
    if not is_literal and not _PLAIN_REGEX.fullmatch(call.operands[1].value):
        raise Differs("cuDF's regular expressions equal Polars' only for plain patterns")


@_rule("StringFunction.Replace")
def _replace(call: ExpressionCall) -> None:
    count, is_literal = call.options
    _require(call, is_literal and count in (1, -1) and all(map(_is_given, call.operands[1:])))
    _require(call, _keeps_type(call) and "$" not in call.operands[2].value)


@_rule("Slice Head Tail", "StringFunction.")
def _substring(call: ExpressionCall) -> None:
    text, first, *others = call.operands
    _require(call, text.dtype == pl.String and _is_given(first))
    for each in (first, *others):
        _require(call, each.is_literal and 0 <= (each.value or 0) <= _MOST_ROWS // 2)


@_rule("Lowercase Uppercase", "StringFunction.")
def _case(call: ExpressionCall) -> Conditions:
    (text,) = call.operands
    _require(call, text.dtype == pl.String and not text.is_literal)
    yield IsAscii(text, "cuDF changes the case of text beyond ASCII otherwise than Polars")


@_rule("StringFunction.ConcatHorizontal")
def _concatenation(call: ExpressionCall) -> None:
    _, ignores_nulls = call.options
    is_text = [each.dtype == pl.String or each.dtype.is_integer() for each in call.operands]
    _require(call, all(is_text) and not ignores_nulls and call.reads_rows)


# Dates and times.


@_rule("Year Quarter Month Day WeekDay OrdinalDay DaysInMonth IsLeapYear Date", "TemporalFunction.")
def _calendar(call: ExpressionCall) -> Conditions:
    time = call.operands[0]
    if not conditions.is_utc(time.dtype):
        raise Differs(f"cuDF takes the {_short(call)} of a {time.dtype} in UTC")
    low, high = (days * ticks_a_day(time.dtype) for days in (_FIRST_DAY, _LAST_DAY))
    yield from in_range(time, low, high, "cuDF's calendar is known only for the years 1 to 9999")


@_rule("Hour Minute Second Millisecond Microsecond Nanosecond Truncate", "TemporalFunction.")
def _clock(call: ExpressionCall) -> Conditions:
    _require(call, call.input_type == pl.Datetime)
    yield from _calendar(call) or ()


@_rule("TemporalFunction.ConvertTimeZone")
def _other_zone(call: ExpressionCall) -> None:
    _require(call, call.input_type == pl.Datetime)


@_rule("TemporalFunction.CastTimeUnit")
def _other_unit(call: ExpressionCall) -> Conditions:
    yield from conditions.of_conversion(call.operands[0], call.dtype)


@_rule("TotalDays TotalHours TotalMinutes TotalSeconds TotalMilliseconds", "TemporalFunction.")
def _total(call: ExpressionCall) -> None:
    _require(call, call.input_type == pl.Duration and call.dtype == pl.Int64)


# Reductions.


@_rule("count first last first_non_null last_non_null", "Agg.", row_wise=False)
def _position_or_count(call: ExpressionCall) -> None:
    _require(call, is_flat(call.dtype))


@_rule("Agg.n_unique", row_wise=False)
@_rule("IsUnique IsDuplicated IsFirstDistinct IsLastDistinct", "BooleanFunction.", row_wise=False)
def _distinct(call: ExpressionCall) -> None:
    _require(call, is_flat(call.input_type))


@_rule("Agg.min Agg.max", row_wise=False)
def _extreme(call: ExpressionCall) -> Conditions:
    _require(call, _keeps_type(call))
    yield from _has_no_nans(call)


@_rule("Agg.sum", row_wise=False)
def _sum(call: ExpressionCall) -> Conditions:
    (operand,) = call.operands
    _require(call, is_summable(operand.dtype))
    if operand.dtype.is_decimal():
        most = _LARGEST_DECIMAL // _MOST_ROWS
        yield from in_range(operand, -most, most, "cuDF does not check that a sum fits a Decimal")


@_rule("Agg.mean Agg.std Agg.var", row_wise=False)
def _moment(call: ExpressionCall) -> None:
    dtype = call.input_type
    _require(call, call.dtype.is_float() and (dtype.is_numeric() or dtype == pl.Boolean))


@_rule("Agg.median quantile", row_wise=False)
def _quantile(call: ExpressionCall) -> Conditions:
    operand, *quantile = call.operands
    _require(call, _is_number(operand.dtype) and call.dtype == pl.Float64)
    _require(call, all(_is_given(each) and 0 <= each.value <= 1 for each in quantile))
    if operand.dtype.is_float():
        reason = f"cuDF's {_short(call)} treats NaN and infinity otherwise than Polars'"
        yield from in_range(operand, -1e307, 1e307, reason)


@_rule("Agg.implode", row_wise=False)
def _implode(call: ExpressionCall) -> None:
    (operand,) = call.operands
    _require(call, call.context == "groups" and is_flat(operand.dtype) and _is_row_wise(operand))


# What reads other rows.


@_rule("Window", row_wise=False)
def _window(call: ExpressionCall) -> None:
    function, *keys = call.operands
    _require(call, call.context == "table" and function.reads_rows)
    _require(call, is_flat(call.dtype) and all(is_flat(each.dtype) for each in keys))
    (is_ordered,) = call.options
    if is_ordered and _uses(function, "Agg.std", "Agg.var"):
        raise Differs("cuDF's variance loses digits in an ordered window")


def _uses(call: ExpressionCall, *names: str) -> bool:
    return call.name in names or any(_uses(each, *names) for each in call.operands)


def _require_own_group(call: ExpressionCall) -> None:
    """In a window, cuDF evaluates their operands on the whole table."""
    _require(call, call.context == "table" or all(map(_is_row_wise, call.operands)))
    _require(call, is_flat(call.input_type))


@_rule("shift shift_and_fill diff", row_wise=False)
def _shift(call: ExpressionCall) -> None:
    _require_own_group(call)
    operand, distance, *fill = call.operands
    _require(call, _is_given(distance) and abs(distance.value) <= _MOST_ROWS)
    _require(call, _keeps_type(call, [operand, *fill]) and all(each.is_literal for each in fill))
    if call.name == "diff":
        _require(call, _is_number(call.dtype) and call.options == ("ignore",))


@_rule("fill_null_with_strategy", row_wise=False)
def _fill(call: ExpressionCall) -> None:
    _require_own_group(call)
    _require(call, call.options in (("forward", None), ("backward", None)))


@_rule("cum_sum cum_min cum_max cum_count", row_wise=False)
def _cumulative(call: ExpressionCall) -> Conditions:
    _require_own_group(call)
    if call.name != "cum_count":
        _require(call, _is_number(call.dtype) and _keeps_type(call))
        # In a window, cuDF widens the sum.
        _require(call, call.context == "table" or call.dtype in (pl.Int64, pl.Float64))
    if call.name in ("cum_min", "cum_max"):
        yield from _has_no_nans(call)


@_rule("rank", row_wise=False)
def _rank(call: ExpressionCall) -> Conditions:
    _require_own_group(call)
    yield from _has_no_nans(call)


@_rule("Filter Sort SortBy", row_wise=False)
def _selection(call: ExpressionCall) -> None:
    _require(call, all(is_flat(each.dtype) and each.reads_rows for each in call.operands))
