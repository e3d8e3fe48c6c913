"""A seeded job: a few generated queries, each with a result, a sink or an update in place."""

import sys
import time
import warnings
from random import Random

import polars as pl

import polars_spmd as spmd
from tests.integration.differential.comparison import difference
from tests.integration.differential.frames import ORDERED, Order
from tests.integration.differential.running import fault, outcome
from tests.integration.differential.tables import IMPORTS
from tests.integration.differential.trial import Trial, small_tables
from tests.support.ranks import cut

SCHEMA = {"id": pl.Int64, "key": pl.Int64, "value": pl.Int64}
ENDS = ("collect", "file", "parts", "csv", "append", "in place", "parts in place", "differential")
# An audit event, at which a job may be killed.
CALL = "tests.udf"


def slow(value):
    sys.audit(CALL)
    time.sleep(0.0002)
    return value * 7 % 101


def mapped(name):
    return pl.col(name).map_elements(slow, pl.Int64)


def on_batch(values):
    slow(0)
    return values + 1


def on_frame(rows):
    slow(0)
    return rows.filter(pl.col("id") % 5 > 0)


def on_group(rows):
    return rows.with_columns(value=pl.col("value") + slow(rows["id"].sum()))


def load(start):
    slow(0)
    ids = pl.select(id=pl.int_range(start, start + 6))
    return ids.with_columns(key=pl.col("id") % 9, value=pl.col("id") * 2)


def joined(rows):
    totals = rows.group_by("key").agg(total=pl.sum("value"))
    return rows.join(totals, on="key").select("id", "key", value=pl.col("total") - pl.col("value"))


def by_random_keys(rows):
    """Whatever is drawn, this changes nothing, unless two draws are mixed."""
    drawn = rows.with_columns(lot=pl.col("id").map_elements(draw, pl.Int64)).cache()
    sizes = drawn.group_by("lot").agg(size=pl.len())
    found = drawn.join(sizes, on="lot")
    return found.filter(pl.len().over("lot") == pl.col("size")).select(*SCHEMA)


def draw(_value):
    return slow(time.time_ns()) % 6


# Each keeps the schema and leaves `id` unique. The flag says whether the order is then known.
STEPS = [
    (lambda rows: rows.with_columns(value=mapped("value")), None),
    (lambda rows: rows.with_columns(key=mapped("id") % 12), None),
    (lambda rows: rows.filter(mapped("id") % 6 > 0), None),
    (lambda rows: rows.filter(pl.col("id") % 11 > 0), None),
    (
        lambda rows: rows.with_columns(
            pl.col("value").map_batches(on_batch, pl.Int64, is_elementwise=True)
        ),
        None,
    ),
    (lambda rows: rows.map_batches(on_frame, streamable=True), None),
    (lambda rows: rows.with_columns(pl.col("value") - pl.col("value").min().over("key")), None),
    (lambda rows: rows.group_by("key").map_groups(on_group, SCHEMA), False),
    (lambda rows: rows.sort("value", "id"), True),
    (lambda rows: rows.unique("id"), False),
    (joined, False),
    (by_random_keys, False),
]


class GeneratedJob:
    def __init__(self, seed, folder):
        self.folder, self._seed = folder, seed
        random = Random(seed)
        self._height = random.choice([0, 1, 3, *[20] * 3, *[60] * 6])
        self.queries = [
            (
                random.choice(ENDS),
                random.randrange(4),
                random.choices(STEPS, k=random.randint(1, 4)),
            )
            for _ in range(random.randint(1, 3))
        ]

    def _rows(self):
        ids = pl.select(id=pl.int_range(self._height))
        return ids.with_columns(key=pl.col("id") * 5 % 7, value=pl.col("id") % 13)

    def _query(self, source, steps):
        """And whether its order is known."""
        rows, is_ordered = self._rows().lazy(), True
        if source == 1:
            rows = spmd.from_map(load, range(0, self._height, 6), schema=SCHEMA)
        elif source > 1:
            rows = pl.scan_parquet(self.folder / "input")
        for step, order in steps:
            rows, is_ordered = step(rows), is_ordered if order is None else order
        return rows, is_ordered

    def prepare(self):
        """Writes the inputs. Returns what plain Polars gives for each query."""
        (self.folder / "input").mkdir()
        for at, part in enumerate(cut(self._rows(), 1, 0, 14, 5, 9, 12)):
            part.write_parquet(self.folder / "input" / f"{at}.parquet", row_group_size=4)
        expected = []
        for at, (end, source, steps) in enumerate(self.queries):
            query, is_ordered = self._query(source, steps)
            if end == "differential":
                expected.append(self._generate(at))
            elif end.endswith("in place"):
                self._rows().lazy().sink_parquet(self._target(at, end))
                expected.append((self._updated(self._rows().lazy()).collect(), False))
            else:
                expected.append((query.collect(), is_ordered and end in ("collect", "file", "csv")))
        return expected

    def _generate(self, at):
        """One of the differential tests' queries, to which the engine has Polars' answer."""
        random = Random(repr((self._seed, at)))
        while True:
            tables = small_tables(random)
            case = Trial(random, tables).generate()
            inputs = [each.lazy() for each in tables.rows]
            if isinstance(case.expected, pl.DataFrame):
                found = [
                    outcome(case.function, inputs, engine=e) for e in ("in-memory", "streaming")
                ]
                is_typed = case.function(*inputs).collect_schema() == case.expected.schema
                if is_typed and not any(
                    fault({0: e}, case.expected, case.result.order) for e in found
                ):
                    source = IMPORTS + tables.definitions + case.query.source(case.result)
                    (self.folder / f"{at}.py").write_text(source)
                    return case.expected, case.result.order

    def _target(self, at, end):
        path = self.folder / f"output-{at}"
        return pl.PartitionBy(path, key="key") if end.startswith("parts") else path

    @staticmethod
    def _updated(rows):
        return rows.with_columns(value=pl.col("value") + 1 + mapped("id"))

    def run(self, engine, at):
        end, source, steps = self.queries[at]
        query, target = self._query(source, steps)[0], self._target(at, end)
        if end == "differential":
            exec((self.folder / f"{at}.py").read_text(), namespace := {"__name__": "generated"})
            with engine.as_default():  # It may call `execute`.
                query = namespace["query"](namespace["rows0"].lazy(), namespace["rows1"].lazy())
        if end in ("collect", "differential"):
            return query.collect(engine=engine)
        if end == "append":
            return engine.sink_delta(query, target, mode="append")
        if end == "csv":
            return query.sink_csv(target, engine=engine)
        if end.endswith("in place"):
            if not self._height:
                return None
            query = self._updated(pl.scan_parquet(self.folder / f"output-{at}"))
        return query.sink_parquet(target, engine=engine)

    def fault(self, at, result, expected, order):
        end, path = self.queries[at][0], self.folder / f"output-{at}"
        with warnings.catch_warnings(action="ignore"):
            if end == "append":
                result = pl.read_delta(path)
            elif end == "csv":
                result = pl.read_csv(path, schema=SCHEMA)
            elif result is None:
                is_empty = path.is_dir() and not any(path.iterdir())
                result = (
                    expected.clear() if is_empty or not path.exists() else pl.read_parquet(path)
                )
        order = order if isinstance(order, Order) else ORDERED if order else Order(False)
        return difference(result, expected, order)
