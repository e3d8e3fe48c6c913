"""Makes text that users or their data chose safe to print and to send."""

import re
from collections.abc import Callable, Collection, Iterable
from itertools import groupby
from typing import Any

from polars_spmd.common.secrets import redacted

_LONGEST = 500
_MAX_TEXT = 32_000
_QUOTED_OR_SPACE = re.compile(r'("[^"]*")|\s+')


def escaped(text: str) -> str:
    r"""`text` on one line, with all that a terminal would obey spelled as in Python: `\n`, `\x1b`.

    Escaping twice changes nothing more.
    """
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def escaped_lines(text: str) -> str:
    """Like `escaped`, but for text whose line breaks and tabs are meant, such as a traceback."""
    return "\n".join("\t".join(map(escaped, line.split("\t"))) for line in text.split("\n"))


def one_line(text: str) -> str:
    """`escaped`, and of bounded length."""
    return escaped(text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "...")


def show_ranks(ranks: Collection[int]) -> str:
    """As in "rank 2" or "ranks 0-3, 7"."""
    groups = groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])
    runs = ([rank for _, rank in group] for _, group in groups)
    numbers = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"rank {numbers}" if len(ranks) == 1 else f"ranks {numbers}"


def expression_text(text: str) -> str:
    """`escaped` for an expression as Polars prints it, which may be laid out on several lines."""
    return escaped(_QUOTED_OR_SPACE.sub(lambda match: match[1] or " ", text).strip())


def listed(items: Iterable[Any], limit: int = 8, show: Callable[[Any], str] = str) -> str:
    """For `explain`: a list that stays readable for a frame of thousands of columns."""
    items = list(items)
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(_on_one_line(each, show(each)) for each in items[:limit]) + more


def _on_one_line(item: object, text: str) -> str:
    return escaped(text) if isinstance(item, str) and text == item else expression_text(text)


def displayable(text: str) -> str:
    """One line of bounded length, without credentials or anything that a terminal would obey."""
    # Redacted first, since a URL that is cut short may not be recognised.
    return one_line(redacted(text))


def text_from(source: Callable[[], str], limit: int = _MAX_TEXT) -> str:
    """Text for a report, from code that may itself be broken."""
    try:
        return encodable(source(), limit)
    except Exception as error:
        return f"<no text: {type(error).__name__}>"


def encodable(text: str, limit: int = _MAX_TEXT) -> str:
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    # File names can hold lone surrogates, which MessagePack refuses.
    return text.encode(errors="backslashreplace").decode()
