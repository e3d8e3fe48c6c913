"""What a peer's DataFrame queries are built from."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

Frame = TypeVar("Frame")


@dataclass(frozen=True)
class Tables(Generic[Frame]):
    """`t.orders` opens that table, so a query does not pay for listing the files of the others."""

    read: Callable[[str], Frame]
    folder: Path
    scale: float

    def __getattr__(self, table: str) -> Frame:
        return self.read(str(self.folder / table))
