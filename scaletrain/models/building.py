"""Builds the task's models, the same on every rank, and readies them for a backend."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from scaletrain.backends import Backend, Part
from scaletrain.checkpoint.manifest import NAME_PATTERN
from scaletrain.checkpoint.weights.loading import Put, load_into
from scaletrain.config.loading import by_name, explain
from scaletrain.config.schema import Config, WeightsConfig
from scaletrain.distributed.world import World
from scaletrain.errors import UsageError, suggest
from scaletrain.models.blocks import checkpoint_in_place, find_blocks, named_classes
from scaletrain.models.compiling import Compiler
from scaletrain.models.forwards import temporary_forwards
from scaletrain.models.huggingface import adapter_files, pretrained_files, turn_off_attention_cache
from scaletrain.models.meta_device import MetaModel, meta_parameters
from scaletrain.models.parts import divide, whole_part
from scaletrain.pieces import Piece
from scaletrain.task import LossFunction, Model, Task, describe

log = logging.getLogger("scaletrain")

_LARGE = 16_000_000  # parameters; a smaller frozen model would save too little to pay for its traffic


class ModelsByName(dict[str, Any]):
    """The task's modules, as `ctx.models`."""

    def __setitem__(self, name: str, module: Any) -> None:
        if self.get(name, module) is not module:
            raise UsageError(
                f"The task replaces the model {name!r}, which would be neither trained nor saved. "
                "Copy values into it with load_state_dict."
            )
        super().__setitem__(name, module)

    def __missing__(self, name: str) -> Any:
        raise UsageError(f"There is no model {name!r}. {suggest(str(name), self)}")


