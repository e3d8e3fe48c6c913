"""The part that all launched programs share. Peers import it too, so it needs no Polars."""

import argparse
import faulthandler
import traceback
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness.outcomes import Answer, Failure, Outcome, save_outcome


def worker_options() -> argparse.Namespace:
    """Read the command line, and start the watchdog."""
    parser = argparse.ArgumentParser()
    parser.add_argument("queries", nargs="+")
    parser.add_argument("--side", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--scale", type=float, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--timeout", type=float, required=True)
    parser.add_argument("--warm-up", type=Path, help="data to run each query on first")
    parser.add_argument("--memory-limit")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--workers", type=int, help="processes that a peer starts")
    options = parser.parse_args()
    restart_watchdog(options.timeout)
    return options


def serve(
    options: argparse.Namespace,
    run: Callable[[str, Path], Answer],
    rank: int = 0,
    barrier: Callable[[], object] = lambda: None,
) -> None:
    """Save what `run` gives for each query's name and the data's folder."""
    for name in options.queries:
        restart_watchdog(options.timeout)
        outcome: Outcome
        try:
            if options.warm_up:
                run(name, options.warm_up)
            outcome = run(name, options.data)
        except Exception:
            outcome = Failure(traceback.format_exc())
        save_outcome(options.output, name, rank, outcome)
        barrier()  # A crash in the next query must not cost a rank this outcome.
    restart_watchdog(options.timeout)


def restart_watchdog(seconds: float) -> None:
    """A stuck process prints its stacks and exits, and the launcher then ends the rest."""
    faulthandler.dump_traceback_later(seconds, exit=True)
