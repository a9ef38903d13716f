"""Lends the task whole copies of sharded parameters.

Outside its module's call, a sharded parameter is an empty tensor on ZeRO-3 and a DTensor on FSDP. Code that was
written for plain tensors reads zeros from the first, and its writes to either may vanish. So while the task's code
runs, such parameters have a class that passes each operation on to a gathered copy, the loan.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from scaletrain.backends.access.callers import called_by_task
from scaletrain.backends.engine import Engine
from scaletrain.checksums import checksum
from scaletrain.distributed.world import World
from scaletrain.errors import UsageError
from scaletrain.torch_internals import (
    DisableTorchFunctionSubclass,
    saved_tensor_hooks_active,
    storage_use_count,
    tree_map,
    version_of,
)

MayWrite = Callable[[Engine, str, torch.Tensor], None]  # gets a parameter's name and its new values

# Operations that need no values. Of the properties, only the last two sets need more than the parameter itself.
_FLAGS = {
    "__hash__",
    "__repr__",
    "data_ptr",
    "element_size",
    "get_device",
    "is_complex",
    "is_floating_point",
    "is_inference",
    "register_hook",
    "register_post_accumulate_grad_hook",
    "requires_grad_",
    "retain_grad",
    "untyped_storage",
}
_SIZES = {"shape", "ndim", "nbytes", "size", "numel", "nelement", "dim", "ndimension", "__len__"}
_VIEWS = {"data", "T", "mT", "H", "mH", "real"}
_MOST_IDLE_BYTES = 2**28  # of loans that the task may have let go of


@dataclass
class Loan:
    """An all-gathered copy of a sharded parameter, which the task reads and writes in its place."""

    engine: Engine
    name: str
    whole: torch.Tensor
    checksum: int  # when it was last the same as the pieces
    version: int  # of `whole`, likewise

    def is_held(self) -> bool:
        """Whether the task still has a view of it. This tensor and the storage's wrapper count too."""
        return storage_use_count(self.whole) > 2


