"""Builds the task's models, the same on every rank, and readies them for a backend."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from scaletrain.backends import Backend
from scaletrain.backends.batch_norm.layers import SyncedLayers
from scaletrain.backends.parts import Part
from scaletrain.backends.tensor.models import SplitModels
from scaletrain.backends.tensor.plan import check_backend, plan_models
from scaletrain.checkpoint.imported.matching import Matcher
from scaletrain.config.loading import by_name
from scaletrain.config.schema import Config
from scaletrain.distributed.world import World
from scaletrain.errors import UsageError, suggest
from scaletrain.models import checks
from scaletrain.models.activation_offload import ActivationOffload
from scaletrain.models.base.export_files import ExportFiles
from scaletrain.models.base.quantized import QuantizedWeight, check_quantizing
from scaletrain.models.blocks import checkpoint_in_place, find_blocks, named_classes
from scaletrain.models.compiling import Compiler
from scaletrain.models.first_values.filling import Filling, is_saved
from scaletrain.models.first_values.instantiating import build_module
from scaletrain.models.first_values.meta_device import named_tensors
from scaletrain.models.forwards import temporary_forwards
from scaletrain.models.huggingface import adapter_files, known_to_branch, pretrained_files, turn_off_attention_cache
from scaletrain.models.parts import divide, whole_part
from scaletrain.models.teachers.adapters import with_moving_tensors
from scaletrain.models.teachers.following import Teacher
from scaletrain.models.teachers.pairing import Pairing, check_following, pair
from scaletrain.reporting.profiling import phase
from scaletrain.task import LossFunction, Model, Task, describe
from scaletrain.torch_internals import parameter_table

_LARGE = 16_000_000  # parameters; a smaller frozen model would save too little to pay for its traffic


class ModelsByName(dict[str, Any]):
    """The task's modules, as `ctx.models`."""

    def __setitem__(self, name: str, module: Any) -> None:
        if name in self and self[name] is not module:
            raise UsageError(
                f"The task replaces the model {name!r}, which would be neither trained nor saved. "
                "Copy values into it with load_state_dict."
            )
        super().__setitem__(name, module)

    def __missing__(self, name: str) -> Any:
        raise UsageError(f"There is no model {name!r}. {suggest(str(name), self)}")


