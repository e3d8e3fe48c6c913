"""Calls a function on MPI ranks, for benchmarks that do not compare sides."""

import pickle
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.harness.serving import restart_watchdog
from benchmarks.heap import HeapLog
from benchmarks.sides import open_runner, python_for, run_job

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    count: int
    timeout: float
    memory_limit: str | None = None

    def call(
        self, function: Callable[..., T], arguments: Sequence[Any], heaps: HeapLog | None = None
    ) -> list[T]:
        """Return what `function(runner, *arguments)` gives on each rank. Exits if the job fails."""
        # Pickle would look for a function of the main program in the ranks' main program.
        module = sys.modules[function.__module__].__spec__.name
        with tempfile.TemporaryDirectory() as scratch:
            call = (self, module, function.__name__, arguments)
            Path(scratch, "call").write_bytes(pickle.dumps(call))
            if status := run_job([*python_for("spmd", self.count), "-m", __name__, scratch], heaps):
                sys.exit(f"The job ended with status {status}; see above.")
            return [pickle.loads(Path(scratch, str(at)).read_bytes()) for at in range(self.count)]


def _answer_call(folder: Path) -> None:
    ranks, module, name, arguments = pickle.loads((folder / "call").read_bytes())
    restart_watchdog(ranks.timeout)
    with open_runner("spmd", ranks.memory_limit) as runner:
        result = getattr(import_module(module), name)(runner, *arguments)
        (folder / str(runner.rank)).write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _answer_call(Path(sys.argv[1]))
