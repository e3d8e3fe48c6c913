"""Steps on two or more tables: joins and concats."""

from collections.abc import Sequence

from tests.integration.differential.frames import ORDERED, UNORDERED, Frame, Order, Unfit, pick
from tests.integration.differential.query import Query
from tests.integration.differential.steps import some, sorted_by, spans

_FEW_PAIRS = 200_000


def _key_pair(query: Query, left: Frame, right: Frame) -> tuple[str, str]:
    random = query.random
    shared = [name for name in query.keys[:1] if name in left.exact and name in right.exact]
    if shared and random.random() < 0.7:
        return shared[0], shared[0]
    if random.random() < 0.35:
        kind = random.choice(["integer", "integer", "number", "text"])
        return pick(random, left, kind), pick(random, right, kind)
    name = pick(random, left)
    if twins := [each for each in right.exact if right.rows[each].dtype == left.rows[name].dtype]:
        return name, random.choice(twins)
    raise Unfit


def _limit_matches(query: Query, left: Frame, right: Frame, *keys: Sequence[str]) -> None:
    """Refuse a join that would take long to prove too large. `keys` are each side's expressions."""
    if len(left.rows) * len(right.rows) <= _FEW_PAIRS:
        return
    if not keys:
        raise Unfit
    sides = [
        f"{frame}.group_by(key=pl.struct({_fields(own)})).len()"
        for frame, own in zip((left, right), keys, strict=True)
    ]
    pairs = "(col('len').cast(pl.Int64) * col('len_right')).sum()"
    matches = query.rows_of(f"{sides[0]}.join({sides[1]}, on='key').select({pairs})")
    if matches.item() > query.most_rows:
        raise Unfit


def _fields(expressions: Sequence[str]) -> str:
    return ", ".join(f"field{at}={each}" for at, each in enumerate(expressions))


def _suffix(query: Query) -> str:
    return f"suffix='_{query.new_name()}'"


def _narrowed(query: Query, frame: Frame) -> Frame:
    """Often fewer columns, so that a chain of joins stays readable."""
    if query.random.random() < 0.5:
        return frame
    return query.then(frame, f"select({some(query, frame.rows.columns, 4)})")


def join(query: Query, left: Frame) -> Frame:
    random, right = query.random, _narrowed(query, query.other())
    if random.random() < 0.3:
        left, right = right, left
    pairs = [_key_pair(query, left, right) for _ in range(random.choice([1, 1, 2]))]
    return join_on(query, left, right, pairs)


def join_on(
    query: Query,
    left: Frame,
    right: Frame,
    pairs: Sequence[tuple[str, str]],
    *,
    plain: bool = False,
) -> Frame:
    """A `plain` join is on columns, in no order and without validation."""
    random = query.random
    how = random.choice(["inner", "inner", "left", "left", "right", "full", "semi", "anti"])
    keys = [[f"col({name!r})" for name in side] for side in zip(*pairs, strict=True)]
    # Polars takes the left side's values for a right key that is named twice, and so loses some.
    if how == "right" and len(set(keys[1])) < len(pairs):
        raise Unfit
    if not plain and random.random() < 0.2:
        keys[0][0] = query.expand(left, "<number>.cast(pl.Int64, strict=False)")
        keys[1][0] = query.expand(right, "(<integer column> % 3)")
    if how not in ("semi", "anti"):
        _limit_matches(query, left, right, *keys)
    maintain_order = random.choice(["none"] * 3 + ["left", "right", "left_right", "right_left"])
    validate = random.choice(["m:m"] * 7 + ["m:1", "1:m", "1:1"])
    if plain:
        maintain_order, validate = "none", "m:m"
    options = query.expand(left, "nulls_equal=<flag>, coalesce={None|None|True|False}")
    source = (
        f"{left}.join({right}, left_on=[{', '.join(keys[0])}], right_on=[{', '.join(keys[1])}], "
        f"how={how!r}, maintain_order={maintain_order!r}, validate={validate!r}, {options}, "
        f"{_suffix(query)})"
    )
    order = _join_order(how, maintain_order, left, right)
    # In a full join Polars takes null keys for duplicates, but only those of the shorter side.
    has_one_answer = how != "full" or "nulls_equal=True" in options
    may_refuse = "did not fulfill" if random.random() < 0.15 and has_one_answer else None
    return query.add(source, order, left, right, may_refuse=may_refuse)


def _join_order(how: str, maintain_order: str, left: Frame, right: Frame) -> Order:
    if how in ("semi", "anti"):
        return Order(maintain_order.startswith("left") and left.order.total)
    # With one side's order, the matches of one of its rows may come in any order.
    return Order("_" in maintain_order and left.order.total and right.order.total)


def join_in_one_order(query: Query, left: Frame) -> Frame:
    """`maintain_order` of one side, made visible by a row index on that side."""
    side, index = query.random.choice(["left", "right"]), query.new_name()
    numbered = query.then(query.in_order(left), f"with_row_index({index!r})")
    sides = [numbered, query.other()][:: 1 if side == "left" else -1]
    left_on, right_on = _key_pair(query, *sides)
    if index in (left_on, right_on):
        raise Unfit
    _limit_matches(query, *sides, [f"col({left_on!r})"], [f"col({right_on!r})"])
    how = query.random.choice(["inner", side, "full"])
    source = (
        f"{sides[0]}.join({sides[1]}, left_on={left_on!r}, right_on={right_on!r}, how={how!r}, "
        f"maintain_order={side!r}, {_suffix(query)})"
    )
    return query.add(source, Order(total=False, by=(index,)), *sides)


