"""Lays out the benchmarks' figures."""

from collections.abc import Sequence


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Labels in the first column, and figures in the others."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for label, *figures in [header, *rows]:
        print(label.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), sep="  ")


def mebibytes(size: float, places: int = 0) -> str:
    return f"{size / (1 << 20):.{places}f}"
