"""Models that no rank ever holds whole: built without values, sharded, and then filled piece by piece."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from scaletrain.errors import UsageError, abridge
from scaletrain.pieces import Piece
from scaletrain.seeds import derive, seed_all

log = logging.getLogger("scaletrain")


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Parameters go to the meta device as they are made. Buffers keep their values, and tied parameters stay tied."""
    made = WeakIdKeyDictionary()  # weak, since an original may hold values, as nn.Parameter(torch.randn(...)) does

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            return parameter
        return made.setdefault(parameter, like(parameter, "meta"))

    with register_module_parameter_registration_hook(to_meta):
        yield


class MetaModel:
    """Gives a module's meta tensors untouched memory, which costs nothing, so that any backend can wrap it as usual."""

    def __init__(self, name: str, module: nn.Module, blocks: Sequence[nn.Module]) -> None:
        self._name = name
        derived = [v for inner in module.modules() for v in vars(inner).values() if torch.is_tensor(v) and v.grad_fn]
        # Unwrapped and still without values, for matching names and for `init`. weight_norm leaves derived tensors.
        self.stencil = deepcopy(module, {id(tensor): tensor.detach() for tensor in derived})
        for copy, original in zip(self.stencil.modules(), module.modules(), strict=True):
            if type(original).set_extra_state is not nn.Module.set_extra_state:
                copy.set_extra_state = original.set_extra_state  # type: ignore[method-assign]
        self._block_paths = [path for path, inner in module.named_modules() if inner in blocks]
        self.keys = {key for key, tensor in _tensors(module).items() if tensor.is_meta}
        self._transient = _tensors(module).keys() - module.state_dict().keys()
        if lost := self.keys & self._transient:
            raise UsageError(
                f"{name}/{min(lost)} is a meta buffer that no checkpoint would restore. Build the model as usual, "
                "and pass st.Model(..., meta=True)."
            )
        swap_tensors(list(module.modules()), lambda tensor: like(tensor, "cpu") if tensor.is_meta else tensor)
        self._key_of = {id(tensor): key for key, tensor in _tensors(self.stencil).items()}
        self._filled: set[str] = set()
        self._pieces: Mapping[str, Piece] = {}

    def begin(self, pieces: Mapping[str, Piece]) -> None:
        self._pieces = pieces

    def put(self, target: torch.Tensor, values: torch.Tensor) -> None:
        """Copy this rank's range of `values`, the whole of the stencil's tensor `target`."""
        key = self._key_of[id(target)]
        piece = self._pieces[f"{self._name}/{key}"]
        view = piece.view.detach()
        view.copy_(values.detach().reshape(-1)[piece.start : piece.start + view.numel()].view(view.shape))
        self._filled.add(key)

    def take_from(self, source: Callable[[str], torch.Tensor | None]) -> None:
        for key, target in self.stencil.state_dict(keep_vars=True).items():
            if id(target) in self._key_of and (values := source(key)) is not None:
                if values.shape != target.shape:
                    raise UsageError(
                        f"weights gives {self._name}/{key} the shape {tuple(values.shape)}, not {tuple(target.shape)}."
                    )
                self.put(target, values)
        if not self._filled:
            raise UsageError(
                f"The `weights` function of the model {self._name!r} gives None for every name, such as "
                f"{abridge(sorted(self.keys), 3)}. Have it know these names, or remove it."
            )

    def finish(self, init: Callable[[nn.Module], object] | None, seed: int) -> None:
        """Fill the rest from `init`, a block at a time and each under a seed of its own."""
        if self._filled and init and (rest := self.keys - self._filled):
            log.info("The weights of %s leave out %s, which `init` fills.", self._name, abridge(sorted(rest), 3))
        units = {path: list(self.stencil.get_submodule(path).modules()) for path in self._block_paths}
        inside = {module for modules in units.values() for module in modules}
        units[""] = [module for module in self.stencil.modules() if module not in inside]
        for path, modules in units.items() if init else ():
            seed_all(derive(seed, "init", self._name, path))
            self._initialise(path, modules, init)
        if unfilled := self.keys - self._filled:
            raise UsageError(
                f"The model {self._name!r} is built on the meta device, and nothing fills "
                f"{abridge(sorted(unfilled))}. Give it `weights`, or an `init` that sets them."
            )

    def _initialise(self, path: str, modules: list[nn.Module], init: Any) -> None:
        """Only this unit's tensors have memory meanwhile. Its ancestors are called too, as they may write to them."""
        wanted = {id(t): t for module in modules for t in self._open_tensors(module)}
        if not wanted:
            return
        blank = {number: self._blank(tensor) for number, tensor in wanted.items()}
        steps = path.split(".")
        members = {*modules, *(self.stencil.get_submodule(".".join(steps[:depth])) for depth in range(len(steps)))}
        homes = [(table, name, t) for table in _tables(list(self.stencil.modules())) for name, t in table.items()]
        for table, name, tensor in homes:
            table[name] = blank.get(id(tensor), tensor)
        with torch.no_grad():
            self.stencil.apply(lambda module: init(module) if module in members else None)
        written = {}
        for table, name, tensor in homes:
            written[id(tensor)], table[name] = table[name], tensor
        for number, tensor in wanted.items():
            key, values = self._key_of[number], written[number]
            if key in self._transient and not torch.equal(values, self._blank(tensor)):
                raise UsageError(
                    f"`init` changes {self._name}/{key}, a buffer that no checkpoint restores, so a resume would "
                    "differ. Set it in the builder, or make it persistent."
                )
            if key not in self._transient and not (tensor.is_meta and values.isnan().any()):
                self.put(tensor, values)

    def _open_tensors(self, module: nn.Module) -> list[torch.Tensor]:
        """What `init` may set. A submodule that was built elsewhere, with values, keeps them and its buffers."""
        parameters = list(module.parameters(recurse=False))
        buffers = [b for b in module.buffers(recurse=False) if b.is_meta or all(p.is_meta for p in parameters)]
        own = [*(parameter for parameter in parameters if parameter.is_meta), *buffers]
        return [tensor for tensor in own if self._key_of[id(tensor)] not in self._filled]

    def _blank(self, tensor: torch.Tensor) -> torch.Tensor:
        """NaN, which shows what was not written, or a buffer's values from the builder."""
        blank = like(tensor, "cpu")
        if tensor.is_meta:
            blank.detach().fill_(torch.nan if tensor.is_floating_point() else 0)
        else:
            blank.copy_(self._pieces[f"{self._name}/{self._key_of[id(tensor)]}"].view.view(tensor.shape))
        return blank


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _tables(modules: list[nn.Module]) -> list[Any]:
    return [table for module in modules for table in (module._parameters, module._buffers)]


def like(tensor: torch.Tensor, device: str) -> Any:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def swap_tensors(modules: list[nn.Module], replacement: Callable[[Any], Any]) -> None:
    """Replace the modules' own tensors, and a tied one by the same new tensor everywhere."""
    made: dict[int, tuple[Any, Any]] = {}
    for table in _tables(modules):
        for key, tensor in table.items():
            if tensor is not None:
                if id(tensor) not in made:
                    made[id(tensor)] = tensor, replacement(tensor)
                table[key] = made[id(tensor)][1]