class Models:
    def __init__(self, task: Task, config: Config, dtype: torch.dtype, resuming: bool, fills: bool = True) -> None:
        self._config = config
        self.specs = _specs(task)
        sources = by_name(config.weights, list(self.specs), "weights", "model")
        trained = [name for model, spec in self.specs.items() if not spec.frozen for name in spec.parts or [model]]
        by_name(config.optimizers, trained, "optimizers", "trained model or part")  # before the long builds
        self.modules = ModelsByName()
        self.blocks: dict[str, list[nn.Module]] = {}
        self.parts: list[Part] = []
        self._hollow: dict[str, MetaModel] = {}
        self._compiler: Compiler | None = None
        self._to_fill: dict[str, Any] = {}  # the hollow models' weights
        for name, spec in self.specs.items():
            module = self.modules[name] = _build(name, spec, dtype)
            if fills and (spec.meta or spec.init) and not any(p.is_meta for p in module.parameters()):
                raise UsageError(f"The model {name!r} has values, so `meta` and `init` can't apply. Pass its builder.")
            self.blocks[name] = find_blocks(name, module, named_classes(name, module, spec.blocks, config.blocks))
            weights = sources.get(name, spec.weights)
            if fills and any(tensor.is_meta for tensor in chain(module.parameters(), module.buffers())):
                self._hollow[name] = MetaModel(name, module, self.blocks[name])
                if weights is None and spec.init is None and (spec.frozen or not resuming):
                    self._hollow[name].finish(None, 0)  # says that nothing would fill it
            # A checkpoint replaces a trained model's weights, and the file they first came from may be gone.
            if spec.frozen or not resuming:
                if name in self._hollow:
                    self._to_fill[name] = weights
                elif weights is not None:
                    _load(name, module, weights)
            if not spec.frozen:
                self.parts += divide(name, spec, module, self.blocks[name], name in self._hollow)
        self.trained = {name: module for name, module in self.modules.items() if not self.specs[name].frozen}
        self.sizes = {name: _count(module) for name, module in self.modules.items()}
        self.pretrained_files = {name: pretrained_files(module) for name, module in self.trained.items()}
        self.files = {name: _files(name, self.specs[name], module) for name, module in self.trained.items()}
        self._check()
        _warn_of_strays(task, self.modules.values())

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            f"the shape of {name}/{key}": tuple(tensor.shape)
            for name, module in self.modules.items()
            for key, tensor in chain(module.named_parameters(), module.named_buffers())
        }

    def frozen_parts(self, wanted: bool) -> list[Part]:
        """The frozen models that are worth sharding, if the backend shards at all."""
        return [
            whole_part(name, self.modules[name], self.blocks[name], name in self._hollow)
            for name, spec in self.specs.items()
            if wanted
            and spec.frozen
            and spec.shard
            and self.blocks[name]
            and (name in self._hollow or self.sizes[name][0] >= _LARGE)
        ]

    def fill(self, backend: Backend, world: World, seed: int) -> None:
        """Give the hollow models their values, now that they are sharded."""
        engines = [*backend.engines.values(), *backend.frozen.values()]
        held = {key: piece for engine in engines for key, piece in engine.values.items()}
        for name, weights in self._to_fill.items():
            hollow, module = self._hollow[name], self.modules[name]
            tensors = {f"{name}/{key}": t for key, t in chain(module.named_parameters(), module.named_buffers())}
            hollow.begin(
                {key: held.get(key) or Piece.whole(key, t, world.rank, world.size) for key, t in tensors.items()}
            )
            if callable(weights):
                hollow.take_from(weights)
            elif weights is not None:
                _load(name, hollow.stencil, weights, hollow.put)
            hollow.finish(self.specs[name].init, seed)
        for engine in engines if self._to_fill else ():
            engine.refresh()
        self._hollow.clear()

    def prepare(self, world: World, frozen: Sequence[Part], cleanup: ExitStack) -> None:
        """Do everything that must precede the backend's wrapping."""
        if self._config.compile:
            settings = self._config.compile_options
            # Tasks with several optimizers often differentiate inside their losses, which compiled code can't.
            tail = len(self.parts) == 1 if settings.loss is None else settings.loss
            self._compiler = Compiler(settings, tail)
        owned = {id(p) for part in (*self.parts, *frozen) for p in part.parameters().values()}
        for name, module in self.modules.items():
            tensors = dict(chain(module.named_parameters(), module.named_buffers()))
            empty = self._hollow[name].keys if name in self._hollow else set()
            # A builder may draw from a generator that we don't seed.
            world.broadcast([tensor for key, tensor in tensors.items() if key not in empty])
            for tensor in tensors.values():
                if id(tensor) not in owned:
                    tensor.data = tensor.data.to(world.device)
                if self._config.channels_last and tensor.ndim == 4:  # sharding engines flatten theirs again
                    tensor.data = tensor.data.contiguous(memory_format=torch.channels_last)
        with temporary_forwards(self.modules.values(), cleanup):
            for name, module in self.modules.items():
                self._wrap_forwards(module, self.blocks[name], world.device)
        self._fixed = [
            (f"{name}/{key}", *_home(module, key))
            for name, module in self.trained.items()
            for key, parameter in module.named_parameters()
            if not parameter.requires_grad
        ]

    def _wrap_forwards(self, module: nn.Module, blocks: list[nn.Module], device: torch.device) -> None:
        if self._compiler:
            self._compiler.compile_model(module, blocks)
        if self._config.activation_checkpointing:
            turn_off_attention_cache(module)
            for block in blocks[:: int(self._config.activation_checkpointing)]:
                checkpoint_in_place(block, device)
        if self._compiler:
            self._compiler.fence_off(module, blocks)

    def compiled_loss(self, function: LossFunction) -> LossFunction:
        return self._compiler.loss(function) if self._compiler else function

    def check_still_frozen(self) -> None:
        for name, module, key in self._fixed:
            if getattr(module._parameters.get(key), "requires_grad", False):
                raise UsageError(
                    f"{name} was frozen when the run began, so no optimizer holds it. To train it from a later step, "
                    "build it trainable in a part of its own, and update that part from then on."
                )

    def _check(self) -> None:
        if not self.parts:
            raise UsageError("Every model is frozen, so there is nothing to train.")
        names = [part.name for part in self.parts]
        for name in names:
            _check_name(name, "part")
            if names.count(name) > 1:
                raise UsageError(f"Two optimizers are named {name!r}. Rename a model or a part.")
        first: dict[int, str] = {}
        for name, module in self.modules.items():
            for key, parameter in module.named_parameters():
                other = first.setdefault(id(parameter), name)
                if other != name and (name in self.trained or other in self.trained):
                    raise UsageError(
                        f"The models {other!r} and {name!r} share the parameter {key}. Make them one model with parts."
                    )
        present = {type(inner).__name__ for module in self.modules.values() for inner in module.modules()}
        for wanted in set(self._config.blocks or ()) - present:
            raise UsageError(f"blocks: no model contains a {wanted}. {suggest(wanted, present)}")
        if self._config.activation_checkpointing and not any(self.blocks.values()):
            raise UsageError("activation_checkpointing found no blocks. Name them: st.Model(..., blocks=[Block]).")
        for name, module in self.trained.items():
            if any(isinstance(layer, _BatchNorm) and layer.training for layer in module.modules()):
                log.warning(
                    "The model %r uses BatchNorm, which sees one micro-batch at a time: its training depends on "
                    "micro_batch_size. GroupNorm and LayerNorm don't.",
                    name,
                )
                break


