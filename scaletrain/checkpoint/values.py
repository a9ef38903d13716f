"""Nested Python values as JSON plus tensors, so that a task's state needs no pickle."""

import math
from collections.abc import Callable, Iterable, Mapping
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
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        if math.isfinite(value):
            return value
        return {"float": str(value)}
    if type(value) is bytes:
        return {"bytes": value.hex()}
    if isinstance(value, torch.Tensor):
        return {"tensor": _add_tensor(value.detach(), where, tensors)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": _add_tensor(torch.from_numpy(value.copy()), where, tensors)}
    if isinstance(value, Mapping):
        return {"dict": _encode_pairs(value, where, tensors)}
    if isinstance(value, list):
        return _encode_items(value, where, tensors)
    if isinstance(value, tuple):
        return {"tuple": _encode_items(value, where, tensors)}
    if isinstance(value, set):
        return {"set": _encode_items(value, where, tensors)}
    raise UsageError(
        f"{where} is a {type(value).__name__}, which a checkpoint can't hold without pickle. "
        "Use numbers, text, bytes, tensors, arrays, and lists, tuples, sets or dicts of them."
    )


def _add_tensor(tensor: torch.Tensor, where: str, tensors: dict[str, torch.Tensor]) -> str:
    """Returns the key that it has in `tensors`."""
    key = f":{len(tensors)}"  # no model's name starts with a colon
    tensors[key] = tensor
    dtype_code(tensor.dtype, where)  # refuses a dtype that can't be stored
    return key


def _encode_pairs(mapping: Mapping[Any, Any], where: str, tensors: dict[str, torch.Tensor]) -> list[list[Any]]:
    pairs = []
    for key, item in mapping.items():
        encoded_key = encode_value(key, where, tensors)
        encoded_item = encode_value(item, f"{where}[{key!r}]", tensors)
        pairs.append([encoded_key, encoded_item])
    return pairs


def _encode_items(items: Iterable[Any], where: str, tensors: dict[str, torch.Tensor]) -> list[Any]:
    return [encode_value(item, f"{where}[{index}]", tensors) for index, item in enumerate(items)]


def decode_value(value: Any, read: Callable[[str], torch.Tensor]) -> Any:
    """The inverse of `encode_value`. `read` gives the tensor that is stored under a key."""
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
    if tag == "tensor":
        return read(content)
    if tag == "array":
        return read(content).numpy()
    if tag == "float":
        return float(content)
    if tag == "bytes":
        return bytes.fromhex(content)
    return _CONTAINERS[tag](_decode(content, read))
