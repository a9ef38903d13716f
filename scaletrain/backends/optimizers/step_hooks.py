"""The hooks that a task registers around its optimizer's step, and what they find in its groups."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from scaletrain.torch_internals import has_torch_scheduler, step_hook_table

PATCHED_MARK = "scaletrain_wraps_a_patch"  # on a wrapper of ours around the step


def hook_numbers(optimizer: torch.optim.Optimizer) -> set[int]:
    """Those of the hooks' handles."""
    return {*step_hook_table(optimizer, "pre"), *step_hook_table(optimizer, "post")}


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(hook_numbers(optimizer))


def is_patched(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the task has replaced its step. A scheduler's wrapper doesn't count."""
    replaced = "step" in vars(optimizer) and not has_torch_scheduler(optimizer)
    return getattr(optimizer.step, PATCHED_MARK, replaced)


def is_customised(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a call of its step does more than its class says."""
    return is_patched(optimizer) or has_step_hooks(optimizer)


@contextmanager
def hooks_called_around(optimizer: torch.optim.Optimizer, but: Collection[int]) -> Iterator[None]:
    """Call the hooks once, before and after the block, and not for the steps in it. Those numbered in `but` stay."""
    tables = [step_hook_table(optimizer, "pre"), step_hook_table(optimizer, "post")]
    _call_hooks(optimizer, tables[0], but)
    taken_out = []
    for table in tables:
        taken_out.append({number: table.pop(number) for number in list(table) if number not in but})
    try:
        yield
    finally:
        for table, hooks in zip(tables, taken_out, strict=True):
            table.update(hooks)
    _call_hooks(optimizer, tables[1], but)


def _call_hooks(optimizer: torch.optim.Optimizer, table: dict[int, Any], but: Collection[int]) -> None:
    for number, hook in list(table.items()):
        if number not in but:
            hook(optimizer, (optimizer,), {})


def groups_narrowed_to(
    optimizer: torch.optim.Optimizer, tensors: Iterable[torch.Tensor]
) -> AbstractContextManager[None]:
    """Where a step takes several calls, a hook that loops over the groups must meet each tensor once."""
    wanted = set(map(id, tensors))
    members = []
    for group in optimizer.param_groups:
        members.append([tensor for tensor in group["params"] if id(tensor) in wanted])
    return groups_holding(optimizer, members)


@contextmanager
def groups_holding(optimizer: torch.optim.Optimizer, members: Sequence[list[torch.Tensor]]) -> Iterator[None]:
    """Give each group other tensors for a while."""
    usual = [group["params"] for group in optimizer.param_groups]
    for group, tensors in zip(optimizer.param_groups, members, strict=True):
        group["params"] = tensors
    try:
        yield
    finally:
        for group, tensors in zip(optimizer.param_groups, usual, strict=True):
            group["params"] = tensors