class Lender:
    """Between `open` and `close`, sharded parameters act as whole ones.

    A stand-in is a tensor that the task finds in the place of such a parameter, and that may lack its values.
    """

    def __init__(self, engines: Sequence[Engine], world: World) -> None:
        self.needed_in_backward = False  # whether a recomputation could tell the difference, since the last `open`
        self._world = world
        self._homes: dict[int, tuple[Engine, str]] = {}  # by a stand-in's id: its engine and its name
        self._stand_ins: list[tuple[weakref.ref[torch.Tensor], type, type]] = []  # with their own class and ours
        self._classes: dict[type, type] = {}  # from a stand-in's own class to our subclass of it
        self._loans: dict[str, Loan] = {}
        self._idle_bytes = 0
        self._announce: Callable[[str], None] = lambda event: None
        self._may_write: MayWrite = lambda engine, name, values: None
        self._in_loss = False
        for engine in engines:
            for name, tensor in engine.stand_ins():
                self._homes[id(tensor)] = engine, name
                self._stand_ins.append((weakref.ref(tensor), type(tensor), self._lending_class(type(tensor))))

    def open(self, announce: Callable[[str], None], may_write: MayWrite, in_loss: bool) -> None:
        """`announce` precedes each collective, and `may_write` raises for a change that can't be kept."""
        self._announce = announce
        self._may_write = may_write
        self._in_loss = in_loss
        self.needed_in_backward = False
        self._loans = {name: loan for name, loan in self._loans.items() if loan.is_held()}
        for loan in self._loans.values():  # the task has kept views of these, which should follow the updates
            loan.whole.copy_(self._fetch(loan.engine, loan.name))
            loan.checksum = checksum(loan.whole)
            loan.version = version_of(loan.whole)
        self.reopen()

    def reopen(self) -> None:
        """On the terms of the last `open`, and with the loans as they are."""
        for reference, _, lending_class in self._stand_ins:
            tensor = reference()
            if tensor is not None:
                tensor.__class__ = lending_class

    def close(self) -> None:
        """Give the stand-ins their own classes back."""
        for reference, original_class, _ in self._stand_ins:
            tensor = reference()
            if tensor is not None:
                tensor.__class__ = original_class

    def settle(self) -> None:
        """Keep what the task wrote to its loans, and free those that it has let go of."""
        self._idle_bytes = 0
        for loan in list(self._loans.values()):
            self._write_back(loan)
            if not loan.is_held():
                del self._loans[loan.name]

    def settle_written(self) -> None:
        """Before a module runs. That is often, so it goes by the versions alone."""
        for loan in self._loans.values():
            if version_of(loan.whole) != loan.version:
                self._write_back(loan)

    def _write_back(self, loan: Loan) -> None:
        new_checksum = checksum(loan.whole)
        loan.version = version_of(loan.whole)
        if new_checksum == loan.checksum:
            return
        self._may_write(loan.engine, loan.name, loan.whole)
        self._announce(f"changes {loan.name}")
        require_same_change(loan.name, new_checksum, self._world)
        loan.engine.overwrite(loan.name, loan.whole)
        loan.checksum = new_checksum

    def _lending_class(self, base: type) -> type:
        """A subclass of `base` that sends the task's operations to `_run`."""
        if base in self._classes:
            return self._classes[base]

        @torch.compiler.disable
        def torch_function(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            with DisableTorchFunctionSubclass():
                if self._needs_no_loan(function, args, kwargs):
                    # Compiled code depends on a parameter's class, and must save the same tensors both times.
                    self.needed_in_backward |= saved_tensor_hooks_active()
                elif called_by_task():
                    return self._run(function, args, kwargs)
                return function(*args, **kwargs)

        def deepcopy(tensor: torch.Tensor, memo: dict[int, Any]) -> nn.Parameter:
            with DisableTorchFunctionSubclass():
                engine, name = self._homes[id(tensor)]
                loan = self._borrow(engine, name)
                return nn.Parameter(loan.whole.clone(), tensor.requires_grad)

        members = {"__slots__": (), "__torch_function__": classmethod(torch_function), "__deepcopy__": deepcopy}
        metaclass = type(base)
        self._classes[base] = metaclass(base.__name__, (base,), members)
        return self._classes[base]

    def _needs_no_loan(self, function: Any, args: Any, kwargs: Any) -> bool:
        """A quick answer for the usual case, in which a layer computes with its own gathered parameters."""
        if not self._in_loss or function.__name__ in ("__get__", "__set__", "detach", "view_as"):
            return False
        for value in (*args, *kwargs.values()):
            if isinstance(value, list | tuple) and not all(isinstance(item, int) for item in value):
                return False
            if self._is_stand_in(value):
                engine, name = self._homes[id(value)]
                if not engine.is_live(name, value):
                    return False
        return True

    def _run(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Call `function` with each stand-in replaced by the cheapest tensor that gives plain torch's result."""
        operation = function.__name__
        is_property = operation in ("__get__", "__set__")
        sets = operation == "__set__"
        if is_property:
            operation = function.__self__.__name__
        if sets and operation == "data" and self._is_stand_in(args[0]):
            return self._assign(args[0], args[1])

        substitutes: list[tuple[torch.Tensor, torch.Tensor]] = []  # each with the stand-in that it replaces

        def substitute(value: Any) -> Any:
            if not self._is_stand_in(value):
                return value
            engine, name = self._homes[id(value)]
            if function is torch.autograd.grad and name in engine.sliced:
                raise UsageError(
                    f"The task asks torch.autograd.grad for the gradient of {name}, of which parallel.tensor leaves "
                    "each rank a slice. Leave that layer out of the model's tensor_plan."
                )
            is_first_argument = bool(args) and value is args[0]
            if operation in _SIZES:
                self.needed_in_backward = True
                other = torch.empty(engine.shapes[name], dtype=value.dtype, device="meta")
            elif operation == "device" or _needs_only_the_kind(operation, is_first_argument):
                other = torch.empty(0, dtype=value.dtype, device=self._world.device)
            elif operation in _FLAGS or (is_property and operation not in _VIEWS):
                other = engine.parameters[name]
            else:
                other = self._values(engine, name, differentiable=operation not in ("data", "detach"))
            substitutes.append((other, value))
            return other

        if operation == "data":  # the same tensor, but with the loan's version
            function = torch.Tensor.detach
        result = function(*tree_map(substitute, args), **tree_map(substitute, kwargs))
        if operation.endswith("_"):  # in place, so the caller expects the parameter itself back
            for other, stand_in in substitutes:
                if other is result:
                    return stand_in
        return result

    def _is_stand_in(self, value: Any) -> bool:
        return type(value) in self._classes.values() and id(value) in self._homes

    def _values(self, engine: Engine, name: str, differentiable: bool) -> torch.Tensor:
        self.needed_in_backward = True
        needs_gradient = differentiable and torch.is_grad_enabled() and engine.parameters[name].requires_grad
        if self._in_loss:
            live = engine.live_parameter(name, needs_gradient)
            if live is not None and differentiable:
                return live
        view = self._borrow(engine, name).whole.detach()
        if needs_gradient:
            view.requires_grad_().register_hook(lambda _: _refuse_gradient(name))
        return view

    def _assign(self, stand_in: torch.Tensor, value: torch.Tensor) -> None:
        """`stand_in.data = value`. Earlier views keep the old values, as in plain torch."""
        engine, name = self._homes[id(stand_in)]
        if self._is_stand_in(value):
            value = self._values(*self._homes[id(value)], differentiable=False)
        if tuple(value.shape) != engine.shapes[name]:
            raise engine.replaced(name)
        loan = self._borrow(engine, name)
        loan.whole = value.detach().to(loan.whole, copy=True, memory_format=torch.contiguous_format)
        loan.version = -1  # no tensor's, so the loan counts as written to

    def _borrow(self, engine: Engine, name: str) -> Loan:
        if name not in self._loans:
            if self._idle_bytes > _MOST_IDLE_BYTES:
                self.settle()
            whole = self._fetch(engine, name)
            self._loans[name] = Loan(engine, name, whole, checksum(whole), version_of(whole))
            self._idle_bytes += whole.nbytes
        return self._loans[name]

    def _fetch(self, engine: Engine, name: str) -> torch.Tensor:
        with torch.inference_mode(False), torch.no_grad():
            if self._in_loss or not engine.half_weights:  # outside a loss, the task should see unrounded weights
                live = engine.live_parameter(name, needs_gradient=False)
                if live is not None:
                    return live.detach().clone()
            self._announce(f"reads {name}")
            return engine.gather(name, engine.values[name].view)


def require_same_change(name: str, own_checksum: int, world: World) -> None:
    """Each rank keeps its own range of a changed parameter, so different changes would be spliced together."""
    if len(set(world.all_gather_integers(own_checksum))) > 1:
        raise UsageError(
            f"The task gives {name} different values on different ranks, as a change that depends on a micro-batch "
            "does. Make it a buffer, or compute the change from what all ranks share."
        )


def _needs_only_the_kind(operation: str, is_first_argument: bool) -> bool:
    """Whether only the dtype and the device matter, as in `x.to(parameter)` and `parameter.new_zeros(3)`."""
    if is_first_argument:
        return operation == "new" or operation.startswith("new_")
    return operation in ("to", "type_as")


def _refuse_gradient(name: str) -> None:
    raise UsageError(
        f"The sharded parameter {name} was used outside its own module's call, as a penalty over parameters() does, "
        "so it can't get that gradient. Use weight_decay, or declare the model with shard=False."
    )
