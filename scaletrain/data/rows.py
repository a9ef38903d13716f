"""Takes a micro-batch's results apart by example, and puts a whole set's together again."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from scaletrain.errors import UsageError
from scaletrain.task import describe


class _Columns(dict[Any, Any]):
    """One example's row of a dict of results, as opposed to a dict that is itself a row."""


class _Fields(tuple[Any, ...]):
    """The same, of a tuple."""


def split_rows(results: Any, size: int) -> list[Any]:
    if isinstance(results, Mapping):
        columns = {key: split_rows(column, size) for key, column in results.items()}
        return [_Columns({key: rows[index] for key, rows in columns.items()}) for index in range(size)]
    if isinstance(results, tuple) and all(isinstance(item, str | bytes) for item in results):
        results = list(results)  # torch collates a column of text to a tuple
    if isinstance(results, tuple):
        return [_Fields(row) for row in zip(*(split_rows(column, size) for column in results), strict=True)]
    rowed = isinstance(results, list) or (isinstance(results, torch.Tensor | np.ndarray) and results.ndim)
    if not rowed or len(results) != size:
        raise UsageError(
            f"The function given to ev.collect should return a row for each of the micro-batch's {size} example(s), "
            f"but it returned {describe(results)}."
        )
    # A view would carry its whole micro-batch along when it is sent to the other ranks.
    rows = list(results.cpu() if isinstance(results, torch.Tensor) else results)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", copy=True), rows)


def join_rows(rows: list[Any]) -> Any:
    """Tensors of one shape are stacked. Anything else stays a list."""
    if isinstance(first := rows[0], _Columns):
        return {key: join_rows([row[key] for row in rows]) for key in first}
    if isinstance(first, _Fields):
        return tuple(join_rows(list(column)) for column in zip(*rows, strict=True))
    if all(isinstance(row, torch.Tensor) and row.shape == first.shape for row in rows):
        return torch.stack(rows)
    return rows
