"""Runs Polars' own tests on 3 thread ranks, and reports failures and fallbacks.

usage: python -m tools.polars_suite POLARS_CHECKOUT [TEST_PATH ...]
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
DEFAULT_TESTS = ["tests/unit/lazyframe", "tests/unit/operations", "tests/unit/sql"]


def run_pytest(directory, records, arguments):
    records.unlink(missing_ok=True)
    records.touch()
    command = [sys.executable, "-m", "pytest", "-p", "tools.polars_suite.redirect"]
    command += [f"--spmd-record={records}", "--numprocesses=1", "--dist=load"]
    command += ["--max-worker-restart=1000"]
    command += ["--timeout=120", "--timeout-method=thread", "--continue-on-collection-errors"]
    command += ["--tb=line", "--quiet", "-p", "no:cacheprovider", *arguments]
    with records.with_suffix(".log").open("w") as log:
        environment = {**os.environ, "PYTHONPATH": str(PROJECT)}
        subprocess.run(command, cwd=directory, env=environment, stdout=log, stderr=log, check=False)
    return {record["test"]: record for record in map(json.loads, records.open())}


def report(distributed, plain):
    passed = [each for each in distributed.values() if each["outcome"] == "passed"]
    failed = [distributed[test] for test, each in plain.items() if each["outcome"] == "passed"]
    failed = [each for each in failed if each["outcome"] == "failed"]
    for each in failed:
        print(f"FAILED {each['test']}: {' '.join(str(each['failure']).split())[:200]}")

    queries = [fallbacks for each in passed + failed for fallbacks in each["queries"]]
    reasons = Counter(_kind_of(reason) for fallbacks in queries for reason in set(fallbacks))
    for reason, count in reasons.most_common(40):
        print(f"FALLBACK {count:6} {reason}")

    using = [each for each in passed + failed if each["queries"]]
    print(_rate("tests pass", len(passed), len(passed) + len(failed)))
    print(_rate("tests with a lazy query pass", len(using) - len(failed), len(using)))
    print(_rate("queries need no fallback", sum(not each for each in queries), len(queries)))


def _kind_of(reason):
    """Without the expression that a reason quotes, but for its last function."""
    quoted = re.search(r"(\w+)\([^()]*(?:\(.*\))?[^()]*\)\)* (needs all rows at once)", reason)
    return f"{quoted[1]} {quoted[2]}" if quoted else reason[:120]


def _rate(what, part, whole):
    return f"{part} of {whole} {what} ({part / max(whole, 1):.2%})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a clone of Polars, outside this project")
    parser.add_argument("tests", nargs="*", default=DEFAULT_TESTS, help="relative to py-polars")
    parser.add_argument("--records", type=Path, help="the folder for each test's record and logs")
    options = parser.parse_args()
    directory = options.checkout / "py-polars"
    if not (directory / "tests").is_dir():
        parser.error(f"{directory / 'tests'} does not exist; give the root of a clone of Polars")
    records = options.records or Path(tempfile.mkdtemp(prefix="polars-suite-"))
    records.mkdir(parents=True, exist_ok=True)

    distributed = run_pytest(directory, records.resolve() / "distributed.jsonl", options.tests)
    if not distributed:
        sys.exit(f"no test ran; see {records / 'distributed.log'}")
    # Only a test that passes on plain Polars says anything about this engine.
    failed = [test for test, each in distributed.items() if each["outcome"] == "failed"]
    functions = sorted({test.partition("[")[0] for test in failed})
    plain = functions and run_pytest(
        directory, records.resolve() / "plain.jsonl", ["--spmd-plain", *functions]
    )
    report(distributed, {test: plain[test] for test in failed if test in plain})
    print(f"Records and logs are in {records}")


if __name__ == "__main__":
    main()
