"""Steps on the key that files are stored by. These make the engine look at footers and paths."""

from tests.integration.differential.combinations import join_on
from tests.integration.differential.frames import UNORDERED, Frame, Unfit, bounds
from tests.integration.differential.query import Query
from tests.integration.differential.steps import aggregations, outputs


def _key(query: Query, frame: Frame) -> str:
    if (name := query.random.choice(query.keys)) not in frame.exact:
        raise Unfit
    return name


def filter_by_key(query: Query, frame: Frame) -> Frame:
    condition = bounds(query.random, frame, _key(query, frame))
    return query.then(frame, f"filter({condition}{{||, <bounds>}})")


def group_by_key(query: Query, frame: Frame) -> Frame:
    keys = f"{_key(query, frame)!r}{{|||, <name>}}"
    simple = f"pl.len(), {outputs(query, ['<number column>.{sum|min|max}()'])}"
    values = query.random.choice([simple, aggregations(query, frame)])
    return query.then(frame, f"group_by({keys}).agg({values})", UNORDERED)


def join_by_key(query: Query, left: Frame) -> Frame:
    random, right = query.random, query.table(query.random.choice([0, 1, 1, 1]))
    if random.random() < 0.3:
        right = filter_by_key(query, right)
    elif random.random() < 0.3:
        right = query.then(right, "filter(<boolean>)")
    name = _key(query, left)
    if name != query.keys[0] or random.random() < 0.2:  # A hive key has too many matches.
        right = query.then(right, f"group_by({name!r}).len({query.new_name()!r})", UNORDERED)
    sides = [left, right][:: random.choice([1, 1, -1])]
    return join_on(query, *sides, [(name, name)], plain=True)


def other_by_key(query: Query, frame: Frame) -> Frame:
    name = _key(query, frame)
    column = f"col({name!r})"
    choices = {
        f"select({name!r}, {{|<name>}}).unique()": UNORDERED,
        f"unique({name!r}, keep='none')": UNORDERED,
        f"select(low={column}.min(), high={column}.max(), n={column}.n_unique())": None,
        f"with_columns({query.new_name()}=pl.len().over({name!r}))": None,
        f"select({name!r}).sort({name!r}, descending=<flag>, nulls_last=<flag>)": None,
    }
    if frame.order.total and frame.rows[name].is_sorted():
        choices[f"set_sorted({name!r})"] = None
    return query.then(frame, *query.random.choice(list(choices.items())))


WEIGHTS = {filter_by_key: 5, group_by_key: 5, join_by_key: 7, other_by_key: 3}
