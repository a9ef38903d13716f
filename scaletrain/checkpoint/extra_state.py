"""What modules return from `get_extra_state`, under the names that a state dict gives it."""

import json
from typing import Any

from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.checkpoint.values import decode_value

_NAME = "_extra_state"


def is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == _NAME


def extra_states(checkpoint: Checkpoint, model: str, arrays: bool = True) -> dict[str, Any]:
    """Those of one model's modules. Without `arrays`, a state that holds a NumPy array is left out."""
    states = {}
    for key, encoded in (checkpoint.manifest.module_state or {"dict": []})["dict"]:
        owner, _, path = key.partition("/")
        if owner == model and (arrays or '{"array":' not in json.dumps(encoded)):
            states[f"{path}.{_NAME}" if path else _NAME] = decode_value(encoded, checkpoint.read)
    return states
