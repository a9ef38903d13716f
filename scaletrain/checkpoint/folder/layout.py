"""The names of a run's config and checkpoints, and how to recognise their content. A mirror uses the same."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

CONFIG = "config.json"
BEST = "best.json"
_IN_EVERY_RESOLVED_CONFIG = {"steps", "epochs", "stop_at_step", "resume_from", "nonfinite_limit"}
_STEP = re.compile(r"step-(\d{8,})")


def step_name(step: int) -> str:
    """The name of that step's checkpoint folder."""
    return f"step-{step:08d}"


def step_of(name: str) -> int | None:
    """The step in a checkpoint folder's name, or None for any other name."""
    match = _STEP.fullmatch(name)
    if match is None:
        return None
    return int(match[1])


def steps_among(names: Iterable[str]) -> list[int]:
    """The steps of those `names` that are checkpoints', highest first."""
    steps = [step_of(name) for name in names]
    return sorted((step for step in steps if step is not None), reverse=True)


def is_resolved_config(content: bytes) -> bool:
    """Whether a run wrote this config.json."""
    with suppress(ValueError, AttributeError, RecursionError):
        return json.loads(content).keys() >= _IN_EVERY_RESOLVED_CONFIG
    return False


def parse_best(raw: bytes) -> dict[str, Any]:
    """The record in a best.json, or an empty one if it is malformed."""
    with suppress(ValueError, TypeError, KeyError):
        best = json.loads(raw)
        if type(best["step"]) is int and best.keys() >= {"metric", "mode", "value"}:
            return best
    return {}
