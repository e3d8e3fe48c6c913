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
_VERSION_4 = "algorithm credential date expires security-token signedheaders"
# Each way to sign a URL: the parameters that show it, and those that change with every signing.
_SIGNATURES = [
    (
        f"x-{vendor}-signature",
        " ".join(f"x-{vendor}-{name}" for name in _VERSION_4.split()),
    )
    for vendor in ("amz", "goog")
] + [
    ("signature expires", "awsaccesskeyid googleaccessid key-pair-id x-amz-security-token"),
    ("signature policy key-pair-id", ""),
    ("sig sv", "se st sp sip spr si skoid sktid skt ske sks skv"),
]


def redacted(text: str) -> str:
    """`text` without the user, password and query of each URL in it."""
    if "://" not in text:
        return text
    if _QUERY.search(text):
        text = _BARE_QUERY.sub("?***", _QUERY.sub(r"\1***", text))
    return _ECHOED.sub(r"<\1>***</", _USER.sub(r"\1***@", text))


def identity_of(path: str) -> str:
    """Like `redacted`, but URLs whose queries pick different files stay different."""
    address, _, query = path.partition("?")
    if not query or not address.lower().startswith(("http://", "https://")):
        return redacted(path)
    parameters = [(each.partition("=")[0].lower(), each) for each in query.split("&")]
    names, signing = {name for name, _ in parameters}, set[str]()
    for required, others in _SIGNATURES:
        if names.issuperset(required.split()):
            signing.update(required.split(), others.split())
    picks = "&".join(each for name, each in parameters if name not in signing)
    return f"{redacted(address)}?***{hashlib.blake2b(picks.encode(), digest_size=8).hexdigest()}"


def redact_error(error: BaseException) -> None:
    """Polars quotes the whole URL when a request fails."""
    seen = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        if any(isinstance(each, str) and redacted(each) != each for each in link.args):
            link.args = tuple(redacted(a) if isinstance(a, str) else a for a in link.args)
        link = link.__cause__ or link.__context__
