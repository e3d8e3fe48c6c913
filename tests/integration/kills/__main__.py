"""Runs generated jobs in forks of this process, which never starts Polars' threads itself."""

import argparse
import itertools
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from random import Random

import deltalake  # noqa: F401 (so that no fork has to import it)
import pyarrow.parquet  # noqa: F401

from tests.integration.kills.jobs import CALL, GeneratedJob
from tests.support.checkpoints import save_everything
from tests.support.ranks import RANDOM_ORDER, STRATEGIES, on_ranks

_TIMEOUT = 60
_STEPS_OF_FILES = {"os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir"}
_FORK = multiprocessing.get_context("fork")


def in_fork(folder, work, *arguments):
    """Its result, or `None` if it was killed."""

    def run():
        signal.alarm(_TIMEOUT)
        try:
            result = work(*arguments)
        except BaseException:
            result = RuntimeError(traceback.format_exc())
        (folder / "result").write_bytes(pickle.dumps(result))
        os._exit(0)

    (process := _FORK.Process(target=run)).start()
    process.join()
    if process.exitcode == -signal.SIGKILL:
        return None
    if process.exitcode:
        raise RuntimeError(f"the job has ended with {process.exitcode}")
    if isinstance(result := pickle.loads((folder / "result").read_bytes()), RuntimeError):
        raise result
    return result


def attempt(job, random, expected, *, is_killed):
    """Returns the faults, and how many rows were reused."""
    victim, events = random.randrange(len(job.queries)), itertools.count()
    last_event = int(2 ** random.uniform(0, 8))
    is_armed = False

    def kill():
        os.kill(os.getpid(), signal.SIGKILL)

    def on_event(name, _arguments):
        if is_armed and (name == CALL or name in _STEPS_OF_FILES) and next(events) >= last_event:
            kill()

    def program(engine):
        nonlocal is_armed
        results = []
        for at in range(len(job.queries)):
            is_armed |= is_killed and at == victim
            results.append(job.run(engine, at))
            if is_killed and at == victim:
                engine.comm.barrier()
                kill()
        return results, sum(each.reused_rows for each in engine._runner.history.recent())

    if random.random() < 0.8:
        save_everything(setattr)
    sys.addaudithook(on_event)
    ranks, strategy = random.randint(1, 5), random.choice(list(STRATEGIES))
    settings = (RANDOM_ORDER if random.random() < 0.3 else {}) | {
        "resumable_scan": (0, random.choice([0, 4]))
    }
    options = {"checkpoint_dir": job.folder / "checkpoints", "resume": True, "fallback": "silent"}
    by_rank = on_ranks(program, ranks, strategy, settings, progress=False, **options)
    faults = [
        f"query {at} on {ranks} ranks, {strategy}: {found}"
        for at, (result, wanted) in enumerate(zip(by_rank[-1][0], expected, strict=True))
        if (found := job.fault(at, result, *wanted))
    ]
    left = [*job.folder.glob("checkpoints/*/rows-*"), *job.folder.rglob(".spmd-done-*")]
    return faults + [f"{each} is left" for each in left[:1]], sum(each for _, each in by_rank)


def run_job(seed):
    random, counts = Random(f"kills {seed}"), Counter(jobs=1)
    with tempfile.TemporaryDirectory(prefix="kills-") as name:
        job = GeneratedJob(seed, folder := Path(name))
        try:
            # As bytes, since unpickling a frame here would start Polars.
            expected = in_fork(folder, lambda: pickle.dumps(job.prepare()))

            def run(own_seed, is_killed):
                return attempt(job, Random(own_seed), pickle.loads(expected), is_killed=is_killed)

            for _ in range(random.randint(1, 3)):
                assert in_fork(folder, run, random.random(), True) is None
                counts["kills"] += 1
            faults, reused = in_fork(folder, run, random.random(), False)
            counts["jobs that reused rows"] += reused > 0
        except RuntimeError as error:
            faults = [str(error)]
    counts["queries"] += len(job.queries)
    for each in faults:
        print(f"seed {seed} ({', '.join(end for end, *_ in job.queries)}): {each}", flush=True)
    counts["failed jobs"] += bool(faults)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="of jobs")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first job")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    began, total = time.monotonic(), Counter()
    for seed in range(options.first, options.first + options.count):
        total.update(run_job(seed))
    summary = ", ".join(f"{name}: {count}" for name, count in total.items())
    print(f"{summary}, in {time.monotonic() - began:.0f} s")
    return int(total["failed jobs"] > 0)


if __name__ == "__main__":
    sys.exit(main())
