"""What changes on an optimizer beside its state: by the task's hand, by a torch scheduler, or by its own steps."""

import logging
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from scaletrain.backends import read_settings, write_settings
from scaletrain.checkpoint.values import encode_value
from scaletrain.errors import UsageError
from scaletrain.models.changes.task_attributes import attributes
from scaletrain.task import Task, overrides

log = logging.getLogger("scaletrain")


class OptimizerEdits:
    """A checkpoint holds each value that differs from the one it was created with, and that first value."""

    def __init__(self, name: str, optimizer: torch.optim.Optimizer, task: Task) -> None:
        self._name, self._optimizer, self._task = name, optimizer, task
        self._sizes = self._group_sizes()
        self._created = read_settings(optimizer)
        self._schedulers = self._find_schedulers()
        self._created_schedulers = {path: _storable(own.state_dict()) for path, own in self._schedulers.items()}
        self._checked_schedulers = False

    def check(self) -> None:
        """Before each step."""
        if self._group_sizes() != self._sizes:
            raise UsageError(
                f"The task changes which parameters the optimizer of {self._name!r} holds, but each backend has set "
                "them up already. To train some from a later step, make them a part, and update that from then on."
            )
        has_scheduler = hasattr(self._optimizer.step, "_wrapped_by_lr_sched")  # torch's schedulers leave this mark
        if has_scheduler and not self._checked_schedulers:
            self._checked_schedulers = True
            self._require_saved_scheduler()

    def state_dict(self, with_rate: bool) -> dict[str, Any]:
        """Without `with_rate`, the rate is left to the config's schedule."""
        settings = [
            _changes(created, _storable(now))
            for created, now in zip(self._created, read_settings(self._optimizer), strict=True)
        ]
        if not with_rate:
            for changes in settings:
                changes.pop("lr", None)
        schedulers = {
            path: _changes(self._created_schedulers[path], _storable(scheduler.state_dict()))
            for path, scheduler in self._schedulers.items()
        }
        return {"settings": settings, "schedulers": schedulers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        stored = state.get("settings", [])
        if len(stored) == len(self._created):
            pairs = zip(self._created, stored, strict=True)
            write_settings(self._optimizer, [self._still_meant(created, changes) for created, changes in pairs])
        elif any(stored):
            log.warning("The groups of %s have changed, so what the run had set in them is dropped.", self._name)
        for path, changes in state.get("schedulers", {}).items():
            if path in self._schedulers:
                scheduler = self._schedulers[path]
                scheduler.load_state_dict(scheduler.state_dict() | {key: now for key, (_, now) in changes.items()})

    def _still_meant(self, created: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        """A value that the config or the task's code has changed since the save is meant to take effect."""
        kept = {}
        for key, (first, now) in changes.items():
            if _same(created.get(key), first):
                kept[key] = now
            else:
                message = "%s of %s now starts at %s, not %s, so the %s that the run had reached is dropped."
                log.warning(message, key, self._name, created.get(key), first, now)
        return kept

    def _group_sizes(self) -> list[int]:
        return [len(group["params"]) for group in self._optimizer.param_groups]

    def _find_schedulers(self) -> dict[str, LRScheduler]:
        if not overrides(self._task, "optimizer"):
            return {}
        schedulers = {path: value for path, value in attributes(self._task) if isinstance(value, LRScheduler)}
        return {path: own for path, own in schedulers.items() if getattr(own, "optimizer", None) is self._optimizer}

    def _require_saved_scheduler(self) -> None:
        if not self._schedulers and not overrides(self._task, "state_dict"):
            raise UsageError(
                f"The optimizer of {self._name!r} has a scheduler that no checkpoint would hold, so a resume would "
                "start it again. Create it in optimizer(), and keep it as an attribute of the task."
            )


def _changes(created: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    created = _storable(created)
    return {key: (created.get(key), value) for key, value in now.items() if not _same(created.get(key), value)}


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
    first_tensors: dict[str, torch.Tensor] = {}
    second_tensors: dict[str, torch.Tensor] = {}
    if encode_value(first, "", first_tensors) != encode_value(second, "", second_tensors):
        return False
    return all(torch.equal(tensor.cpu(), second_tensors[key].cpu()) for key, tensor in first_tensors.items())
