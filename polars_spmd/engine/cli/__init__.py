"""Parses the arguments of the `polars-spmd` command, and runs its subcommand."""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial

from polars_spmd.common.errors import CommandError
from polars_spmd.engine.cli.checkpoints import list_checkpoints
from polars_spmd.engine.cli.doctor import examine
from polars_spmd.engine.cli.recover import recover
from polars_spmd.engine.cli.run import run_job

_COMMANDS: dict[str, Callable[..., int]] = {
    "checkpoints": list_checkpoints,
    "doctor": examine,
    "recover": recover,
    "run": run_job,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Return the exit status."""
    options = vars(_parser().parse_args(arguments))
    try:
        return _COMMANDS[options.pop("command")](**options)
    except CommandError as error:
        print(f"polars-spmd: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="polars-spmd", description="Run a Polars script on several ranks."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run",
        help="start a script on MPI ranks, or once with its queries on ranks",
        description="Start a script on MPI ranks, or with --driver once. Returns its exit status.",
        usage="%(prog)s [options] (script | -m module) [arguments]",
        allow_abbrev=False,
    )
    add = run.add_argument
    add(
        "-n",
        "--ranks",
        type=_count,
        metavar="N",
        help="how many in all (default: one for each of --hosts, for each Slurm task, or under "
        "--driver for each core)",
    )
    add("--hosts", metavar="A,B", help="reached with ssh; A:4,B:2 says how many ranks each gets")
    add(
        "--threads",
        type=_count,
        metavar="N",
        help="for each rank (default: POLARS_MAX_THREADS, or the rank's share of its host)",
    )
    add("--label", action="store_true", help="start each line of output with its rank")
    add("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    add(
        "program",
        nargs=argparse.REMAINDER,
        metavar="script",
        help="everything after it is passed to the script",
    )
    _add_checkpoint_options(run.add_argument_group("checkpoints").add_argument)
    _add_driver_options(run.add_argument_group("one driver").add_argument)
    summary = "check this installation or, under a launcher, all hosts of the job"
    commands.add_parser("doctor", help=summary, description=f"{summary.capitalize()}.")
    summary = "finish or undo the commit of a killed job, and say which"
    commands.add_parser(
        "recover", help=summary, description=f"{summary.capitalize()}."
    ).add_argument("path", metavar="PATH", help="the file, folder or URL that the job wrote")
    summary = "list the jobs in a checkpoint folder, or remove those that have stopped"
    add = commands.add_parser(
        "checkpoints", help=summary, description=f"{summary.capitalize()}."
    ).add_argument
    add("path", metavar="DIR", help="the folder or URL that was given as checkpoint_dir")
    add("--remove", action="store_true", help="remove all but running jobs' checkpoints")
    return parser


def _add_checkpoint_options(add: Callable[..., object]) -> None:
    add("--checkpoint-dir", metavar="DIR", help="save finished work in this shared folder or URL")
    add("--resume", action="store_true", help="reuse what an earlier run of this job has saved")
    add(
        "--retries",
        type=partial(_count, least=0),
        default=0,
        metavar="N",
        help="start the job again after it has lost a rank, up to N times",
    )


def _add_driver_options(add: Callable[..., object]) -> None:
    """Those after the first are `None` unless they are given."""
    add("--driver", action="store_true", help="run the script once, and its lazy queries on ranks")
    switch = partial(add, action="store_true", default=None)
    switch("--always-distribute", help="send even the queries that are too small to gain")
    switch("--explain", help="say on stderr where each query runs, and how")
    add("--profile", metavar="FILE", help="write the recent queries' profiles at the end, as CSV")
    add("--memory-limit", metavar="SIZE", help="for each rank, such as 4GiB")
    add("--spill-dir", metavar="FOLDER", help="for rows that do not fit in memory")
    add("--fallback", choices=("warn", "raise", "silent"), help="for what cannot be distributed")
    add("--local-engine", choices=("streaming", "in-memory", "gpu"), help="what each rank uses")
    add("--timeout", type=float, metavar="SECONDS", help="to wait for a rank that is late")
    add("--progress", type=_progress, metavar="{auto,bars,lines,off}", help="of long queries")
    add("--address", help="of this host, at which other hosts reach it")


def _progress(text: str) -> bool | str:
    return {"auto": True, "off": False}.get(text, text)


def _count(text: str, least: int = 1) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(
            f"must be a whole number of at least {least}, not {text!r}"
        )
    return int(text)
