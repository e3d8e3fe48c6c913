"""Runs generated queries through cuDF's real translator, and counts what runs on the CPU and why.

    .venv-gpu/bin/python -m tests.streaming.gpu.generated --queries 2000

`kernels` stands in for the device, unless `--device` is given.
"""

import argparse
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, field, replace
from random import Random

import polars as pl
import pytest

from polars_spmd.streaming.gpu.context import GpuContext
from polars_spmd.streaming.planner import physical
from tests.integration.differential import steps
from tests.integration.differential.query import POLARS_ERRORS
from tests.integration.differential.running import fault, outcome
from tests.integration.differential.trial import _STEPS, QUERIES_PER_TRIAL, Trial, small_tables
from tests.streaming.gpu.support import PretendedGpus, plain_translation

# Why docs/guide/gpu.md says that a fragment of ours is refused, though its query is not.
_PRUNED = "Polars' optimiser removes what cuDF refuses"
DOCUMENTED = (_PRUNED, "Array columns", "condition of an outer join", "other columns or types")


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)
    # For each reason, the queries in which a fragment was refused though the whole is accepted.
    refused: dict[str, list[str]] = field(default_factory=dict)
    wrong: list[str] = field(default_factory=list)

    @property
    def undocumented(self):
        return {why: each for why, each in self.refused.items() if not is_documented(why)}

    def __str__(self):
        lines = [f"{count:6} {what}" for what, count in self.counts.items()]
        lines += [f"{len(each):10} {why}" for why, each in sorted(self.refused.items())]
        return "\n".join([*lines, f"{len(self.wrong):6} differ from Polars"])


def is_documented(reason):
    return any(each in reason for each in DOCUMENTED)


def run_trials(trials, seed, monkeypatch):
    tally, planned, met = Tally(), set(), set()
    place = physical.place

    def placing(*arguments):
        placement = place(*arguments)
        refusals = (each for each in placement.values() if each.refused)
        planned.update(f"{type(each.refused).__name__}: {each.reason}" for each in refusals)
        return placement

    # `execute` would make several queries of one, and cuDF would be shown only the last.
    monkeypatch.setitem(_STEPS, steps.execute, 0)
    monkeypatch.setattr(physical, "place", placing)
    monkeypatch.setattr(GpuContext, "report", lambda _, reason: met.add(reason))
    for number in range(trials):
        random = Random(repr((seed, number)))
        tables = small_tables(random)
        trial = Trial(random, tables)
        cluster = replace(tables.cluster, local_engine="gpu", fallback="silent")
        for _ in range(QUERIES_PER_TRIAL):
            case = trial.generate()
            tally.counts["generated"] += 1
            verdict = _verdict(case, tables.rows)
            if verdict is None:
                continue
            tally.counts["accepted whole by cuDF's translator"] += 1
            planned.clear()
            met.clear()
            (run,) = cluster.run([case.function], tables.rows)
            source = f"# trial {number}, {cluster}\n{case.query.source(case.result)}"
            is_pruned = _is_refused_unless_optimised(case, tables.rows)
            _count(tally, verdict, planned, met, source, is_pruned)
            found = fault(run.outcomes, case.expected, case.result.order)
            if found and not _is_disputed(case, tables.rows):
                tally.wrong.append(f"{found}\n{tables.definitions}{source}")
    return tally


def _verdict(case, tables):
    """Nothing if cuDF refuses the whole query; otherwise our translator's objections to it."""
    from polars_spmd.streaming.gpu.plan_translator import PlanTranslator

    try:
        query = case.function(*(each.lazy() for each in tables))
        if plain_translation(query) is None:
            return None
    except POLARS_ERRORS:
        return None
    engine = pl.GPUEngine(executor="in-memory")
    translator = PlanTranslator(query._ldf.visit(), engine, upload=lambda rows: rows)
    translator.translate_ir()
    return translator.errors


def _is_refused_unless_optimised(case, tables):
    query = case.function(*(each.lazy() for each in tables))
    try:
        return plain_translation(query, pl.QueryOptFlags.none()) is None
    except POLARS_ERRORS:
        return False


def _count(tally, objections, planned, met, source, is_pruned):
    from polars_spmd.streaming.gpu.conditions import Differs

    assert all(isinstance(each, Differs) for each in objections[:1]), (objections, source)
    ours = {why for why in planned | met if "cannot translate" in why or not objections}
    ours -= {why for why in met if _is_of_a_guard(why)}
    if is_pruned:
        ours = {_PRUNED if "cannot translate" in why else why for why in ours}
    for why in ours:
        tally.refused.setdefault(why, []).append(source)
    if objections:
        tally.counts["  not known to give Polars' answer there"] += 1
    elif ours:
        tally.counts["  known to, but a fragment of ours is refused"] += 1
    elif met:
        tally.counts["  on the GPU but for pieces that a guard stopped"] += 1
    else:
        tally.counts["  on the GPU"] += 1


def _is_of_a_guard(reason):
    return any(each in reason for each in ("NaN", "does not check", "ASCII", "overflows", "years"))


def _is_disputed(case, tables):
    """Whether plain Polars has no one answer."""
    plain = (outcome(case.function, tables, engine=each) for each in ("in-memory", "streaming"))
    return any(fault({0: each}, case.expected, case.result.order) for each in plain)


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.streaming.gpu.generated", description=__doc__
    )
    parser.add_argument("--queries", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", action="store_true", help="use a real GPU")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # Polars comments on many of the odd queries.
    with pytest.MonkeyPatch.context() as monkeypatch:
        if not arguments.device:
            PretendedGpus().install(monkeypatch)
        tally = run_trials(arguments.queries // QUERIES_PER_TRIAL, arguments.seed, monkeypatch)
    for why, sources in tally.undocumented.items():
        print(f"# {why}\n{min(sources, key=len)}")
    print(*tally.wrong, tally, sep="\n")
    return bool(tally.wrong or tally.undocumented)


if __name__ == "__main__":
    sys.exit(main())
