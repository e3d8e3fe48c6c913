"""Finds the corrupt file behind a read error of Polars, which names none."""

import re
import time
from collections.abc import Callable, Sequence

from polars.exceptions import InvalidOperationError, PanicException, PolarsError

from polars_spmd.common.secrets import redacted
from polars_spmd.common.text import escaped
from polars_spmd.streaming.scans.files import File

READ_ERRORS = (PolarsError, PanicException, OSError)
# An error that has this names its file already.
PLACE = "\n\nThis is in "

_OF_A_READER = re.compile(
    r"(?i)parquet|thrift|out-of-spec|csv|json|pars|utf-?8|fields|schema|column|out of bounds"
    r"|compress|corrupt|buffer|gzip|deflate|zstd|lz4|snappy"
)
# The search delays the error, so it is short unless that reads like one of a file's.
_SECONDS_IF_LIKELY = 30.0
_SECONDS_IF_UNLIKELY = 2.0
_FILES_AT_ONCE = 16

# Reads some files, and gives up when the function that it is given says so.
ReadFiles = Callable[[Sequence[File], Callable[[], bool]], object]


class DamageSearch:
    """Reads files again, for a limited time, and adds the name of one that fails to the error."""

    def __init__(self, error: BaseException, seconds_run: float = 0.0) -> None:
        """To get to the damage again may take as long as the query has run."""
        self._error = error
        is_likely = _OF_A_READER.search(str(error))
        seconds = _SECONDS_IF_LIKELY + seconds_run if is_likely else _SECONDS_IF_UNLIKELY
        self._deadline = time.monotonic() + seconds
        # A failed cast is the query's own, and a missing file is named.
        is_other = isinstance(error, InvalidOperationError | FileNotFoundError)
        self._is_done = is_other or PLACE in str(error)

    def look_at(self, files: Sequence[File], read: ReadFiles, first: int = 0) -> None:
        """Put the name of a file that fails into the error. It starts at the position `first`."""
        positions = [*range(first, len(files)), *range(first)]
        for start in range(0, len(files), _FILES_AT_ONCE):
            group = sorted(positions[start : start + _FILES_AT_ONCE])
            if len(group) > 1 and self._failure(read, [files[at] for at in group]) is None:
                continue
            for at in group:
                if (failure := self._failure(read, [files[at]])) is not None:
                    is_buffer = files[at].buffer is not None
                    name = escaped(redacted(files[at].path))
                    self._report(f"buffer {at}" if is_buffer else f"the file {name}", failure)

    def _is_over(self) -> bool:
        return self._is_done or time.monotonic() > self._deadline

    def _failure(self, read: ReadFiles, files: Sequence[File]) -> str | None:
        try:
            if not self._is_over():
                read(files, self._is_over)
        except READ_ERRORS as error:
            return _first_line(error)
        return None

    def _report(self, name: str, failure: str) -> None:
        error, self._is_done = self._error, True
        text = f"{PLACE}{name}."
        if failure != _first_line(error):
            text = f"\n\nPolars cannot read {name}: {failure}"
        if len(error.args) == 1:
            error.args = (f"{error.args[0]}{text}",)
        else:
            error.add_note(text.strip())


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]
