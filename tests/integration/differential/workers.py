"""Runs trials in other processes, so that a long run outlives a crash or a hang of one of them."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool

from tests.integration.differential.report import Report

_TRIAL_SECONDS = 600
# A process is then replaced, so that memory stays flat whatever Polars and the writers cache.
_TRIALS_PER_PROCESS = 500


def run_trials(seed: int, numbers: range, jobs: int) -> Iterator[Report]:
    """The report of each trial, as they end."""
    waiting, running = iter(numbers), {}
    pools, ages = [_pool(job) for job in range(jobs)], [0] * jobs

    def start(job: int) -> None:
        if (number := next(waiting, None)) is not None:
            running[pools[job].submit(_run, seed, number)] = job, number

    try:
        for job in range(jobs):
            start(job)
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, number = running.pop(future)
                try:
                    report = future.result()
                except BrokenProcessPool:
                    report = _failure(seed, number, "the process crashed or hung")
                    ages[job] = _TRIALS_PER_PROCESS
                ages[job] += 1
                if ages[job] >= _TRIALS_PER_PROCESS:
                    pools[job].shutdown()
                    pools[job], ages[job] = _pool(job), 0
                start(job)
                yield report
    finally:
        for pool in pools:
            pool.shutdown(cancel_futures=True)


def _pool(job: int) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _prepare, (job,))


def _prepare(job: int) -> None:
    """Thread ranks mostly wait for each other, which is a quarter cheaper on a single core."""
    os.environ.setdefault("POLARS_MAX_THREADS", "2")
    os.environ["RUST_BACKTRACE"] = "0"
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has these.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[-1 - job % len(cores)]])
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    sys.setswitchinterval(0.1)
    gc.set_threshold(50_000)
    warnings.simplefilter("ignore")  # Polars comments on many of the odd queries.
    faulthandler.enable()


def _run(seed: int, number: int) -> Report:
    from tests.integration.differential.trial import (
        run_trial,  # Polars must start after `_prepare`.
    )

    faulthandler.dump_traceback_later(_TRIAL_SECONDS, exit=True)
    try:
        return run_trial(seed, number)
    except BaseException:  # Polars' panics are no `Exception`.
        return _failure(seed, number, traceback.format_exc())
    finally:
        faulthandler.cancel_dump_traceback_later()


def _failure(seed: int, number: int, what: str) -> Report:
    comment = "".join(f"# {line}\n" for line in what.splitlines())
    script = f"from {__package__}.trial import run_trial\n\nprint(run_trial({seed}, {number}))\n"
    return Report(failures=[comment + script])
