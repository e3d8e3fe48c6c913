"""Classifies Polars' functions as row-wise or whole-column, by `Expression.operation`.

What is in neither set takes the fallback, even inside a group.
"""


def _names(top_level: str, **namespaces: str) -> frozenset[str]:
    inner = (f"{space}.{name}" for space, names in namespaces.items() for name in names.split())
    return frozenset({*top_level.split(), *inner})


# Row-wise whenever their operands are.
OPERATORS = _names(
    """
    Alias Cast Column Field KeepName RenameAlias Ternary
    And Eq EqValidity FloorDivide Gt GtEq LogicalAnd LogicalOr Lt LtEq Minus Modulus Multiply NotEq
    NotEqValidity Or Plus RustDivide TrueDivide TruncDivide Xor
    """
)

# Row-wise where Polars agrees, which depends on their arguments. UDFs and plugins say it of
# themselves.
ROW_WISE = OPERATORS | _names(
    """
    AnonymousFunction Element Eval FfiPlugin Literal Selector StructEval
    Abs AsList AsStruct Atan2 Bin Ceil Clip Coalesce CumSumHorizontal Cut DecimalArith Erf Erfc Exp
    FillNull Floor Hash Log Log1p MaxHorizontal MeanHorizontal MinHorizontal Mm3Hash Negate
    Reinterpret RepeatBy Replace ReplaceStrict Round RoundSF RowDecode RowEncode SetSortedFlag Sign
    SumHorizontal ToPhysical Truncate XLogY
    """,
    ArrayExpr="""
    ArgMax ArgMin Concat Contains CountMatches Dot Get Join Length Max Mean Median Min Shift Slice
    Sort Std Sum ToList ToStruct Var
    """,
    BinaryExpr="""
    Base64Decode Base64Encode Contains EndsWith Find FindMany Get Head HexDecode HexEncode
    Reinterpret Size Slice StartsWith Tail
    """,
    Bitwise="CountOnes CountZeros LeadingOnes LeadingZeros TrailingOnes TrailingZeros",
    Boolean="""
    AllHorizontal AnyHorizontal IsBetween IsClose IsFinite IsIn IsInfinite IsNan IsNotNan IsNotNull
    IsNull Not
    """,
    Business="AddBusinessDay BusinessDayCount IsBusinessDay",
    Categorical="EndsWith LenBytes LenChars Physical Slice StartsWith To",
    Extension="Storage To",
    FillNullWithStrategy="One Zero",
    ListExpr="""
    ArgMax ArgMin Concat Contains CountMatches Diff DropNulls Gather GatherEvery Get Join Length Max
    Mean Median Min Sample SetOperation Shift Slice Sort Std Sum ToArray ToMap ToStruct Var
    """,
    MapExpr="ContainsKey Entries Get Keys Length Values",
    Pow="Cbrt Generic Sqrt",
    Range="DateRanges DatetimeRanges IntRanges LinearSpaces TimeRanges",
    RowEncode="Ordered Unordered",
    Sql="Binary IsIn Round ToFloat",
    StringExpr="""
    Base64Decode Base64Encode ConcatHorizontal Contains ContainsAny CountMatches EndsWith
    EscapeRegex Extract ExtractAll ExtractGroups ExtractMany Find FindMany Format FromCodePoint Head
    HexDecode HexEncode JsonDecode JsonPathMatch LenBytes LenChars Lowercase Normalize PadEnd
    PadStart Replace ReplaceMany Reverse Slice Split SplitExact SplitN SplitRegex StartsWith
    StripChars StripCharsEnd StripCharsStart StripPrefix StripSuffix Strptime Tail Titlecase
    ToDecimal ToInteger Uppercase ZFill
    """,
    StructExpr="""
    Drop FieldByName JsonEncode MapFieldNames PrefixFields RenameFields SelectFields SuffixFields
    """,
    TemporalExpr="""
    BaseUtcOffset CastTimeUnit Century Combine ConvertTimeZone DSTOffset Date DateDiff Datetime
    DatetimeFunction Day DaysInMonth Duration Hour IsLeapYear IsoYear Microsecond Millennium
    Millisecond Minute Month MonthEnd MonthStart Nanosecond OffsetBy OrdinalDay Quarter Replace
    ReplaceTimeZone Round Second Time TimeStamp ToString TotalDays TotalHours TotalMicroseconds
    TotalMilliseconds TotalMinutes TotalNanoseconds TotalSeconds Truncate Week WeekDay WithTimeUnit
    Year
    """,
    Trigonometry="""
    ArcCos ArcCosh ArcSin ArcSinh ArcTan ArcTanh Cos Cosh Cot Degrees Radians Sin Sinh Tan Tanh
    """,
    TruncArith="IntDiv Rem",
)

# They read a whole column, or have a length of their own. In a group they see only its rows.
WHOLE_COLUMN = _names(
    """
    Explode Filter Gather Len Over Rolling Slice Sort SortBy
    Append ApproxNUnique ApproxQuantile ArgMax ArgMin ArgSort ArgUnique ArgWhere ConcatExpr
    Correlation CumCount CumFoldHorizontal CumMax CumMin CumProd CumReduceHorizontal CumSum DropNans
    DropNulls Entropy EwmMean EwmMeanBy EwmStd EwmSum EwmSumBy EwmVar ExtendConstant FoldHorizontal
    GatherEvery Hist IndexOf InterpolateBy Kurtosis LowerBound MaxBy MinBy Mode NullCount PctChange
    PeakMax PeakMin Product QCut Quantile RLE RLEID Random Rank Rechunk ReduceHorizontal Repeat
    Reshape Reverse RollingExpr RollingExprBy SearchSorted Shift ShiftAndFill Skew TopK TopKBy
    Unique UniqueCounts UpperBound ValueCounts
    """,
    Agg="""
    Count First FirstNonNull Implode Item Last LastNonNull Max Mean Median Min NUnique Std Sum Var
    """,
    ArrayExpr="Explode",
    Bitwise="And Or Xor",
    Boolean="""
    All Any HasNulls IsDuplicated IsEmpty IsFirstDistinct IsLastDistinct IsSorted IsUnique
    """,
    Diff="Drop Ignore",
    FillNullWithStrategy="Backward Forward Max Mean Min",
    Interpolate="Linear Nearest",
    Range="DateRange DatetimeRange IntRange LinearSpace TimeRange",
    StringExpr="ConcatVertical",
)

# They have no distributed form anywhere, for these reasons.
REFUSED = {
    "Agg.AggGroups": "agg_groups gives positions in the whole table",
    "Categorical.GetCategories": "a Categorical's categories differ from process to process",
}

# Two evaluations on the same rows may differ: in order, or since they run the user's code.
UNREPEATABLE = _names(
    """
    AnonymousFunction CumFoldHorizontal CumReduceHorizontal FfiPlugin FoldHorizontal Mode
    ReduceHorizontal Unique ValueCounts
    """
)
