"""What `doctor` has to say."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    text: str
    fix: str
    # Whether jobs cannot work like this. Otherwise they may be slow, or lack something.
    is_problem: bool = False

    def __str__(self) -> str:
        return f"{'Problem' if self.is_problem else 'Warning'}: {self.text}\n    Fix: {self.fix}"
