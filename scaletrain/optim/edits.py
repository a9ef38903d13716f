"""What changes on an optimizer beside its state: by the task's hand, by a torch scheduler, or by its own steps."""

import logging
from collections.abc import Collection, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from scaletrain.backends import read_settings, write_settings
from scaletrain.checkpoint.values import encode_value
from scaletrain.errors import UsageError
from scaletrain.models.changes.task_attributes import attributes
from scaletrain.task import Task, overrides
from scaletrain.torch_internals import has_torch_scheduler

log = logging.getLogger("scaletrain")


class OptimizerEdits:
    """Saves and restores the changes to one optimizer's hyperparameters, and to the task's torch schedulers for it.

    A checkpoint holds each value that differs from the one it was created with, and that first value.
    """

    def __init__(self, name: str, optimizer: torch.optim.Optimizer, task: Task) -> None:
        self._name = name
        self._optimizer = optimizer
        self._task = task
        self._sizes = self._group_sizes()
        self._created = read_settings(optimizer)
        self._schedulers = self._find_schedulers()
        self._created_schedulers = {
            path: _storable(scheduler.state_dict()) for path, scheduler in self._schedulers.items()
        }
        self._checked_schedulers = False

    def check(self) -> None:
        """Before each step, refuse changed parameter groups, and a scheduler that no checkpoint would hold."""
        if self._group_sizes() != self._sizes:
            raise UsageError(
                f"The task changes which parameters the optimizer of {self._name!r} holds, but each backend has set "
                "them up already. To train some from a later step, make them a part, and update that from then on."
            )
        if has_torch_scheduler(self._optimizer) and not self._checked_schedulers:
            self._checked_schedulers = True
            self._require_saved_scheduler()

    def state_dict(self, scheduled: Collection[str]) -> dict[str, Any]:
        """The `scheduled` keys of the groups are left to the config's schedule."""
        settings = []
        for created, current in zip(self._created, read_settings(self._optimizer), strict=True):
            changes = _changes(created, _storable(current))
            settings.append({key: change for key, change in changes.items() if key not in scheduled})

        schedulers = {}
        for path, scheduler in self._schedulers.items():
            schedulers[path] = _changes(self._created_schedulers[path], _storable(scheduler.state_dict()))
        return {"settings": settings, "schedulers": schedulers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        stored = state.get("settings", [])
        if len(stored) == len(self._created):
            settings = []
            for created, changes in zip(self._created, stored, strict=True):
                settings.append(self._values_to_restore(created, changes))
            write_settings(self._optimizer, settings)
        elif any(stored):
            log.warning("The groups of %s have changed, so what the run had set in them is dropped.", self._name)

        for path, changes in state.get("schedulers", {}).items():
            if path in self._schedulers:
                scheduler = self._schedulers[path]
                reached = {key: value for key, (_, value) in changes.items()}
                scheduler.load_state_dict(scheduler.state_dict() | reached)

    def undo(self) -> None:
        """Go back to the values that the optimizer and its schedulers were created with."""
        for group, created in zip(self._optimizer.param_groups, self._created, strict=False):
            for key in _storable(group | {"params": None}).keys() - {"params", *created}:
                del group[key]
        write_settings(self._optimizer, self._created)
        for path, scheduler in self._schedulers.items():
            scheduler.load_state_dict(scheduler.state_dict() | deepcopy(self._created_schedulers[path]))

    def _values_to_restore(self, created: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        """A value that the config or the task's code has changed since the save is meant to take effect."""
        kept = {}
        for key, (first, reached) in changes.items():
            if _same(created.get(key), first):
                kept[key] = reached
            else:
                message = "%s of %s now starts at %s, not %s, so the %s that the run had reached is dropped."
                log.warning(message, key, self._name, created.get(key), first, reached)
        return kept

    def _group_sizes(self) -> list[int]:
        return [len(group["params"]) for group in self._optimizer.param_groups]

    def _find_schedulers(self) -> dict[str, LRScheduler]:
        """The task's schedulers for this optimizer, by their path from the task."""
        if not overrides(self._task, "optimizer"):
            return {}
        schedulers = {}
        for path, value in attributes(self._task):
            if isinstance(value, LRScheduler) and getattr(value, "optimizer", None) is self._optimizer:
                schedulers[path] = value
        return schedulers

    def _require_saved_scheduler(self) -> None:
        if not self._schedulers and not overrides(self._task, "state_dict"):
            raise UsageError(
                f"The optimizer of {self._name!r} has a scheduler that no checkpoint would hold, so a resume would "
                "start it again. Create it in optimizer(), and keep it as an attribute of the task."
            )


def _changes(created: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The first and the current value of each key that has changed."""
    created = _storable(created)
    changes = {}
    for key, value in current.items():
        first = created.get(key)
        if not _same(first, value):
            changes[key] = (first, value)
    return changes


def _storable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Functions and other objects are the same in every start, so they need no saving."""
    kept = {}
    for key, value in values.items():
        try:
            encode_value(value, key, {})
        except UsageError:
            continue
        kept[key] = deepcopy(value)
    return kept


def _same(first: Any, second: Any) -> bool:
    """Whether a checkpoint would store the two alike. They may be or contain tensors."""
    first_tensors: dict[str, torch.Tensor] = {}
    second_tensors: dict[str, torch.Tensor] = {}
    if encode_value(first, "", first_tensors) != encode_value(second, "", second_tensors):
        return False
    return all(torch.equal(tensor.cpu(), second_tensors[key].cpu()) for key, tensor in first_tensors.items())
