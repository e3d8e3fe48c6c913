"""Seeded runs of joins and aggregations, which reach the paths that single steps seldom do."""

import io
from random import Random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.support.ranks import STRATEGIES, on_ranks

c = pl.col
KEYS = ("a", "b", "c")


def table(random, number):
    """Keys with a hot value and some nulls; often sorted by one of them, in small row groups."""
    height = random.choice([0, 3, 12, 30, 30, 45])
    nulls = random.choice([0, 0, 2, 12])

    def key():
        return random.choices(
            [*range(12), None], [random.choice([1, 15]), *[1] * 11, nulls], k=height
        )

    columns = {f"{name}{number}": key() for name in KEYS} | {f"x{number}": range(height)}
    rows = pl.DataFrame(columns, schema=dict.fromkeys(columns, pl.Int64))
    if random.random() < 0.7:
        rows = rows.sort(f"a{number}", descending=random.random() < 0.2)
    file = io.BytesIO()
    rows.write_parquet(file, row_group_size=7)
    scan = pl.scan_parquet(file.getvalue())
    return scan.filter(c(f"x{number}") % 3 == 0) if random.random() < 0.4 else scan


def reshaped(random, rows, key):
    names = rows.collect_schema().names()
    value = c(random.choice(names))
    return random.choice(
        [
            rows,
            rows,
            rows,
            rows.group_by(key).agg(pl.exclude(key).max()),
            rows.with_columns(value.sum().over(key)),
            rows.select(key, *{random.choice(names)} - {key}).unique(),
            pl.concat([rows, rows.filter(value > 5)]),
        ]
    )


def query(seed):
    random = Random(seed)
    rows = table(random, 0)
    for number in range(1, random.randint(2, 4)):
        other = table(random, number)
        if random.random() < 0.5:
            other = reshaped(random, other, f"a{number}")
        sides = [rows, other] if random.random() < 0.7 else [other, rows]
        keys = []
        for side in sides:
            names = side.collect_schema().names()
            names = [name for name in names if name[0] in KEYS] or names
            keys.append(names if random.random() < 0.6 else random.sample(names, len(names)))
        count = min(random.choice([1, 1, 2]), *map(len, keys))
        rows = sides[0].join(
            sides[1],
            left_on=keys[0][:count],
            right_on=keys[1][:count],
            how=random.choice(["inner"] * 6 + ["left", "right", "full", "semi", "anti"]),
            nulls_equal=random.random() < 0.15,
            coalesce=random.choice([None, False]),
        )
        if random.random() < 0.3:
            rows = reshaped(random, rows, rows.collect_schema().names()[0])
    return rows


def compare(seeds, strategy, ranks):
    queries = [query(seed) for seed in seeds]
    results = on_ranks(lambda engine: [q.collect(engine=engine) for q in queries], ranks, strategy)
    for seed, each, result in zip(seeds, queries, results[0], strict=True):
        try:
            assert_frame_equal(result, each.collect(engine="in-memory"), check_row_order=False)
        except AssertionError as error:
            error.add_note(f"query({seed}) with {strategy!r} on {ranks} ranks")
            raise


@pytest.mark.parametrize(("number", "strategy"), list(enumerate(STRATEGIES)))
def test_runs_of_joins_give_the_answer_of_plain_polars(number, strategy):
    compare(range(number * 25, number * 25 + 25), strategy, 3 - number % 2)
