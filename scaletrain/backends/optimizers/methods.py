"""What is known of how an optimizer class steps, which decides where a backend may run it."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import optim

# A subclass may do anything, and so may a class that looks element-wise for its first thousand steps.
_ELEMENTWISE = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.Adagrad,
    optim.Adadelta,
    optim.RMSprop,
    optim.Rprop,
    optim.ASGD,
)

TRIAL_SHAPE = (48, 96, 3, 3, 3, 3, 3, 3)  # a trial's parameter has as many of these dimensions as it needs


@dataclass(frozen=True)
class Method:
    """How one class steps its parameter groups."""

    title: str  # the name of the class
    elementwise: bool  # it is known to step a flat range of a parameter as it would step the whole
    seems_elementwise: bool  # it did so in a few trial steps
    independent: bool  # it steps a parameter without looking at the others
    familiar: bool  # it is known to take empty groups, and to leave a parameter without a gradient alone
    divisible: bool  # a step may be made in several calls, each with some of the tensors
    multiplies_matrices: bool  # its work is taken to grow like that of Muon and Shampoo
    noisy: bool  # it draws random numbers for each tensor
    slots: tuple[tuple[tuple[int, ...], int], ...]  # the shape and item size of each state of a trial's matrix

    def cost(self, shape: tuple[int, ...]) -> int:
        """The work of stepping a tensor, to be compared with other tensors'."""
        rows, columns = _as_matrix(shape)
        if self.multiplies_matrices:
            return rows * columns * min(rows, columns)
        return rows * columns

    def state_bytes(self, shape: tuple[int, ...]) -> int:
        """The trial's state, with its rows and columns replaced by those of `shape`."""
        rows, columns = _as_matrix(shape)
        trial_rows, trial_columns = TRIAL_SHAPE[:2]
        scaled = {trial_rows: rows, trial_columns: columns, trial_rows * trial_columns: rows * columns}
        total = 0
        for slot_shape, itemsize in self.slots:
            total += itemsize * math.prod(scaled.get(size, size) for size in slot_shape)
        return total


def is_elementwise(kind: type) -> bool:
    return kind in _ELEMENTWISE


def is_familiar(kind: type) -> bool:
    """Whether its step is a plain loop over the tensors that have a gradient."""
    if kind.__module__.startswith("bitsandbytes.optim."):
        return True
    return kind in (*_ELEMENTWISE, optim.Adafactor, optim.Muon)


def trial_tensor(ndim: int, device: torch.device) -> torch.Tensor:
    """The same random values at every call."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(TRIAL_SHAPE[:ndim], generator=generator).to(device)


def forked_generators(device: torch.device) -> AbstractContextManager[None]:
    """Random numbers that are drawn inside leave no trace."""
    gpus = []
    if device.type == "cuda":
        gpus.append(device)
    return torch.random.fork_rng(gpus)


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:1]), math.prod(shape[1:])
