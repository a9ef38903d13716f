"""Calls the task's hooks on parameters once an update, with the whole gradient.

torch would call them on each micro-batch's share, scaled and not yet reduced, which is wrong for a hook that clips.
FSDP replaces the parameters, and would not call them at all.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from scaletrain.backends.access.callers import belongs_to_task
from scaletrain.backends.engine import Engine
from scaletrain.backends.gradients import local_norm, sharded_norm
from scaletrain.errors import UsageError, abridge
from scaletrain.torch_internals import gradient_hook_tables

Table = dict[int, Any]  # torch keeps a tensor's hooks of one kind by their handles' numbers
Tables = tuple[Table | None, Table | None]  # hooks that take the gradient, and hooks that take the parameter


class _Deferred:
    """Keeps a hook's place in its table, so that its handle can still remove it."""

    def __init__(self, hook: Callable[[torch.Tensor], Any], takes_parameter: bool) -> None:
        self.hook = hook
        self.takes_parameter = takes_parameter

    def __call__(self, _: torch.Tensor) -> None:
        return None


class GradientHooks:
    """The hooks on one optimizer's parameters."""

    def __init__(self, engine: Engine, built: dict[str, Tables]) -> None:
        """`built` holds each parameter's `gradient_hook_tables`, from before the engine took it."""
        self._engine = engine
        self._tables: dict[str, dict[int, Table]] = {}  # those with a hook of the task's, by their ids
        for name in engine.trainable:
            self._defer(name, built[name])
        engine.setting.cleanup.callback(self._restore)

    def counts(self) -> dict[str, int]:
        """How many hooks the task has on each parameter that ever had one."""
        return {name: len(self._hooks(name)) for name in self._tables}

    def collect(self, first: bool) -> None:
        """Take over the hooks that were added since the last backward. `first` is for an update's first."""
        for name, tensor in self._engine.hook_bearers():
            tables = gradient_hook_tables(tensor)
            if not (tables[0] or tables[1]):
                continue
            found_new = self._defer(name, tables)
            if found_new and not first:
                raise UsageError(
                    f"The loss adds a hook to {name} in each micro-batch, but hooks get the whole batch's gradient. "
                    "Add it once, in the builder, or hook the tensor that the forward computes from the parameter."
                )

    def apply(self, scale: float, norm: float) -> float:
        """The gradient is `scale` times too large, and its norm is `norm`. Returns the norm afterwards."""
        engine = self._engine
        names = [name for name in engine.trainable if name in self._tables and self._hooks(name)]
        if engine.shards_gradients:
            event = f"calls the hooks of {len(names)} parameter(s), {abridge(names, 2)}"
            engine.setting.lockstep.reach(event, "Every rank must add the same hooks.")
        if not names:
            return norm
        changed = False
        for name in names:
            piece = engine.gradient_piece(name)
            if piece is not None and self._call(name, piece, scale):
                changed = True
        if not changed and not engine.shards_gradients:  # hooks that only look may be on one rank alone
            return norm
        engine.gradient_changed()
        return self._norm()

    def _call(self, name: str, piece: torch.Tensor, scale: float) -> bool:
        """Returns whether the hooks have changed the gradient."""
        engine = self._engine
        scaled = piece
        if engine.shards_gradients:
            scaled = engine.gather(name, piece.float())
        gradient = scaled / scale
        for deferred in self._hooks(name):
            if deferred.takes_parameter:
                gradient = self._call_with_parameter(name, deferred.hook, gradient)
            else:
                with torch.no_grad():
                    changed = deferred.hook(gradient)
                if changed is not None:
                    gradient = changed
        if tuple(gradient.shape) != engine.shapes[name]:
            raise UsageError(f"A hook on {name} returns the shape {tuple(gradient.shape)}. It should keep the shape.")
        if not gradient.is_sparse and torch.equal(gradient, scaled / scale):
            return False
        if engine.shards_gradients:
            gradient = engine.own_range(name, gradient)
        piece.copy_(gradient * scale)
        return True

    def _call_with_parameter(self, name: str, hook: Callable[[torch.Tensor], Any], gradient: torch.Tensor) -> Any:
        engine = self._engine
        parameter = engine.parameters[name]
        if engine.shards_gradients:
            parameter = nn.Parameter(engine.gather(name, engine.values[name].view))
        held = parameter.grad
        parameter.grad = gradient
        with torch.no_grad():
            hook(parameter)
        changed = parameter.grad
        parameter.grad = held
        if changed is None or not engine.matches(name, parameter):
            raise UsageError(
                f"A hook on {name} clears its gradient or steps it, but step.update does that. "
                "Return the optimizer from the task's optimizer(), or return zeros from a register_hook hook."
            )
        return changed

    def _norm(self) -> float:
        engine = self._engine
        norm_type = engine.plan.norm_type
        pieces = []
        for name in engine.trainable:
            if engine.shards_gradients and engine.values[name].replica:  # another rank counts it
                continue
            piece = engine.gradient_piece(name)
            if piece is not None:
                pieces.append(piece.float())
        if engine.shards_gradients:
            return sharded_norm(pieces, norm_type, engine.world).item()
        return local_norm(pieces, norm_type, engine.world.device).item()

    def _hooks(self, name: str) -> list[_Deferred]:
        """In torch's order: those that take the gradient come first, and each kind goes by its handles' numbers."""
        numbered = []
        for table in self._tables[name].values():
            for number, hook in table.items():
                if isinstance(hook, _Deferred):
                    numbered.append((number, hook))
        numbered.sort(key=lambda entry: (entry[1].takes_parameter, entry[0]))
        return [hook for _, hook in numbered]

    def _defer(self, name: str, tables: Tables) -> bool:
        """Returns whether there were any new hooks."""
        found = False
        for takes_parameter, table in zip((False, True), tables, strict=True):
            if not table:
                continue
            for number, hook in list(table.items()):
                if belongs_to_task(hook):
                    table[number] = _Deferred(hook, takes_parameter)
                    self._tables.setdefault(name, {})[id(table)] = table
                    found = True
        return found

    def _restore(self) -> None:
        for tables in self._tables.values():
            for table in tables.values():
                for number, entry in list(table.items()):
                    if isinstance(entry, _Deferred):
                        table[number] = entry.hook
