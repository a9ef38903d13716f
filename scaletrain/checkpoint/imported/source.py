"""What another trainer's checkpoint holds, whichever format it came in. Tensors stay in their files until asked for."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from scaletrain.pieces import Piece
from scaletrain.torch_internals import WRAPPER_NAMES

Shape = tuple[int, ...]

HF_TRAINER = "HF Trainer"
ACCELERATE = "Accelerate"


@dataclass(frozen=True)
class Stored:
    """A tensor in the checkpoint's files. Calling it reads the whole."""

    shape: Shape
    read_range: Callable[[int, int], torch.Tensor]  # the flattened elements from a start to a stop

    @classmethod
    def of(cls, read: Callable[[], torch.Tensor]) -> "Stored":
        """For a tensor in a mapped file, where `read` touches no values."""
        return cls(tuple(read().shape), lambda start, stop: read().reshape(-1)[start:stop])

    def __call__(self) -> torch.Tensor:
        return self.read_range(0, math.prod(self.shape)).view(self.shape)

    def range_of(self, piece: Piece) -> torch.Tensor:
        """Read the elements that correspond to `piece`, in its shape."""
        return piece.pick(self.read_range(piece.start, piece.stop))


@dataclass(frozen=True)
class Entry:
    """One parameter of a stored optimizer. Most files give it no name, and one that was never stepped has no state."""

    name: str | None
    state: dict[str, Any]  # by slot: a Stored or a plain value
    settings: Mapping[str, Any]  # of its group

    @property
    def shape(self) -> Shape | None:
        """That of the parameter, as far as its state shows it."""
        shapes = {slot: value.shape for slot, value in self.state.items() if isinstance(value, Stored)}
        shapes.pop("step", None)
        if {"row_var", "col_var"} <= shapes.keys():  # torch's Adafactor
            return (*shapes["row_var"][:-1], shapes["col_var"][-1])
        if {"exp_avg_sq_row", "exp_avg_sq_col"} <= shapes.keys():  # that of transformers
            return (*shapes["exp_avg_sq_row"], shapes["exp_avg_sq_col"][-1])
        return max(shapes.values(), key=lambda shape: (math.prod(shape), len(shape)), default=None)

    @cached_property
    def step(self) -> int | None:
        """How often it was stepped. Some fused optimizers count that for the group."""
        return whole_number(self.state.get("step", self.settings.get("step")))


@dataclass(frozen=True)
class StoredOptimizer:
    """An optimizer's parameters, group by group."""

    title: str  # where it lies, for messages
    groups: list[list[Entry]]
    root: str | None = None  # the prefix of the weights that its names belong to, if the format says

    @property
    def entries(self) -> list[Entry]:
        return [entry for group in self.groups for entry in group]

    @property
    def step(self) -> int | None:
        return max((entry.step for entry in self.entries if entry.step is not None), default=None)


@dataclass
class Source:
    """Another trainer's checkpoint.

    Attributes:
        kind: Who wrote it, such as "HF Trainer".
        weights: All its models' tensors and extra state, under dotted names.
        file: The one file that they are from, if there is one.
        ordered: Whether `weights` has the order of the model's `parameters()`. Safetensors files are sorted.
        state_dicts: The prefix of each dict of tensors, if a script laid the file out. Their order means nothing.
        omits_frozen: Whether its writer may have left out frozen parameters.
        step_origin: Where `step` was found.
        step_doubt: Why the user has to give the step, if what it holds is misleading.
        epochs: How far it had come in its data, if it says.
        left_behind: What it holds that is of no use here.
    """

    kind: str
    path: Path
    weights: dict[str, Any] = field(default_factory=dict)
    file: Path | None = None
    ordered: bool = False
    state_dicts: list[str] = field(default_factory=list)
    omits_frozen: bool = False
    optimizers: list[StoredOptimizer] = field(default_factory=list)
    step: int | None = None
    step_origin: str = ""
    step_doubt: str = ""
    epochs: float | None = None
    left_behind: list[str] = field(default_factory=list)

    @property
    def update_counts(self) -> list[int]:
        """How many updates its optimizers have made, as far as they count them. Each number is listed once."""
        return sorted({optimizer.step for optimizer in self.optimizers if optimizer.step is not None})


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def whole_number(value: Any) -> int | None:
    """A count, whether it was stored as a number or as a tensor. None for anything else."""
    if isinstance(value, Stored) and math.prod(value.shape) == 1:
        value = value().item()
    if type(value) in (int, float) and value >= 0 and value % 1 == 0:
        return int(value)
    return None
