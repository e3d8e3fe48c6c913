"""Starts a rank of `polars-spmd run`: forks its keeper, then acts as `python script.py`.

It is run by its path and imports only the standard library, so that the script can still set
variables before Polars loads, and so that it works on a host whose packages are broken.
"""

import atexit
import contextlib
import io
import os
import pkgutil
import runpy
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING


def _load(path: str) -> ModuleType:
    """By its path, since importing the package would load Polars."""
    file = os.path.join(os.path.dirname(__file__), path)
    module = ModuleType(os.path.basename(file).removesuffix(".py"))
    SourceFileLoader(module.__name__, file).exec_module(module)
    return module


if TYPE_CHECKING or __name__ != "__main__":
    from polars_spmd.collectives.bootstrap import host_claims
    from polars_spmd.engine.launcher import keeper
else:
    keeper, host_claims = _load("keeper.py"), _load("../../collectives/bootstrap/host_claims.py")

# Launchers take a ":", and some options, for their own even after the program's name.
_ESCAPE = "+"
# Tells `collectives/bootstrap/uncaught.py` which process needs no help to end the job.
_SUPERVISED = "_POLARS_SPMD_SUPERVISED"


def command(program: Sequence[str], is_module: bool, address: str = os.devnull) -> list[str]:
    """For a launcher to start. `program` is a script or module and its arguments.

    `address` is where the keeper reports.
    """
    kind = "module" if is_module else "script"
    return [sys.executable, "-P", __file__, address, kind, *(_ESCAPE + word for word in program)]


class _ImportWatcher:
    """Finds no module, but sees the import that initialises MPI before that blocks."""

    def __init__(self, on_joining: Callable[[], None]) -> None:
        self._on_joining = on_joining

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "mpi4py.MPI" and sys.modules["mpi4py"].rc.initialize:
            self._on_joining()


def _main() -> None:
    address, kind, *words = sys.argv[1:]
    os.environ[host_claims.LAUNCHER] = str(os.getppid())
    announce, state = keeper.fork_rank(address), keeper.RankState
    sys.meta_path.insert(0, _ImportWatcher(lambda: announce(state.JOINING)))
    sys.argv[:] = [word.removeprefix(_ESCAPE) for word in words]
    for stream in (sys.stdout, sys.stderr):
        # Output appears at once, but in whole lines, which another rank's cannot split.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)
    pid, status = os.getpid(), 0
    os.environ[_SUPERVISED] = str(pid)
    vars(sys)[_SUPERVISED] = True  # Unlike the variable, it is gone after an `exec`.

    @atexit.register  # The first handler, so it runs after the script's own.
    def after_the_script() -> None:
        if status == 0:
            announce(state.FINISHED if "mpi4py.MPI" in sys.modules else state.FINISHED_WITHOUT_MPI)
        elif os.getpid() == pid:
            _release_the_others(status)

    try:
        _run(sys.argv[0], is_module=kind == "module")
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
        if status:
            announce(state.FAILED)
            _report(SystemExit(error.code))
        raise
    except BaseException as error:
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
        if not _is_loss(error):
            announce(state.FAILED)
        trace = _from_the_script(error.__traceback__)
        try:
            hook = _print_once if sys.excepthook is sys.__excepthook__ else sys.excepthook
            hook(type(error), error.with_traceback(trace), trace)
        finally:
            _report(error)
            if not _has_joined():
                time.sleep(host_claims.LINGER)
        raise SystemExit(status) from None


def _print_once(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    """For a script that has not imported polars_spmd, which would see to this."""
    if isinstance(error, KeyboardInterrupt):
        key, text = "Ctrl-C", "polars-spmd: KeyboardInterrupt\n"
    else:
        key = "".join(traceback.format_exception(kind, error, trace))
        text = f"{key}Raised on rank {keeper.own_rank()}, on {os.uname().nodename}.\n"
    if host_claims.claim(key):
        with contextlib.suppress(Exception):
            sys.stderr.write(text)


def _report(error: BaseException) -> None:
    if uncaught := sys.modules.get("polars_spmd.collectives.bootstrap.uncaught"):
        uncaught.report(error)


def _has_joined() -> bool:
    job = sys.modules.get("polars_spmd.collectives.bootstrap.mpi_job")
    return bool(job and job.has_connected())


def run_as_python(is_module: bool, status_after_loss: int) -> None:
    """For a driver: the program in `sys.argv`, whose traceback starts in its own code."""
    try:
        _run(sys.argv[0], is_module)
    except SystemExit:
        raise
    except BaseException as error:
        trace = _from_the_script(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        status = status_after_loss if _is_loss(error) else 1
        raise SystemExit(130 if isinstance(error, KeyboardInterrupt) else status) from None


def _is_loss(error: BaseException) -> bool:
    errors = sys.modules.get("polars_spmd.common.errors")
    return errors is not None and isinstance(error, errors.RankLostError)


def _run(name: str, is_module: bool) -> None:
    # runpy's public functions take the module away again while the script's threads may still run.
    main = sys.modules["__main__"] = ModuleType("__main__")
    if is_module:
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(name)  # type: ignore[attr-defined]
    elif pkgutil.get_importer(name) is not None:  # A folder or zip file with a `__main__.py`.
        sys.path.insert(0, os.path.abspath(name))
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(name)))
        main.__file__ = os.path.abspath(name)
        with io.open_code(main.__file__) as file:
            code = compile(file.read(), main.__file__, "exec")
        exec(code, vars(main))


def _from_the_script(trace: TracebackType | None) -> TracebackType | None:
    while trace is not None and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    return trace


def _release_the_others(status: int) -> None:
    """They would wait for ever for a rank that has failed with MPI running, but before joining."""
    mpi = sys.modules.get("mpi4py.MPI")
    if _has_joined() or not mpi or not mpi.Is_initialized() or mpi.Is_finalized():
        return
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    time.sleep(0.1)  # The launcher drops output that it has not forwarded when the abort arrives.
    mpi.COMM_WORLD.Abort(status)


if __name__ == "__main__":
    _main()
