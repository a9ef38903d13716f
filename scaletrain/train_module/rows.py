"""Takes a micro-batch's results apart by example, and puts a whole set's together again."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from scaletrain.errors import UsageError
from scaletrain.task import describe
from scaletrain.torch_internals import tree_map_only


class _Columns(dict[Any, Any]):
    """One example's row of a dict of results, as opposed to a dict that is itself a row."""


class _Fields(tuple[Any, ...]):
    """The same, of a tuple."""


def split_rows(results: Any, size: int) -> list[Any]:
    """A row on the CPU for each of a micro-batch's `size` examples. Dicts and tuples are split column by column."""
    if isinstance(results, Mapping):
        columns = {key: split_rows(column, size) for key, column in results.items()}
        return [_row_of(columns, index) for index in range(size)]
    if isinstance(results, tuple) and all(isinstance(item, str | bytes) for item in results):
        results = list(results)  # torch collates a column of text to a tuple
    if isinstance(results, tuple):
        fields = [split_rows(column, size) for column in results]
        return [_Fields(row) for row in zip(*fields, strict=True)]
    has_rows = isinstance(results, list) or (isinstance(results, torch.Tensor | np.ndarray) and results.ndim)
    if not has_rows or len(results) != size:
        raise UsageError(
            f"The function given to ev.collect should return a row for each of the micro-batch's {size} example(s), "
            f"but it returned {describe(results)}."
        )
    if isinstance(results, torch.Tensor):
        results = results.cpu()
    # A view would carry its whole micro-batch along when it is sent to the other ranks.
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", copy=True), list(results))


def _row_of(columns: Mapping[Any, list[Any]], index: int) -> _Columns:
    return _Columns({key: rows[index] for key, rows in columns.items()})


def join_rows(rows: list[Any]) -> Any:
    """Tensors of one shape are stacked. Anything else stays a list."""
    first = rows[0]
    if isinstance(first, _Columns):
        return {key: join_rows([row[key] for row in rows]) for key in first}
    if isinstance(first, _Fields):
        return tuple(join_rows(list(column)) for column in zip(*rows, strict=True))
    if all(isinstance(row, torch.Tensor) and row.shape == first.shape for row in rows):
        return torch.stack(rows)
    return rows
