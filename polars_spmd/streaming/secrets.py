"""Keeps the credentials that a URL can hold out of everything that is shown or sent."""

import hashlib
import re

_USER = re.compile(r"(?i)(https?://|\w://(?=[^/@\s]*:))[^/\s]*@")
_QUERY = re.compile(r"(?i)(https?://[^\s?\"']*\?)([^\s\"')]+)")
# An error repeats the path and query without the host.
_BARE_QUERY = re.compile(r"\?[\w.%-]+=[^\s\"')]+")
# What S3 quotes back when it refuses a request.
_ECHOED = re.compile(
    r"<(AWSAccessKeyId|SignatureProvided|Token-\d+|(?:CanonicalRequest|StringToSign)\w*)>[^<]*</"
)
# These change each time that a URL is signed, and say nothing about which file it is.
_SIGNING = re.compile(r"(?i)(x-amz-.*|x-goog-.*|awsaccesskeyid|expires|signature|sig|se|st)=")


def redacted(text: str) -> str:
    """`text` without the user, password and query of each URL in it."""
    if "://" not in text:
        return text
    if _QUERY.search(text):
        text = _BARE_QUERY.sub("?***", _QUERY.sub(r"\1***", text))
    return _ECHOED.sub(r"<\1>***</", _USER.sub(r"\1***@", text))


def identity_of(path: str) -> str:
    """Like `redacted`, but URLs whose queries pick different files stay different."""
    query = _QUERY.search(path) if "://" in path else None
    if query is None:
        return redacted(path)
    picks = "&".join(each for each in query[2].split("&") if not _SIGNING.match(each))
    return redacted(path) + hashlib.blake2b(picks.encode(), digest_size=8).hexdigest()


def redact_error(error: BaseException) -> None:
    """Polars quotes the whole URL when a request fails."""
    seen = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        if any(isinstance(each, str) and redacted(each) != each for each in link.args):
            link.args = tuple(redacted(a) if isinstance(a, str) else a for a in link.args)
        link = link.__cause__ or link.__context__