def cross_join(query: Query, left: Frame) -> Frame:
    right = _narrowed(query, query.other())
    _limit_matches(query, left, right)
    maintain_order = query.random.choice(["none", "none", "left_right", "right_left"])
    source = f"{left}.join({right}, how='cross', {maintain_order=}, {_suffix(query)})"
    return query.add(source, _join_order("cross", maintain_order, left, right), left, right)


def join_where(query: Query, left: Frame) -> Frame:
    right, suffix = _narrowed(query, query.other()), f"_{query.new_name()}"
    _limit_matches(query, left, right)
    conditions = []
    for _ in range(query.random.choice([1, 2])):
        ours, theirs = _key_pair(query, left, right)
        theirs += suffix if theirs in left.rows.columns else ""
        conditions.append(f"(col({ours!r}) {{<|>=|==|==|!=}} col({theirs!r}))")
    predicates = query.expand(left, query.random.choice([", ", " <or> "]).join(conditions))
    how = query.expand(left, "{||, how='left'|, how='right'}")
    source = f"{left}.join_where({right}, {predicates}, {suffix=}{how})"
    return query.add(source, UNORDERED, left, right)


def join_asof(query: Query, left: Frame) -> Frame:
    right = query.other()
    kind = query.random.choice(["index", "index", "finite"])
    left_on, right_on = pick(query.random, left, kind), pick(query.random, right, kind)
    if left.rows[left_on].dtype != right.rows[right_on].dtype:
        raise Unfit
    options = "strategy='{backward|forward|nearest}', allow_exact_matches=<flag>, coalesce=<flag>"
    if query.random.random() < 0.3:
        is_time = left.rows[left_on].dtype.is_temporal()
        options += ", tolerance=" + (f"'{spans(left, left_on)}'" if is_time else "{1|3}")
    left = sorted_by(query, left, left_on, keep_nulls=query.random.random() < 0.5)
    right = sorted_by(query, right, right_on, keep_nulls=query.random.random() < 0.5)
    if query.random.random() < 0.5:
        by_left, by_right = _key_pair(query, left, right)
        if by_left == left_on or by_right == right_on:  # Polars' streaming engine fails on that.
            raise Unfit
        options += f", {by_left=}, {by_right=}, check_sortedness=False"
    options = query.expand(left, options)
    source = f"{left}.join_asof({right}, {left_on=}, {right_on=}, {options}, {_suffix(query)})"
    return query.add(source, ORDERED, left, right)


def concat(query: Query, first: Frame) -> Frame:
    frames = [first, *(query.other() for _ in range(query.random.choice([1, 1, 2])))]
    query.random.shuffle(frames)
    how = query.random.choice(["vertical", "vertical_relaxed", "diagonal", "diagonal_relaxed"])
    if how.startswith("vertical"):
        common = [name for name in first.exact if all(name in each.exact for each in frames)]
        frames = [query.then(each, f"select({common})") for each in frames]
    for name in {name for each in frames for name in each.exact}:
        dtypes = {each.rows[name].dtype for each in frames if name in each.exact}
        # Whether a zero is negative is not determined after a group-by, but would show in text.
        if "Float" in str(dtypes) and "String" in str(dtypes) and len(dtypes) > 1:
            raise Unfit
    function = query.random.choice(["concat", "concat", "concat", "union"])
    order = Order(function == "concat" and all(each.order.total for each in frames))
    return query.add(f"pl.{function}([{', '.join(map(str, frames))}], {how=})", order, *frames)


def horizontal_concat(query: Query, left: Frame) -> Frame:
    right = query.in_order(query.other())
    right = query.then(right, f"select({query.new_name()}=<value>)")
    left = query.in_order(left)
    how = "horizontal" if len(left.rows) == len(right.rows) else "horizontal_extend"
    return query.add(f"pl.concat([{left}, {right}], {how=})", ORDERED, left, right)


def aligned_concat(query: Query, left: Frame) -> Frame:
    right = query.other()
    ours, theirs = _key_pair(query, left, right)
    left = query.then(left, f"select(k=col({ours!r}), {query.new_name()}=<column>)")
    right = query.then(right, f"select(k=col({theirs!r}), {query.new_name()}=<column>)")
    _limit_matches(query, left, right, ["col('k')"], ["col('k')"])
    how = query.random.choice(["align", "align_left", "align_right", "align_inner"])
    order = Order(total=False, by=("k",))
    return query.add(f"pl.concat([{left}, {right}], {how=})", order, left, right)


def merge_sorted(query: Query, left: Frame) -> Frame:
    right, key = query.other(), pick(query.random, left, "index")
    common = [name for name in left.exact if right.rows.schema.get(name) == left.rows[name].dtype]
    if key not in common:
        raise Unfit
    left, right = (query.then(sorted_by(query, f, key), f"select({common})") for f in (left, right))
    maintain_order = query.random.random() < 0.5
    order = Order(maintain_order, by=(key,))
    source = f"{left}.merge_sorted({right}, {key!r}, {maintain_order=})"
    return query.add(source, order, left, right)


WEIGHTS = {
    join: 20,
    join_in_one_order: 2,
    cross_join: 2,
    join_where: 4,
    join_asof: 7,
    concat: 8,
    horizontal_concat: 2,
    aligned_concat: 1,
    merge_sorted: 1,
}
