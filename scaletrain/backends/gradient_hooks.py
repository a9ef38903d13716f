"""Calls the task's hooks on parameters once an update, with the whole gradient.

torch would call them on each micro-batch's share, scaled and not yet reduced, which is wrong for a hook that clips.
FSDP replaces the parameters, and would not call them at all.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from scaletrain.backends.access.callers import belongs_to_task
from scaletrain.backends.engine import Engine, local_norm
from scaletrain.errors import UsageError, abridge
from scaletrain.torch_internals import gradient_hook_tables

Table = dict[int, Any]  # torch keeps a tensor's hooks of one kind by their handles' numbers

tables_of = gradient_hook_tables


class _Deferred:
    """Keeps a hook's place in its table, so that its handle can still remove it."""

    def __init__(self, hook: Callable[[torch.Tensor], Any], takes_parameter: bool) -> None:
        self.hook, self.takes_parameter = hook, takes_parameter

    def __call__(self, _: torch.Tensor) -> None:
        return None


class GradientHooks:
    """The hooks on one optimizer's parameters."""

    def __init__(self, engine: Engine, built: dict[str, tuple[Table | None, Table | None]]) -> None:
        """`built` holds each parameter's `tables_of`, from before the engine took it."""
        self._engine = engine
        self._tables: dict[str, dict[int, Table]] = {}  # those with a hook of the task's, by their ids
        for name in engine.trainable:
            self._defer(name, built[name])
        engine.setting.cleanup.callback(self._restore)

    def counts(self) -> dict[str, int]:
        return {name: len(self._hooks(name)) for name in self._tables}

    def collect(self, first: bool) -> None:
        """Take over the hooks that were added since the last backward. `first` is for an update's first."""
        for name, tensor in self._engine.hook_bearers():
            tables = tables_of(tensor)
            if (tables[0] or tables[1]) and self._defer(name, tables) and not first:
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
        scaled = engine.gather(name, piece.float()) if engine.shards_gradients else piece
        gradient = scaled / scale
        for deferred in self._hooks(name):
            if deferred.takes_parameter:
                gradient = self._call_with_parameter(name, deferred.hook, gradient)
            else:
                with torch.no_grad():
                    changed = deferred.hook(gradient)
                gradient = gradient if changed is None else changed
        if tuple(gradient.shape) != engine.shapes[name]:
            raise UsageError(f"A hook on {name} returns the shape {tuple(gradient.shape)}. It should keep the shape.")
        if not gradient.is_sparse and torch.equal(gradient, scaled / scale):
            return False
        piece.copy_((engine.own_range(name, gradient) if engine.shards_gradients else gradient) * scale)
        return True

    def _call_with_parameter(self, name: str, hook: Callable[[torch.Tensor], Any], gradient: torch.Tensor) -> Any:
        engine = self._engine
        parameter = engine.parameters[name]
        if engine.shards_gradients:
            parameter = nn.Parameter(engine.gather(name, engine.values[name].view))
        held, parameter.grad = parameter.grad, gradient
        with torch.no_grad():
            hook(parameter)
        changed, parameter.grad = parameter.grad, held
        if changed is None or not engine.matches(name, parameter):
            raise UsageError(
                f"A hook on {name} clears its gradient or steps it, but step.update does that. "
                "Return the optimizer from the task's optimizer(), or return zeros from a register_hook hook."
            )
        return changed

    def _norm(self) -> float:
        engine, kind = self._engine, self._engine.plan.norm_type
        own = [name for name in engine.trainable if not (engine.shards_gradients and engine.values[name].replica)]
        pieces = [piece for piece in map(engine.gradient_piece, own) if piece is not None]
        norm = local_norm([piece.float() for piece in pieces], kind, engine.world.device)
        if engine.shards_gradients and engine.world.size > 1:
            norms = norm.new_zeros(engine.world.size)
            norms[engine.world.rank] = norm[0]
            dist.all_reduce(norms)
            norm = torch.linalg.vector_norm(norms, kind)
        return norm.item()

    def _hooks(self, name: str) -> list[_Deferred]:
        """In torch's order."""
        entries = [entry for table in self._tables[name].values() for entry in table.items()]
        entries = [(number, hook) for number, hook in entries if isinstance(hook, _Deferred)]
        return [hook for _, hook in sorted(entries, key=lambda entry: (entry[1].takes_parameter, entry[0]))]

    def _defer(self, name: str, tables: tuple[Table | None, Table | None]) -> bool:
        """Returns whether there were any new hooks."""
        found = False
        for takes_parameter, table in zip((False, True), tables, strict=True):
            for number, hook in list(table.items()) if table else ():
                if table is not None and belongs_to_task(hook):
                    table[number] = _Deferred(hook, takes_parameter)
                    self._tables.setdefault(name, {})[id(table)] = table
                    found = True
        return found

    def _restore(self) -> None:
        for table in (table for tables in self._tables.values() for table in tables.values()):
            table.update({number: own.hook for number, own in table.items() if isinstance(own, _Deferred)})
