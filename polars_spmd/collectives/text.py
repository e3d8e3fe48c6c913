"""Makes names that users or their data chose safe to print."""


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