def _specs(task: Task) -> dict[str, Model]:
    given = task.models()
    if not isinstance(given, Mapping) or not given:
        raise UsageError(f"models() should return {{name: st.Model(...)}}, but it returned {describe(given)}.")
    for name in given:
        _check_name(name, "model")
    return {name: spec if isinstance(spec, Model) else Model(spec) for name, spec in given.items()}


def _files(name: str, spec: Model, module: nn.Module) -> dict[str, torch.Tensor]:
    files = adapter_files(module) | dict(spec.files or {})
    for file, content in files.items():
        _check_name(file, f"file of the model {name!r}")
        if not isinstance(content, bytes) or file.startswith(("model.", "model-", "optimizer")):
            raise UsageError(
                f"files of the model {name!r}: {file!r} should hold bytes, and not be named as weights are."
            )
    return {file: torch.from_numpy(np.frombuffer(content, np.uint8).copy()) for file, content in files.items()}


def _warn_of_strays(task: Task, modules: Iterable[nn.Module]) -> None:
    known = {id(parameter) for module in modules for parameter in module.parameters()}
    for attribute, value in vars(task).items():
        held = value.parameters() if isinstance(value, nn.Module) else [value] * isinstance(value, nn.Parameter)
        if any(parameter.requires_grad and id(parameter) not in known for parameter in held):
            log.warning("self.%s is in none of the task's models, so it is not trained, moved or saved.", attribute)


def _check_name(name: Any, kind: str) -> None:
    if not (isinstance(name, str) and re.fullmatch(NAME_PATTERN, name)):
        raise UsageError(f"{name!r} can't name a {kind}. Use letters, digits, '_', '-' and '.'.")


def _build(name: str, spec: Model, dtype: torch.dtype) -> nn.Module:
    with meta_parameters() if spec.meta or spec.init else nullcontext():
        module = spec.build() if callable(spec.build) and not isinstance(spec.build, nn.Module) else spec.build
    if not isinstance(module, nn.Module):
        raise UsageError(f"The model {name!r} should be an nn.Module, but it is {describe(module)}.")
    if hasattr(module, "_orig_mod") or isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise UsageError(f"The model {name!r} is already wrapped. Return the plain module, and use the config's keys.")
    if spec.frozen and spec.parts:
        raise UsageError(f"The model {name!r} is frozen, so it can't have parts.")
    for key, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise UsageError(f"{name}/{key} has no shape yet. Initialise lazy parameters in the builder.")
        if type(parameter.data) is not torch.Tensor or hasattr(parameter, "ds_id"):
            raise UsageError(f"The model {name!r} is already sharded. Pass a function that builds a new one.")
    if spec.frozen:
        module.requires_grad_(False).eval()
    elif not module.training:  # from_pretrained leaves it so; layers that the builder put in eval mode stay there
        module.train()
    for key, parameter in module.named_parameters():
        if parameter.requires_grad and (parameter.is_complex() or parameter.dtype == torch.float64):
            raise UsageError(f"{name}/{key} is {parameter.dtype}, but trained weights are kept in fp32. Convert it.")
        # Trained weights are the fp32 masters. Frozen ones may stay in 16 bits where autocast reconciles them.
        if parameter.dtype in (torch.float16, torch.bfloat16) and (parameter.requires_grad or dtype == torch.float32):
            parameter.data = parameter.data.float()
    for buffer in module.buffers() if not spec.frozen or dtype == torch.float32 else ():
        if buffer.dtype in (torch.float16, torch.bfloat16):
            buffer.data = buffer.data.float()
    return module


def _load(name: str, module: nn.Module, weights: Any, put: Put | None = None) -> None:
    if callable(weights):
        raise UsageError(f"weights of the model {name!r} is a function, which needs st.Model(..., meta=True).")
    try:
        source = WeightsConfig.model_validate(dict(weights) if isinstance(weights, Mapping) else weights)
    except ValidationError as error:
        raise UsageError(explain(error, f"weights.{name}")) from None
    load_into(module, Path(source.path).expanduser(), source.model, name, source.prefix, source.strict, source.ema, put)
    log.info("Loaded the weights of %s from %s.", name, source.path)


def _home(module: nn.Module, key: str) -> tuple[nn.Module, str]:
    path, _, attribute = key.rpartition(".")
    return module.get_submodule(path), attribute


def _count(module: nn.Module) -> tuple[int, int]:
    """All parameters, and the trainable ones."""
    return sum(p.numel() for p in module.parameters()), sum(p.numel() for p in module.parameters() if p.requires_grad)
