"""One example: a few tables, split over some ranks, and a batch of queries on them."""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from random import Random

import polars as pl
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.differential import combinations, steps
from tests.differential.frames import Frame, Unfit
from tests.differential.query import Query, Refused
from tests.differential.running import Cluster, Outcome, QueryFunction, fault, outcome
from tests.differential.tables import IMPORTS, generate_split, generate_tables
from tests.ranks import STRATEGIES

# Starting ranks and building tables costs more than a query does.
QUERIES_PER_TRIAL = 10
_TABLES = 2
_STEPS = steps.WEIGHTS | combinations.WEIGHTS
_MOST_ATTEMPTS = 40


@dataclass
class Report:
    compared: int = 0
    with_rows: int = 0
    in_order: int = 0
    steps: Counter[str] = field(default_factory=Counter)
    # Scripts, each with a comment that says what is wrong.
    failures: list[str] = field(default_factory=list)
    # The same for queries that have no right answer, because Polars disagrees with itself.
    disputed: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return (
            f"{self.compared} queries compared ({self.with_rows} with rows, {self.in_order} in "
            f"order): {len(self.failures)} differ. Left out because Polars disagrees with "
            f"itself: {len(self.disputed)}."
        )


@dataclass(frozen=True)
class _Case:
    query: Query
    result: Frame
    function: QueryFunction
    expected: Outcome


class Trial:
    def __init__(
        self, random: Random, ranks: int, strategy: str, local_engine: str, lazy_parts: bool
    ) -> None:
        self._random = random
        sources = generate_tables(random, _TABLES)
        self._definitions = "".join(f"rows{at} = {each}\n" for at, each in enumerate(sources))
        self._namespace = {}
        exec(IMPORTS + self._definitions, self._namespace)
        self._tables: list[pl.DataFrame] = [self._namespace[f"rows{at}"] for at in range(_TABLES)]
        splits = [generate_split(random, len(table), ranks) for table in self._tables]
        self._cluster = Cluster(strategy, local_engine, splits, lazy_parts)
        self._files = self._cluster.files(self._tables)

    def run(self, report: Report) -> None:
        cases = []
        while len(cases) < QUERIES_PER_TRIAL:
            case, names = self._generate()
            if found := self._dispute(case):
                report.disputed.append(self._script(case, found))
            else:
                cases.append(case)
                report.steps.update(names)
        by_case = self._cluster.run([case.function for case in cases], self._tables)
        for case, outcomes in zip(cases, by_case, strict=True):
            report.compared += 1
            report.with_rows += not case.result.rows.is_empty()
            report.in_order += case.result.order.total
            if found := fault(outcomes, case.expected, case.result.order):
                report.failures.append(self._script(*self._earliest(case, found)))

    def _generate(self) -> tuple[_Case, list[str]]:
        query = Query(self._random, self._namespace, _TABLES)
        frame, names = query.table(), []
        length = self._random.choice([1, 2, 2, 3, 3, 4, 5])
        for step in self._random.choices(list(_STEPS), list(_STEPS.values()), k=_MOST_ATTEMPTS):
            try:
                frame = step(query, frame)
            except Unfit:
                continue
            except Refused as refused:
                return self._case(query, refused.frame, refused.error()), [*names, step.__name__]
            names.append(step.__name__)
            if len(names) == length:
                break
        return self._case(query, frame, frame.rows), names

    def _case(self, query: Query, result: Frame, expected: Outcome) -> _Case:
        exec(query.source(result), self._namespace)
        return _Case(query, result, self._namespace["query"], expected)

    def _dispute(self, case: _Case) -> str | None:
        """Both of Polars' engines have to give what it gave step by step, typed as declared."""
        sources = zip(self._tables, self._files, strict=True)
        inputs = [rows.lazy() if file is None else pl.scan_parquet(file) for rows, file in sources]
        for engine in ("in-memory", "streaming"):
            plain = outcome(case.function, inputs, engine=engine)
            if found := fault([plain], case.expected, case.result.order):
                return f"plain Polars, {engine}: {found}"
        if isinstance(case.expected, pl.DataFrame):
            declared = case.function(*inputs).collect_schema()
            if declared != case.expected.schema:
                return f"plain Polars declares {declared}\nand gives {case.expected.schema}"
        return None

    def _earliest(self, case: _Case, found: str) -> tuple[_Case, str]:
        """The first intermediate result that is wrong. Shrinking would take far longer."""
        earlier = [f for f in case.query.frames if f.statements < case.result.statements]
        shorter = [self._case(case.query, frame, frame.rows) for frame in earlier]
        by_case = self._cluster.run([each.function for each in shorter], self._tables)
        for each, outcomes in zip(shorter, by_case, strict=True):
            if (wrong := fault(outcomes, each.expected, each.result.order)) and (
                not self._dispute(each)
            ):
                return each, wrong
        return case, found

    def _script(self, case: _Case, found: str) -> str:
        comment = "".join(f"# {line}\n" for line in found.splitlines())
        tables = ", ".join(f"rows{at}" for at in range(_TABLES))
        return (
            f"{comment}{IMPORTS}\nfrom tests.differential.running import Cluster, Order, check\n\n"
            f"{self._definitions}\n{case.query.source(case.result)}\n"
            f"check(query, [{tables}], {self._cluster}, {case.result.order})\n"
        )


def run_trials(report: Report, queries: int, run_seed: int) -> None:
    """Compare this many queries, rounded up to whole trials. A seed always gives the same ones."""
    numbers = itertools.count()

    @seed(run_seed)
    @settings(
        max_examples=-(-queries // QUERIES_PER_TRIAL),
        phases=[Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        # One draw for all values and steps: drawing each would take longer than the queries do.
        entropy=st.binary(min_size=8, max_size=8),
        ranks=st.sampled_from([3, 2, 3, 2, 2, 4, 5, 1]),
        strategy=st.sampled_from(list(STRATEGIES)),
        local_engine=st.sampled_from(["streaming", "streaming", "in-memory"]),
        lazy_parts=st.booleans(),
    )
    def trial(entropy: bytes, **cluster) -> None:
        # Hypothesis likes to repeat a draw; that should still give new queries.
        Trial(Random(repr((run_seed, next(numbers), entropy))), **cluster).run(report)

    trial()
