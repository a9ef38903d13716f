"""SLURM's way to write a length of time."""

import re


def parse_duration(text: str) -> int | None:
    """Seconds, from M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    match = re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", text)
    if not match:
        return None
    days, clock = match.groups()
    parts = [int(part) for part in clock.split(":")]
    units = [60, 1]
    if days or len(parts) == 3:  # the first part is hours
        units = [3600, 60, 1]
    return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
