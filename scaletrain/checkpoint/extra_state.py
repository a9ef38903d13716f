"""What modules return from `get_extra_state`, under the names that a state dict gives it."""

import json
from typing import Any

from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.checkpoint.values import decode_value
from scaletrain.torch_internals import EXTRA_STATE_KEY


def extra_states(checkpoint: Checkpoint, model: str, arrays: bool = True) -> dict[str, Any]:
    """The extra state of one model's modules. Without `arrays`, a state that holds a NumPy array is left out."""
    module_state = checkpoint.manifest.module_state
    if not module_state:
        return {}
    states = {}
    for key, encoded in module_state["dict"]:
        owner, _, module_path = key.partition("/")
        if owner != model:
            continue
        if not arrays and '{"array":' in json.dumps(encoded):
            continue
        states[_state_dict_name(module_path)] = decode_value(encoded, checkpoint.read)
    return states


def _state_dict_name(module_path: str) -> str:
    if not module_path:
        return EXTRA_STATE_KEY
    return f"{module_path}.{EXTRA_STATE_KEY}"
