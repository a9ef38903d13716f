"""Checks the outputs that a `batch_loss` is computed from: tensors with a row for each example."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from scaletrain.errors import UsageError
from scaletrain.task import Context, CountFunction, LossFunction, describe
from scaletrain.train_module.losses import name_of

Columns = dict[Any, torch.Tensor]  # outputs by name; a single tensor's name is None
Layout = dict[Any, tuple[torch.dtype, tuple[int, ...]]]  # each column's dtype, and the shape of a row


def refuse_count(count: CountFunction | None, batch_loss: LossFunction | None) -> None:
    if count is not None and batch_loss is not None:
        raise UsageError("A batch_loss sees the whole batch and takes its own mean, so it has no count. Remove that.")


def call_outputs(function: LossFunction, size: int, device: torch.device, batch: Any, ctx: Context) -> Columns:
    """The outputs for a micro-batch of `size` examples."""
    outputs = function(batch, ctx)
    columns: dict[Any, Any] = {None: outputs}
    if isinstance(outputs, Mapping) and outputs:
        columns = dict(outputs)
    for name, column in columns.items():
        if not (isinstance(column, torch.Tensor) and column.ndim and len(column) == size):
            raise UsageError(
                f"With a batch_loss, {name_of(function)} should return a tensor, or a dict of tensors, with one row "
                f"per example. The micro-batch has {size} example(s), but {title(name)} is {describe(column)}."
            )
    return {name: column.to(device) for name, column in columns.items()}


def as_outputs(columns: Columns) -> torch.Tensor | Columns:
    """In the form that the task's function gave them."""
    return columns.get(None, columns)


def title(name: Any) -> str:
    """A column, for error messages."""
    if name is None:
        return "the output"
    return f"the output {name!r}"


def is_differentiable(column: torch.Tensor) -> bool:
    return column.is_floating_point() or column.is_complex()


def layout_of(columns: Columns) -> Layout:
    return {name: (column.dtype, tuple(column.shape[1:])) for name, column in columns.items()}


def require_one_layout(layouts: Sequence[Layout]) -> None:
    for layout in layouts:
        if layout != layouts[0]:
            raise UsageError(
                f"The outputs for a batch_loss can't be joined: one micro-batch gives {_words(layouts[0])}, and "
                f"another {_words(layout)}. Give all the same names and dtypes, and pool or pad the rows to one shape."
            )


def _words(layout: Layout) -> str:
    return " and ".join(f"{title(name)} in {dtype} rows of shape {shape}" for name, (dtype, shape) in layout.items())
