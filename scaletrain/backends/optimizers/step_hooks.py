"""The hooks that a task registers around its optimizer's step."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from scaletrain.torch_internals import step_hook_table


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(step_hook_table(optimizer, "pre") or step_hook_table(optimizer, "post"))


@contextmanager
def groups_narrowed_to(optimizer: torch.optim.Optimizer, tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Where a step takes several calls, a hook that loops over the groups must meet each tensor once."""
    wanted = set(map(id, tensors))
    members = [group["params"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["params"] = [tensor for tensor in group["params"] if id(tensor) in wanted]
    try:
        yield
    finally:
        for group, all_members in zip(optimizer.param_groups, members, strict=True):
            group["params"] = all_members