class Models:
    """All of a task's models, trained and frozen, with their blocks and the parts that the optimizers own.

    A run creates it, calls `prepare`, lets a backend wrap and shard the models, and then calls `fill`.

    Attributes:
        trained: The models that the training changes and checkpoints hold: by an optimizer, or as teachers.
        optimized: The names of those that have an optimizer.
        origins: Where the parameters of the LoRA models were read from.
        quantized: The weights that are kept quantized, by the names that they had as parameters.

    Args:
        dtype: What the forward computes in under mixed precision.
        resuming: A checkpoint will replace the trained models' weights.
        fills: False leaves meta tensors as they are, for tools that need only shapes.
        imported: Another trainer's weights, which the trained models start from.
    """

    def __init__(
        self,
        task: Task,
        config: Config,
        dtype: torch.dtype,
        resuming: bool,
        fills: bool = True,
        imported: Matcher | None = None,
    ) -> None:
        self._config = config
        check_backend(config.parallel.tensor, config.backend.name)
        self.specs = _specs(task)
        check_following(self.specs)
        check_quantizing(self.specs)
        configured_weights = by_name(config.weights, list(self.specs), "weights", "model")
        # Find a misspelt name before the long builds.
        by_name(config.optimizers, _optimizer_names(self.specs), "optimizers", "trained model or part")
        saved = [name for name, spec in self.specs.items() if is_saved(spec)]
        by_name(config.resume_mapping.models, saved, "resume_mapping.models", "trained model")

        self.modules = ModelsByName()
        self.blocks: dict[str, list[nn.Module]] = {}
        self.parts: list[Part] = []
        self._filling = Filling(self.specs, self.modules, resuming, fills, imported)
        self.origins = self._filling.origins
        self.quantized = self._filling.quantized
        self._compiler: Compiler | None = None
        self.teachers: list[Teacher] = []
        for name, spec in self.specs.items():
            weights = configured_weights.get(name, spec.weights)
            self._add_model(name, spec, weights, dtype, fills)

        self.optimized = {name for name, spec in self.specs.items() if _has_optimizer(spec)}
        teachers = [name for name, spec in self.specs.items() if spec.follows]
        self.trained = {name: module for name, module in self.modules.items() if name in (*self.optimized, *teachers)}
        checks.check_no_shared_parameters(self.modules, self.optimized, teachers)
        self._pairings = {name: pair(name, self.specs, self.modules) for name in teachers}
        self.branching = any(_branches(self.specs[name], module) for name, module in self.modules.items())
        self.sizes = {name: _count_parameters(module, self.quantized_in(name)) for name, module in self.modules.items()}
        self.pretrained_files = {name: pretrained_files(module) for name, module in self.trained.items()}
        self.files = {name: self._export_files(name) for name in self.trained}

        self._tensor_plans = plan_models(self.specs, self.modules, self.quantized, config.parallel.tensor)
        checks.check_parts(self.parts)
        checks.check_blocks(config, self.modules, self.blocks)
        checks.warn_of_stray_parameters(task, self.modules)

    def _add_model(self, name: str, spec: Model, weights: Any, dtype: torch.dtype, fills: bool) -> None:
        module = build_module(name, spec, dtype, fills)
        self.modules[name] = module
        has_values = not any(parameter.is_meta for parameter in module.parameters())
        if fills and has_values and (spec.meta or spec.init):
            raise UsageError(f"The model {name!r} has values, so `meta` and `init` can't apply. Pass its builder.")
        if fills and has_values and spec.quantize:
            raise UsageError(f"The model {name!r} has values, so `quantize` can't apply. Pass its builder and weights.")

        block_classes = named_classes(name, module, spec.blocks, self._config.blocks)
        blocks = find_blocks(name, module, block_classes)
        self.blocks[name] = blocks

        self._filling.add(name, blocks, weights)
        if _has_optimizer(spec):
            self.parts += divide(name, spec, module, blocks, name in self._filling.meta_models)

    def quantized_in(self, name: str) -> list[QuantizedWeight]:
        return [weight for key, weight in self.quantized.items() if key.startswith(f"{name}/")]

    def _export_files(self, name: str) -> ExportFiles:
        files = _files(name, self.specs[name], self._filling.unquantized(name), self._pairings.get(name))
        return ExportFiles(files, self.modules[name])

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor's shape, under a description of it, for the ranks to compare."""
        shapes = {}
        for name, module in self.modules.items():
            for key, tensor in named_tensors(module).items():
                shapes[f"the shape of {name}/{key}"] = tuple(tensor.shape)
        return shapes

    def frozen_parts(self, wanted: bool) -> list[Part]:
        """The teachers and frozen models that are to be sharded. `wanted` says whether the backend shards at all."""
        if not wanted:
            return []
        parts = []
        for name, spec in self.specs.items():
            is_meta = name in self._filling.meta_models
            size, _ = self.sizes[name]
            if name in self._pairings:
                is_worth_it = self.specs[self._pairings[name].source].shard
            else:
                is_worth_it = spec.frozen and bool(self.blocks[name]) and (is_meta or size >= _LARGE)
            if spec.shard and is_worth_it:
                parts.append(whole_part(name, self.modules[name], self.blocks[name], is_meta))
        return parts

    def prepare(self, world: World, frozen: Sequence[Part], synced: SyncedLayers, cleanup: ExitStack) -> None:
        """Do everything that must precede the backend's wrapping."""
        if self._config.compile:
            self._compiler = Compiler(self._config.compile_options, self._compiles_loss())

        moved_by_engines: set[int] = set()
        for part in (*self.parts, *frozen):
            moved_by_engines.update(id(parameter) for parameter in part.parameters().values())
        for name in self.modules:
            self._broadcast_and_move(name, world, moved_by_engines)

        self.split = SplitModels(self._tensor_plans, self.modules, self.blocks, world, cleanup)
        with temporary_forwards(self.modules.values(), cleanup):
            self.split.wrap_layers()
            synced.wrap_forwards()
            for name, module in self.modules.items():
                self._wrap_forwards(module, self.blocks[name], world.device)

        self._frozen_parameters = _frozen_parameters(self.trained)

    def _compiles_loss(self) -> bool:
        if self._config.compile_options.loss is not None:
            return self._config.compile_options.loss
        # Tasks with several optimizers often differentiate inside their losses, which compiled code can't.
        return len(self.parts) == 1

    def _broadcast_and_move(self, name: str, world: World, moved_by_engines: set[int]) -> None:
        tensors = named_tensors(self.modules[name])
        without_values: set[str] = set()
        if name in self._filling.meta_models:
            without_values = self._filling.meta_models[name].keys
        # A builder may draw from a generator that we don't seed.
        world.broadcast([tensor for key, tensor in tensors.items() if key not in without_values])

        for tensor in tensors.values():
            if id(tensor) not in moved_by_engines:
                tensor.data = tensor.data.to(world.device)
            if self._config.channels_last and tensor.ndim == 4:  # sharding engines flatten theirs again
                tensor.data = tensor.data.contiguous(memory_format=torch.channels_last)

    def _wrap_forwards(self, module: nn.Module, blocks: list[nn.Module], device: torch.device) -> None:
        if self._compiler:
            self._compiler.compile_model(module, blocks)
        self.split.wrap_regions(module, partial(phase, "recomputation"))  # so that MFU leaves their tests out
        if self._config.activation_checkpointing:
            turn_off_attention_cache(module)
            stride = int(self._config.activation_checkpointing)  # True means every block
            for block in blocks[::stride]:
                checkpoint_in_place(block, device)
        if self._config.activation_offload:
            offload = ActivationOffload(device)
            for block in blocks:
                offload.apply_to(block)
        self.split.watch_inputs(module, compiled=bool(self._compiler))
        if self._compiler:
            self._compiler.fence_off(module, blocks)

    def fill(self, backend: Backend, world: World, seed: int) -> None:
        """Give the meta-device models and the teachers their values, once the backend has sharded them."""
        self._filling.fill([*backend.engines.values(), *backend.frozen.values()], world, seed)
        for name, pairing in self._pairings.items():
            teacher = Teacher(pairing, self.modules, backend, world)
            self._filling.fill_teacher(name, teacher, pairing)
            self.teachers.append(teacher)
        self._filling.release()

    def compiled_loss(self, function: LossFunction) -> LossFunction:
        """`function`, compiled if the config asks for that."""
        if self._compiler:
            return self._compiler.loss(function)
        return function

    def check_still_frozen(self) -> None:
        """Refuse a parameter that the task has unfrozen during the run."""
        for name, module, key in self._frozen_parameters:
            if getattr(parameter_table(module).get(key), "requires_grad", False):
                raise UsageError(
                    f"{name} was frozen when the run began, so no optimizer holds it. To train it from a later step, "
                    "build it trainable in a part of its own, and update that part from then on."
                )


