"""Compares generated queries with plain Polars, and writes a script for each that differs."""

import argparse
import sys
import time
from pathlib import Path

from tests.integration.differential.report import Report
from tests.integration.differential.trial import FILES_EVERY, QUERIES_PER_TRIAL
from tests.integration.differential.workers import run_trials

_PROGRESS_EVERY = 1000

parser = argparse.ArgumentParser(
    prog="python -m tests.integration.differential", description=__doc__
)
parser.add_argument("--queries", type=int, default=1000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--jobs", type=int, default=1, help="processes, each on a core of its own")
parser.add_argument("--only-files", action="store_true", help="by default a fifth read files")
parser.add_argument("--scripts", type=Path, help="a folder for them; by default they are printed")
arguments = parser.parse_args()
if arguments.jobs < 1:
    parser.error("--jobs must be at least 1")


def keep(kind: str, scripts: list[str], first_number: int) -> None:
    for number, script in enumerate(scripts, first_number):
        if arguments.scripts is not None:
            arguments.scripts.mkdir(parents=True, exist_ok=True)
            (arguments.scripts / f"{kind}_{arguments.seed}_{number}.py").write_text(script)
        elif kind == "failure":
            print(script, flush=True)


trials = -(-arguments.queries // QUERIES_PER_TRIAL)
numbers = range(trials)
if arguments.only_files:
    numbers = range(FILES_EVERY - 1, trials * FILES_EVERY, FILES_EVERY)
total, started = Report(), time.monotonic()
try:
    for report in run_trials(arguments.seed, numbers, arguments.jobs):
        keep("failure", report.failures, len(total.failures))
        keep("disputed", report.disputed, len(total.disputed))
        total.add(report)
        if report.compared and total.compared % _PROGRESS_EVERY == 0:
            print(f"{time.monotonic() - started:.0f} s: {total.headline}", flush=True)
finally:
    print(total)
sys.exit(bool(total.failures))
