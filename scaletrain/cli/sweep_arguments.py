"""What a wandb sweep's agent adds to `scaletrain train`: values in its own notation, and a trial for each start."""

import ast
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress

from scaletrain.config.schema import Config

_SETTING = re.compile(r"(?:--)?([A-Za-z_][\w.-]*)=(.*)", re.DOTALL)


def take_settings(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the words `--key=value` and `key=value` as `--set` takes them, and the other words."""
    settings = []
    others = []
    for word in words:
        match = _SETTING.fullmatch(word)
        if match and not os.path.exists(word):
            settings.append(f"{match[1]}={_as_json(match[2])}")
        else:
            others.append(word)
    return settings, others


def _as_json(value: str) -> str:
    """The agent writes lists and dicts as Python does."""
    if value.startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return json.dumps(ast.literal_eval(value))
    return value


def trial_settings(config: Config, trial: str) -> list[str]:
    """For `--set`: a folder and a mirror of the trial's own, and wandb, from which the sweep learns how it went."""
    changes: dict[str, object] = {"log.trackers": list(dict.fromkeys([*config.log.trackers, "wandb"]))}
    if trial not in config.output_dir:
        changes["output_dir"] = os.path.join(config.output_dir, trial)
    mirror = config.checkpoint.mirror
    if mirror and trial not in mirror:
        # The path ends where a URL's query, or the next link of an fsspec chain, begins.
        changes["checkpoint.mirror"] = re.sub(r"/*(\?|::(?=[\w+.-]+://)|$)", rf"/{trial}\1", mirror, count=1)
    return [f"{key}={json.dumps(value)}" for key, value in changes.items()]
