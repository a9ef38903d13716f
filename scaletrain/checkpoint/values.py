"""Nested Python values as JSON plus tensors, so that a task's state needs no pickle."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from scaletrain.checkpoint.tensorfile import DamagedError, dtype_code
from scaletrain.errors import UsageError

_CONTAINERS: dict[str, Any] = {"tuple": tuple, "set": set}


def encode_value(value: Any, where: str, tensors: dict[str, torch.Tensor]) -> Any:
    """`value` as JSON. Its tensors are added to `tensors`, and `where` names it in errors."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    if type(value) is float:
        return {"float": str(value)}
    if type(value) is bytes:
        return {"bytes": value.hex()}
    if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        key = f":{len(tensors)}"  # no model's name starts with a colon
        tensors[key] = value.detach() if isinstance(value, torch.Tensor) else torch.from_numpy(value.copy())
        dtype_code(tensors[key].dtype, where)
        return {"tensor" if isinstance(value, torch.Tensor) else "array": key}
    if isinstance(value, Mapping):
        pairs = [
            (encode_value(k, where, tensors), encode_value(v, f"{where}[{k!r}]", tensors)) for k, v in value.items()
        ]
        return {"dict": [list(pair) for pair in pairs]}
    if isinstance(value, list | tuple | set):
        items = [encode_value(item, f"{where}[{i}]", tensors) for i, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple" if isinstance(value, tuple) else "set": items}
    raise UsageError(
        f"{where} is a {type(value).__name__}, which a checkpoint can't hold without pickle. "
        "Use numbers, text, bytes, tensors, arrays, and lists, tuples, sets or dicts of them."
    )


def decode_value(value: Any, read: Callable[[str], torch.Tensor]) -> Any:
    try:
        return _decode(value, read)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise DamagedError(f"a stored value is malformed ({error})") from error


def _decode(value: Any, read: Callable[[str], torch.Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(item, read) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "dict":
        return {_decode(key, read): _decode(item, read) for key, item in content}
    if tag in ("tensor", "array"):
        return read(content) if tag == "tensor" else read(content).numpy()
    if tag in ("float", "bytes"):
        return float(content) if tag == "float" else bytes.fromhex(content)
    return _CONTAINERS[tag](_decode(content, read))
