"""What one process got for one query, and the files that carry it back to the benchmark."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Cost:
    # Readings of `time.monotonic`, by which the launcher finds its samples of the memory.
    start: float
    end: float
    threads: int
    bytes_sent: int = 0

    @property
    def seconds(self) -> float:
        return self.end - self.start


@dataclass(frozen=True)
class Answer:
    # Whatever the side's check takes: the result itself, or a digest of this process's share.
    value: Any
    cost: Cost


@dataclass(frozen=True)
class Failure:
    reason: str
    kind: str = "FAILED"


Outcome = Answer | Failure


def save_outcome(folder: Path, query: str, rank: int, outcome: Outcome) -> None:
    path = _path(folder, query, rank)
    # The launcher kills all ranks when one dies, perhaps in the middle of this write.
    incomplete = path.with_suffix(".incomplete")
    incomplete.write_bytes(pickle.dumps(outcome))
    incomplete.rename(path)


def load_outcomes(folder: Path, query: str, ranks: int) -> list[Outcome] | None:
    """Return the outcomes in rank order, or None if some rank did not get that far."""
    paths = [_path(folder, query, rank) for rank in range(ranks)]
    if not all(path.exists() for path in paths):
        return None
    return [pickle.loads(path.read_bytes()) for path in paths]


def _path(folder: Path, query: str, rank: int) -> Path:
    return folder / f"{query}-rank{rank}.pickle"
