"""Numbers and sizes as people write them, and lengths of time as SLURM does."""

import re

from scaletrain.errors import UsageError

NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_bytes(text: str) -> int:
    """The bytes in a size such as "500MB" or "80GiB"."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise UsageError(f"{text!r} is not a size such as 500MB or 80GiB.")
    number, prefix, binary = match.groups()
    base = 1024 if binary else 1000
    return int(float(number) * base ** _POWERS[prefix])


def parse_duration(text: str) -> int | None:
    """Seconds, from SLURM's M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    match = re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", text)
    if not match:
        return None
    days, clock = match.groups()
    parts = [int(part) for part in clock.split(":")]
    units = [60, 1]
    if days or len(parts) == 3:  # the first part is hours
        units = [3600, 60, 1]
    return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
