"""Implements `polars-spmd run --driver`, which runs a script once and its queries on ranks."""

import atexit
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from polars_spmd.collectives.bootstrap import rank_process
from polars_spmd.common.errors import SPMDError
from polars_spmd.engine.cli.attempts import AttemptOutcome, Attempts
from polars_spmd.engine.launcher import keeper, rank_main
from polars_spmd.engine.launcher.supervision import is_in_the_foreground
from polars_spmd.engine.process.default_engine import DefaultEngine
from polars_spmd.streaming.executor.checkpoints.options import ATTEMPT

_START = "from polars_spmd.engine.cli.driver import drive; drive()"
_LOST_A_RANK = os.EX_TEMPFAIL
_POLL = 0.02


def run_driver(program: Sequence[str], options: Mapping[str, Any], attempts: Attempts) -> int:
    """In a new interpreter, so that a UDF's `hash` is the same on the driver as on the ranks."""
    command = [
        sys.executable,
        "-P",
        *["-O"] * sys.flags.optimize,
        "-c",
        _START,
        json.dumps(options),
    ]
    environment = os.environ | rank_process.shared_hash_seed()
    if attempts == Attempts(None, resume=False, retries=0):
        os.execve(sys.executable, [*command, *program], environment)

    def start(variables: Mapping[str, str], received: list[int]) -> AttemptOutcome:
        parent, passed_on = os.getpid(), 0
        driver = subprocess.Popen(
            [*command, *program],
            env={**environment, **variables},
            preexec_fn=lambda: keeper.signal_when_orphaned(signal.SIGKILL, parent),
        )
        while (code := driver.poll()) is None:
            for number in received[passed_on:]:
                passed_on += 1
                if number != signal.SIGINT or not is_in_the_foreground():  # Or it has had this too.
                    driver.send_signal(number)
            time.sleep(_POLL)
        return AttemptOutcome(code if code >= 0 else 128 - code, code < 0 or code == _LOST_A_RANK)

    return attempts.run(start)


def drive() -> None:
    """Acts as `python script.py`, with the engine as Polars' default."""
    options, sys.argv[:] = json.loads(sys.argv[1]), sys.argv[2:]
    is_module, profile = options.pop("is_module"), options.pop("profile", None)
    try:
        engine = DefaultEngine(**options)
    except (SPMDError, ValueError) as error:
        print(f"polars-spmd: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    # The first handler, so it runs after the script's threads and its own handlers.
    atexit.register(_finish, engine, profile and os.path.abspath(profile), os.getpid())
    pl.Config.set_engine_affinity(engine)
    rank_main.run_as_python(is_module, _LOST_A_RANK if ATTEMPT in os.environ else 1)


def _finish(engine: DefaultEngine, profile: str | None, pid: int) -> None:
    if os.getpid() != pid:
        return
    if profile is not None:
        # Plans and errors can quote values, so a new file is its owner's alone.
        with open(profile, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            engine.profiles().write_csv(file)
    engine.__exit__(None, SystemExit(), None)
