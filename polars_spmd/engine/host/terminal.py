"""Sizes the terminal that Open MPI gives a rank: Polars would squeeze tables to its width of 0."""

import contextlib
import os

from polars_spmd.collectives.bootstrap.rank_process import launched_rank

# Rows and columns. The width is the one that Polars prints at when it has no terminal.
_SIZE = (24, 100)


def give_terminal_a_size() -> None:
    if launched_rank() is None:
        return
    with contextlib.suppress(OSError, ImportError):  # No terminal, or no POSIX.
        if os.get_terminal_size(1).columns == 0:
            import termios

            termios.tcsetwinsize(1, _SIZE)
