"""A pytest plugin that sends every lazy `collect` of Polars' own tests through thread ranks.

It writes each test's outcome and fallbacks to the file that `--spmd-record` names.
"""

import json
import queue
import threading
from concurrent.futures import Future
from dataclasses import replace

import polars as pl
import pytest

import polars_spmd as spmd
from polars_spmd.engine.base import fallback_policy

RANKS = 3
plain_collect = pl.LazyFrame.collect


class Ranks:
    """Ranks that stay up for the whole run, each taking the same queries in turn."""

    def __init__(self):
        self._inboxes = [queue.SimpleQueue() for _ in range(RANKS)]
        threading.Thread(target=spmd.run_threads, args=(self._serve, RANKS), daemon=True).start()

    def _serve(self, comm):
        with spmd.SPMDEngine(comm) as engine:
            engine._runner.settings = replace(engine._runner.settings, spread_rows=0)
            while job := self._inboxes[comm.rank].get():
                lf, options, outcome = job
                try:
                    outcome.set_result(plain_collect(lf, **{**options, "engine": engine}))
                except BaseException as error:
                    outcome.set_exception(error)

    def collect(self, lf, options):
        outcomes = [Future() for _ in self._inboxes]
        for inbox, outcome in zip(self._inboxes, outcomes, strict=True):
            inbox.put((lf, options, outcome))
        for outcome in outcomes:
            outcome.exception()
        return outcomes[-1].result()  # Rank 0's result may never have crossed the wire.

    def stop(self):
        for inbox in self._inboxes:
            inbox.put(None)


def _names_another_engine(options):
    is_builtin = options.get("engine", "auto") in ("auto", "streaming", "in-memory")
    return not is_builtin or "post_opt_callback" in options


class Recorder:
    def __init__(self, path):
        self._file = open(path, "a", buffering=1)  # noqa: SIM115
        self._queries = []

    def redirect(self):
        self._ranks = Ranks()

        def collect(lf, **options):
            flags = options.get("optimizations")
            is_eager = flags is not None and flags._pyoptflags.eager
            # Other threads are the ranks themselves, or UDFs that Polars is running.
            in_test = threading.current_thread() is threading.main_thread()
            if is_eager or not in_test or _names_another_engine(options):
                return plain_collect(lf, **options)
            self._queries.append([])
            return self._ranks.collect(lf, options)

        def note_fallback(_policy, _warn, cause, *_):
            self._queries[-1].append(cause.replace(" cannot be distributed", ""))

        pl.LazyFrame.collect = collect
        fallback_policy.report_fallback = note_fallback

    def pytest_runtest_logstart(self, nodeid):
        self._queries = []
        self._write(nodeid, "failed", "the process crashed or hung")  # Unless a line follows.

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            crash = getattr(report.longrepr, "reprcrash", None)
            self._write(report.nodeid, report.outcome, crash and crash.message[:400])

    def _write(self, test, outcome, failure):
        record = {"test": test, "outcome": outcome, "failure": failure, "queries": self._queries}
        print(json.dumps(record), file=self._file)

    def pytest_unconfigure(self):
        if hasattr(self, "_ranks"):
            self._ranks.stop()


def pytest_addoption(parser):
    parser.addoption("--spmd-record", required=True)
    parser.addoption("--spmd-plain", action="store_true", help="record plain Polars instead")


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # Tests run in a worker, which a crash only restarts.
        return
    recorder = Recorder(config.getoption("--spmd-record"))
    config.pluginmanager.register(recorder)
    if not config.getoption("--spmd-plain"):
        recorder.redirect()
