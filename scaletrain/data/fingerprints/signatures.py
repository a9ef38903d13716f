"""A few numbers for each field of an example, by which it can be known on another rank or in a later start."""

import math
import os
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from scaletrain.data.copies import attributes

Signature = int | list[float]  # an integer itself, a checksum, or a summary of floats

_MOST_FIELDS = 12
_MOST_ELEMENTS = 4096
_DEPTH = 4


def signatures(example: Any) -> dict[str, Signature]:
    """The signature of each of an example's first few fields, by a name such as "example['label']"."""
    return dict(islice(_fields(example, "example", _DEPTH), _MOST_FIELDS))


def alike(one: Signature | None, other: Signature | None) -> bool:
    """Floats may differ in their last digits, as they do between CPUs."""
    if not (isinstance(one, list) and isinstance(other, list)):
        return one == other
    slack = 1e-3 * max(one[0], other[0])
    return all(math.isclose(a, b, rel_tol=1e-6, abs_tol=slack) for a, b in zip(one, other, strict=True))


def _fields(value: Any, name: str, depth: int) -> Iterator[tuple[str, Signature]]:
    if isinstance(value, str | PurePath):
        yield name, zlib.crc32(ascii(_without_folder(str(value))).encode())
    elif isinstance(value, bytes):
        yield name, zlib.crc32(value)
    elif _is_numeric(value):
        yield name, _of_numbers(value)
    elif not depth:
        return
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _fields(value[key], f"{name}[{key!r}]", depth - 1)
    elif isinstance(value, list | tuple | np.ndarray):
        for place, item in enumerate(value):
            yield from _fields(item, f"{name}[{place}]", depth - 1)
    elif hasattr(value, "tobytes"):  # an image
        yield name, zlib.crc32(value.tobytes())
    elif not callable(value):
        for key, item in sorted(attributes(value).items()):
            yield from _fields(item, f"{name}.{key}", depth - 1)


def _without_folder(text: str) -> str:
    """Each node may keep its files somewhere else."""
    is_path = os.path.isabs(text) or len(text.split()) == 1
    if is_path and "\n" not in text:
        return os.path.basename(text)
    return text


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):  # such as tokens
        return all(isinstance(item, int | float) for item in value)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, int | float | torch.Tensor)


def _of_numbers(value: Any) -> Signature:
    if isinstance(value, torch.Tensor):
        value = value.detach().to_dense().flatten()
        value = value[:: 1 + len(value) // _MOST_ELEMENTS].cpu()
        if value.is_floating_point():
            value = value.double()
    numbers = np.asarray(value).ravel()
    numbers = numbers[:: 1 + len(numbers) // _MOST_ELEMENTS]
    if not len(numbers):
        return 0
    if numbers.dtype.kind == "f":
        return _of_floats(numbers)
    if len(numbers) == 1:
        return int(numbers[0])
    return zlib.crc32(numbers.astype(np.int64).tobytes())


def _of_floats(numbers: np.ndarray) -> list[float]:
    """The standard deviation, the mean and a projection. Unlike a checksum, they can be compared with a tolerance."""
    numbers = np.nan_to_num(numbers.astype(np.float64), posinf=0, neginf=0).clip(-1e100, 1e100)
    mean = numbers.mean()
    pattern = np.cos(np.arange(len(numbers)) ** 2.0)  # tells apart the orders of the same values
    projection = ((numbers - mean) * pattern).sum() / math.sqrt(len(numbers))
    return [float(f"{number:.8g}") for number in (numbers.std(), mean, projection)]
