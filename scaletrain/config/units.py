"""Sizes as people write them."""

import re

from scaletrain.errors import UsageError


def parse_bytes(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())):
        raise UsageError(f"{text!r} is not a size such as 500MB or 80GiB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
