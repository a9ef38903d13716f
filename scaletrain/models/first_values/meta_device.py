"""Meta-device init, for models that no rank ever holds whole: built without values, sharded, and then filled."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from scaletrain.checkpoint.imported.source import Stored
from scaletrain.checkpoint.weights.loading import Put
from scaletrain.errors import UsageError, abridge
from scaletrain.pieces import Piece
from scaletrain.seeds import derive, seed_all
from scaletrain.torch_internals import buffer_table, parameter_table

log = logging.getLogger("scaletrain")


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Parameters go to the meta device as they are made. Buffers keep their values, and tied parameters stay tied."""
    # Weak, since an original may hold values, as nn.Parameter(torch.randn(...)) does.
    replacements = WeakIdKeyDictionary()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            return parameter
        return replacements.setdefault(parameter, like(parameter, "meta"))

    with register_module_parameter_registration_hook(to_meta):
        yield


class MetaModel:
    """A model that was built on the meta device, until each rank has filled its own shards.

    Creating it gives the module's meta tensors untouched memory, which costs nothing, so that any backend can wrap it
    as usual. After that come `begin`, then `take_from` or `put` for any given weights, and `finish`.

    Attributes:
        meta_copy: A copy that stays unwrapped and without values, for matching names and for `init`.
        keys: The names of the tensors that were built without values.
        quantized: For each tensor that the module keeps quantized, the function that takes its values.
    """

    def __init__(self, name: str, module: nn.Module, blocks: Sequence[nn.Module]) -> None:
        self._name = name
        self.meta_copy = _copy_model(module)
        self._block_paths = [path for path, submodule in module.named_modules() if submodule in blocks]
        self.keys = {key for key, tensor in named_tensors(module).items() if tensor.is_meta}
        self._non_persistent = named_tensors(module).keys() - module.state_dict().keys()
        lost = self.keys & self._non_persistent
        if lost:
            raise UsageError(
                f"{name}/{min(lost)} is a meta buffer that no checkpoint would restore. Build the model as usual, "
                "and pass st.Model(..., meta=True)."
            )

        swap_tensors(list(module.modules()), _materialize)
        self._key_of = {id(tensor): key for key, tensor in named_tensors(self.meta_copy).items()}
        self.quantized: dict[str, Callable[[torch.Tensor], None]] = {}
        self._filled: set[str] = set()
        self._pieces: Mapping[str, Piece] = {}

    def begin(self, pieces: Mapping[str, Piece]) -> None:
        """Take what this rank holds of each tensor, which is where the values go."""
        self._pieces = pieces

    def put(self, target: torch.Tensor, values: torch.Tensor) -> None:
        """Copy this rank's range of `values`, the whole of the tensor `target` of `meta_copy`."""
        key = self._key_of[id(target)]
        self._filled.add(key)
        if key in self.quantized:
            self.quantized[key](values)
            return
        self._pieces[f"{self._name}/{key}"].fill_from(values)

    def put_stored(self, target: torch.Tensor, stored: Stored) -> None:
        """As `put`, but no more than this rank's range is read."""
        key = self._key_of[id(target)]
        if key in self.quantized:
            self.put(target, stored())
            return
        self._filled.add(key)
        piece = self._pieces[f"{self._name}/{key}"]
        piece.view.detach().copy_(stored.range_of(piece))

    def take_from(self, source: Callable[[str], torch.Tensor | None], put: Put) -> None:
        """Fill through `put` from a `weights` function, which gives the tensor of a name, or None if it has none."""
        for key, target in self.meta_copy.state_dict(keep_vars=True).items():
            if id(target) not in self._key_of:
                continue
            values = source(key)
            if values is None:
                continue
            if values.shape != target.shape:
                raise UsageError(
                    f"weights gives {self._name}/{key} the shape {tuple(values.shape)}, not {tuple(target.shape)}."
                )
            put(target, values)

        if not self._filled:
            raise UsageError(
                f"The `weights` function of the model {self._name!r} gives None for every name, such as "
                f"{abridge(sorted(self.keys), 3)}. Have it know these names, or remove it."
            )

    def finish(self, init: Callable[[nn.Module], object] | None, seed: int) -> None:
        """Fill the rest from `init`, a block at a time and each under a seed of its own."""
        if init:
            unfilled = self.keys - self._filled
            if self._filled and unfilled:
                names = abridge(sorted(unfilled), 3)
                log.info("The weights of %s leave out %s, which `init` fills.", self._name, names)
            for path, modules in self._units().items():
                seed_all(derive(seed, "init", self._name, path))
                self._initialise(path, modules, init)
        self.require_filled()

    def require_filled(self, besides: Collection[str] = ()) -> None:
        """`besides` has the full names of tensors that get their values in another way."""
        unfilled = {key for key in self.keys - self._filled if f"{self._name}/{key}" not in besides}
        if unfilled:
            raise UsageError(
                f"The model {self._name!r} is built on the meta device, and nothing fills "
                f"{abridge(sorted(unfilled))}. Give it `weights`, or an `init` that sets them."
            )

    def _units(self) -> dict[str, list[nn.Module]]:
        """The modules that are initialised together: each block's under its path, and all others under the root's."""
        units = {}
        in_blocks: set[nn.Module] = set()
        for path in self._block_paths:
            units[path] = list(self.meta_copy.get_submodule(path).modules())
            in_blocks.update(units[path])
        units[""] = [module for module in self.meta_copy.modules() if module not in in_blocks]
        return units

    def _initialise(self, path: str, modules: list[nn.Module], init: Callable[[nn.Module], object]) -> None:
        """Only this unit's tensors have memory meanwhile. Its ancestors are called too, as they may write to them."""
        wanted = {}
        for module in modules:
            for tensor in self._settable_tensors(module):
                wanted[id(tensor)] = tensor
        if not wanted:
            return

        blanks = {tensor_id: self._blank(tensor) for tensor_id, tensor in wanted.items()}
        written = self._run_init(init, {*modules, *self._ancestors(path)}, blanks)
        for tensor_id, tensor in wanted.items():
            self._keep_initial_values(tensor, written[tensor_id])

    def _ancestors(self, path: str) -> list[nn.Module]:
        names = path.split(".")
        paths = [".".join(names[:depth]) for depth in range(len(names))]
        return [self.meta_copy.get_submodule(ancestor) for ancestor in paths]

    def _run_init(
        self, init: Callable[[nn.Module], object], modules: set[nn.Module], blanks: Mapping[int, torch.Tensor]
    ) -> dict[int, torch.Tensor]:
        """Call `init` on `modules`, with `blanks` standing in for the tensors of those ids.

        Returns what `init` left in each tensor's place, by the tensor's id. It may have assigned a new tensor there.
        """
        originals = []
        for table in _tensor_tables(list(self.meta_copy.modules())):
            for key, tensor in table.items():
                originals.append((table, key, tensor))
        for table, key, tensor in originals:
            table[key] = blanks.get(id(tensor), tensor)

        def init_if_included(module: nn.Module) -> None:
            if module in modules:
                init(module)

        with torch.no_grad():
            self.meta_copy.apply(init_if_included)

        written = {}
        for table, key, tensor in originals:
            written[id(tensor)] = table[key]
            table[key] = tensor
        return written

    def _keep_initial_values(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        key = self._key_of[id(tensor)]
        if key in self._non_persistent:
            if not torch.equal(values, self._blank(tensor)):
                raise UsageError(
                    f"`init` changes {self._name}/{key}, a buffer that no checkpoint restores, so a resume would "
                    "differ. Set it in the builder, or make it persistent."
                )
            return
        left_unwritten = tensor.is_meta and values.isnan().any()
        if not left_unwritten:
            self.put(tensor, values)

    def _settable_tensors(self, module: nn.Module) -> list[torch.Tensor]:
        """What `init` may set. A submodule that was built elsewhere, with values, keeps them and its buffers."""
        parameters = list(module.parameters(recurse=False))
        built_on_meta = all(parameter.is_meta for parameter in parameters)
        settable: list[torch.Tensor] = [parameter for parameter in parameters if parameter.is_meta]
        settable += [buffer for buffer in module.buffers(recurse=False) if buffer.is_meta or built_on_meta]
        return [tensor for tensor in settable if self._key_of[id(tensor)] not in self._filled]

    def _blank(self, tensor: torch.Tensor) -> torch.Tensor:
        """NaN, which shows what was not written, or a buffer's values from the builder."""
        blank = like(tensor, "cpu")
        if not tensor.is_meta:
            key = self._key_of[id(tensor)]
            piece = self._pieces[f"{self._name}/{key}"]
            blank.copy_(piece.view.view(tensor.shape))
        elif tensor.is_floating_point():
            blank.detach().fill_(torch.nan)
        else:
            blank.detach().fill_(0)
        return blank


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and then the buffers."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def like(tensor: torch.Tensor, device: str) -> Any:
    """An uninitialised tensor of the same shape and dtype, which is a parameter if `tensor` is one."""
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(empty, tensor.requires_grad)
    return empty


def swap_tensors(modules: list[nn.Module], replacement: Callable[[Any], Any]) -> None:
    """Replace the modules' own tensors, and a tied one by the same new tensor everywhere."""
    replacements = {}
    originals = []  # kept alive, so that no new tensor gets the id of one
    for table in _tensor_tables(modules):
        for key, tensor in table.items():
            if tensor is None:
                continue
            if id(tensor) not in replacements:
                originals.append(tensor)
                replacements[id(tensor)] = replacement(tensor)
            table[key] = replacements[id(tensor)]


def _tensor_tables(modules: list[nn.Module]) -> list[Any]:
    """The dicts in which the modules keep their parameters and buffers."""
    tables: list[Any] = []
    for module in modules:
        tables.append(parameter_table(module))
        tables.append(buffer_table(module))
    return tables


def _materialize(tensor: torch.Tensor) -> Any:
    if tensor.is_meta:
        return like(tensor, "cpu")
    return tensor


def _copy_model(model: nn.Module) -> nn.Module:
    """A deep copy, which passes any extra state that is loaded into it on to `model`."""
    # weight_norm leaves derived tensors, which deepcopy refuses.
    detached = {}
    for module in model.modules():
        for value in vars(module).values():
            if torch.is_tensor(value) and value.grad_fn:
                detached[id(value)] = value.detach()
    model_copy = deepcopy(model, detached)

    for copy, original in zip(model_copy.modules(), model.modules(), strict=True):
        if type(original).set_extra_state is not nn.Module.set_extra_state:
            copy.set_extra_state = original.set_extra_state  # type: ignore[method-assign]
    return model_copy
