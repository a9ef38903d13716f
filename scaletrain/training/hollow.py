"""Models that no rank ever holds whole: built without values, sharded, and then filled piece by piece."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from scaletrain.errors import UsageError, abridge
from scaletrain.pieces import Piece
from scaletrain.seeds import derive, seed_all


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Parameters go to the meta device as they are made. Buffers keep their values, and tied parameters stay tied."""
    made: dict[int, tuple[nn.Parameter, nn.Parameter]] = {}

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            return parameter
        # The original is held so that its id stays its own. It has not been written to, so it takes no memory.
        return made.setdefault(id(parameter), (parameter, like(parameter, "meta")))[1]

    with register_module_parameter_registration_hook(to_meta):
        yield


class Hollow:
    """Gives a module's meta tensors untouched memory, which costs nothing, so that any backend can wrap it as usual."""

    def __init__(self, name: str, module: nn.Module, blocks: Sequence[nn.Module]) -> None:
        self._name = name
        self.stencil = deepcopy(module)  # unwrapped and still without values, for matching names and for `init`
        self._block_paths = [path for path, inner in module.named_modules() if inner in blocks]
        self.keys = {key for key, tensor in _tensors(module).items() if tensor.is_meta}
        if lost := self.keys - module.state_dict().keys():
            raise UsageError(
                f"{name}/{min(lost)} is a meta buffer that no checkpoint would restore. Build the model as usual, "
                "and pass st.Model(..., meta=True)."
            )
        swap_tensors(list(module.modules()), lambda tensor: like(tensor, "cpu") if tensor.is_meta else tensor)
        self._key_of = {id(tensor): key for key, tensor in _tensors(self.stencil).items()}
        self._unfilled = set(self.keys)
        self._pieces: Mapping[str, Piece] = {}

    def begin(self, pieces: Mapping[str, Piece]) -> None:
        self._pieces = pieces

    def put(self, target: torch.Tensor, values: torch.Tensor) -> None:
        """Copy this rank's range of `values`, the whole of the stencil's tensor `target`."""
        key = self._key_of[id(target)]
        piece = self._pieces[f"{self._name}/{key}"]
        view = piece.view.detach()
        view.copy_(values.detach().reshape(-1)[piece.start : piece.start + view.numel()].view(view.shape))
        self._unfilled.discard(key)

    def take_from(self, source: Callable[[str], torch.Tensor | None]) -> None:
        for key, target in self.stencil.state_dict(keep_vars=True).items():
            if id(target) in self._key_of and (values := source(key)) is not None:
                if values.shape != target.shape:
                    raise UsageError(
                        f"weights gives {self._name}/{key} the shape {tuple(values.shape)}, not {tuple(target.shape)}."
                    )
                self.put(target, values)

    def finish(self, init: Callable[[nn.Module], object] | None, seed: int) -> None:
        """Fill the rest from `init`, a block at a time and each under a seed of its own."""
        units = {path: list(self.stencil.get_submodule(path).modules()) for path in self._block_paths}
        inside = {module for modules in units.values() for module in modules}
        units[""] = [module for module in self.stencil.modules() if module not in inside]
        for path, modules in units.items() if init else ():
            own = {id(t): t for m in modules for t in (*m._parameters.values(), *m._buffers.values()) if t is not None}
            if wanted := [tensor for tensor in own.values() if self._key_of[id(tensor)] in self._unfilled]:
                seed_all(derive(seed, "init", self._name, path))
                self._initialise(modules, wanted, init)
        if self._unfilled:
            raise UsageError(
                f"The model {self._name!r} is built on the meta device, and nothing fills "
                f"{abridge(sorted(self._unfilled))}. Give it `weights`, or an `init` that sets them."
            )

    def _initialise(self, modules: list[nn.Module], wanted: list[torch.Tensor], init: Any) -> None:
        blank = {id(tensor): like(tensor, "cpu") for tensor in wanted}
        with torch.no_grad():
            for tensor in blank.values():
                tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
            swap_tensors(modules, lambda tensor: blank.get(id(tensor), tensor))
            members = set(modules)
            modules[0].apply(lambda module: init(module) if module in members else None)
        originals = {id(blank[id(tensor)]): tensor for tensor in wanted}
        for tensor in wanted:
            if not blank[id(tensor)].isnan().any():
                self.put(tensor, blank[id(tensor)])
        swap_tensors(modules, lambda tensor: originals.get(id(tensor), tensor))


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def like(tensor: torch.Tensor, device: str) -> Any:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def swap_tensors(modules: list[nn.Module], replacement: Callable[[Any], Any]) -> None:
    """Replace the modules' own tensors, and a tied one by the same new tensor everywhere."""
    made: dict[int, tuple[Any, Any]] = {}
    tables: list[Any] = [table for module in modules for table in (module._parameters, module._buffers)]
    for table in tables:
        for key, tensor in table.items():
            if tensor is not None:
                if id(tensor) not in made:
                    made[id(tensor)] = tensor, replacement(tensor)
                table[key] = made[id(tensor)][1]