def _specs(task: Task) -> dict[str, Model]:
    """What `task.models()` returns, with each bare module or builder wrapped in a `Model`."""
    given = task.models()
    if not isinstance(given, Mapping) or not given:
        raise UsageError(f"models() should return {{name: st.Model(...)}}, but it returned {describe(given)}.")
    for name in given:
        checks.check_name(name, "model")

    specs = {}
    for name, spec in given.items():
        if isinstance(spec, Model):
            specs[name] = spec
        else:
            specs[name] = Model(spec)
    return specs


def _has_optimizer(spec: Model) -> bool:
    return not spec.frozen and not spec.follows


def _branches(spec: Model, module: nn.Module) -> bool:
    if spec.branching is None:
        return known_to_branch(module)
    return spec.branching


def _optimizer_names(specs: Mapping[str, Model]) -> list[str]:
    """A trained model has an optimizer for each of its parts, or one under its own name."""
    names: list[str] = []
    for name, spec in specs.items():
        if _has_optimizer(spec):
            names.extend(spec.parts or [name])
    return names


def _files(name: str, spec: Model, module: nn.Module, pairing: Pairing | None) -> dict[str, bytes]:
    """The files that checkpoints carry for a model's export."""
    files = adapter_files(module)
    if pairing:
        files = with_moving_tensors(files, pairing)
    files |= spec.files or {}
    for file, content in files.items():
        checks.check_name(file, f"file of the model {name!r}")
        if not isinstance(content, bytes) or file.startswith(("model.", "model-", "optimizer")):
            raise UsageError(
                f"files of the model {name!r}: {file!r} should hold bytes, and not be named as weights are."
            )
    return files


def _frozen_parameters(models: Mapping[str, nn.Module]) -> list[tuple[str, nn.Module, str]]:
    """Each one's full name, the module that holds it, and its attribute there."""
    frozen = []
    for name, model in models.items():
        for key, parameter in model.named_parameters():
            if not parameter.requires_grad:
                path, _, attribute = key.rpartition(".")
                frozen.append((f"{name}/{key}", model.get_submodule(path), attribute))
    return frozen


def _count_parameters(module: nn.Module, quantized: list[QuantizedWeight]) -> tuple[int, int]:
    """All parameters, and the trainable ones."""
    total = sum(parameter.numel() for parameter in module.parameters()) + sum(weight.numel for weight in quantized)
    trainable = sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
    return total, trainable
