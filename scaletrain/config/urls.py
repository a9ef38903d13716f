"""Keeps the passwords in URLs out of files and messages."""

import re


def hide_password(url: str) -> str:
    return re.sub(r"(://[^/:@]*):[^/]*@", r"\1:***@", url)
