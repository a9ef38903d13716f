"""Keeps the passwords in URLs out of files and messages."""

import re

_HIDDEN = "***"
_NEXT_IN_CHAIN = re.compile(r"(?=::[\w+.-]+://)")  # fsspec's chains, as in "zip://run::ftp://host/runs.zip"
# Users and passwords hold "@" and "/" unescaped. So all from the first ":" to the last "@" may be the password.
_PASSWORD = re.compile(r"(://[^/:]*:)(.*)(?=@)", re.DOTALL)
_TOKEN = re.compile(r"([?&][\w-]*(?:password|passwd|secret|token|sig|signature|key)=)([^&]*)", re.IGNORECASE)


def hide_password(url: str) -> str:
    """`url` with stars in place of its passwords and tokens."""
    links = _NEXT_IN_CHAIN.split(url)
    for pattern in (_PASSWORD, _TOKEN):
        links = [pattern.sub(rf"\1{_HIDDEN}", link) for link in links]
    return "".join(links)


def password_is_hidden(url: str) -> bool:
    """Whether `url` has stars for its secrets, as one that was read back from a run's files has."""
    return _HIDDEN in url and hide_password(url) == url


def hide_password_in(message: str, url: str) -> str:
    """A library's `message` without the secrets of `url`. One that misreads the URL quotes them in parts."""
    secrets = []
    for link in _NEXT_IN_CHAIN.split(url):
        secrets += [secret for _, secret in _PASSWORD.findall(link) + _TOKEN.findall(link)]
    parts = []
    for secret in secrets:
        parts += re.split(r"[/?#@:\[\]]", secret)
    for text in sorted(filter(None, secrets + parts), key=len, reverse=True):
        message = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", _HIDDEN, message, flags=re.IGNORECASE)
    return message
