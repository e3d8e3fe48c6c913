"""Compares generated queries with plain Polars, and writes a script for each that differs."""

import argparse
import gc
import sys
import warnings
from pathlib import Path

from tests.differential.trial import Report, run_trials

parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
parser.add_argument("--queries", type=int, default=1000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--scripts", type=Path, help="a folder for them; by default they are printed")
arguments = parser.parse_args()

warnings.simplefilter("ignore")  # Polars comments on many of the odd queries.
sys.setswitchinterval(0.1)  # The ranks wait for each other often enough.
gc.freeze()  # Spares the collector everything that was imported.
report = Report()
try:
    run_trials(report, arguments.queries, arguments.seed)
finally:
    if arguments.scripts is None:
        print(*report.failures, sep="\n")
    else:
        arguments.scripts.mkdir(parents=True, exist_ok=True)
        for kind, scripts in (("failure", report.failures), ("disputed", report.disputed)):
            for number, script in enumerate(scripts):
                (arguments.scripts / f"{kind}_{arguments.seed}_{number}.py").write_text(script)
    print(report)
sys.exit(bool(report.failures))
