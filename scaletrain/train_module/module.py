"""The models and their optimizers, set up on a backend."""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from scaletrain.backends import Backend, shards_frozen
from scaletrain.backends.batch_norm.layers import SyncedLayers
from scaletrain.checkpoint.imported.matching import Matcher
from scaletrain.config.schema import Config
from scaletrain.context.exchange import Exchange
from scaletrain.context.mode import on_slices, running_exchange
from scaletrain.data.copies import to_device
from scaletrain.data.dealing import MicroBatch
from scaletrain.data.feed import Feed
from scaletrain.distributed.agreement import require_same
from scaletrain.distributed.device import DTYPES, autocast, resolve_precision
from scaletrain.distributed.world import World
from scaletrain.errors import UsageError, suggest
from scaletrain.models.buffers import Buffers
from scaletrain.models.building import Models
from scaletrain.models.changes.flags import Flags
from scaletrain.models.changes.task_attributes import KeptViews
from scaletrain.models.checks import check_batch_norm, training_batch_norms
from scaletrain.models.context.setup import prepare_for_slices
from scaletrain.models.model_state import ModelState
from scaletrain.optim.optimizer_state import OptimizerState
from scaletrain.optim.optimizers import plan_optimizers
from scaletrain.optim.updater import JointClip, Updater
from scaletrain.task import Context, Task
from scaletrain.train_module.state import TrainState


class TrainModule:
    """Builds the task's models and optimizers, and holds them. `TrainStep` updates them.

    Attributes:
        updaters: One for each optimizer, by its name.
        wait_for_save: Returns once a background save no longer reads the optimizers' state.
    """

    def __init__(
        self,
        task: Task,
        config: Config,
        world: World,
        first_seed: int,
        resuming: bool,
        feed: Feed,
        cleanup: ExitStack,
        imported: Matcher | None = None,
    ) -> None:
        """`feed` is the training set's. How it is cut depends on the models, and the engines depend on the cut."""
        self.task = task
        self.config = config
        self.world = world
        self.precision = resolve_precision(config.precision, world.device)
        self.dtype = DTYPES[self.precision]

        self.models = Models(task, config, self.dtype, resuming=resuming, imported=imported)
        require_same(self.models.shapes(), world, "Every rank must build the same models.")
        specs = plan_optimizers(task, config, self.models, world.device)
        frozen = self.models.frozen_parts(shards_frozen(config.backend, world.size))
        views = KeptViews(task, self.models.modules)
        self._synced = SyncedLayers(self.models.modules, config.sync_batchnorm, world)
        if any(map(training_batch_norms, self.models.modules.values())):
            feed.mix_sources_for_batch_norm()
        accumulates = feed.most_rounds > 1 or bool(config.micro_batch_tokens)
        if world.mesh.context_size > 1:
            prepare_for_slices(self.models.modules, config, self._synced, cleanup)
        check_batch_norm(config, self.models.trained, self._synced, accumulates)
        self.models.prepare(world, frozen, self._synced, cleanup)
        flags = Flags(self.models.modules, world)

        self.backend = Backend(
            config.backend,
            self.models.modules,
            self.models.parts,
            frozen,
            {name: spec.plan for name, spec in specs.items()},
            world,
            self.dtype,
            accumulates,
            config.gather_once,
            self.models.branching,
            self._synced,
            self.models.split,
            cleanup,
        )
        self.models.fill(self.backend, world, first_seed)
        views.refuse_stale_ones(cleanup)
        self.buffers = Buffers(self.models.trained, world)
        flags.start(self.backend)
        self.model_state = ModelState(self.models, self.backend, self.buffers, flags, world, config)

        scaling = None
        if self.precision == "fp16":
            scaling = config.loss_scale
        self.joint_clip = JointClip(config.clip_norm)
        self.updaters = {
            name: Updater(name, engine, specs[name], scaling, task, self.joint_clip)
            for name, engine in self.backend.engines.items()
        }
        self.optimizer_state = OptimizerState(self.updaters, world)
        self.wait_for_save: Callable[[], None] = lambda: None

    def optimizer_names(self, name: str | Sequence[str]) -> list[str]:
        """One name or several as a list, each checked."""
        if isinstance(name, str):
            name = [name]
        names = list(dict.fromkeys(name))
        for one in names or [""]:
            if one not in self.updaters:
                raise UsageError(
                    f"train_step names {one!r}, but there is no such optimizer. {suggest(one, self.updaters)}"
                )
        return names

    def context(self, state: TrainState, cache: MutableMapping[str, Any], epoch: int) -> Context:
        """What a loss function gets beside its micro-batch."""
        device = self.world.device
        return Context(self.models.modules, state.step, device, cache, epoch=epoch, total_steps=state.known_total_steps)

    def slices_of(self, micro: MicroBatch) -> AbstractContextManager[Any]:
        """Under context parallelism, connects the models with the other slices of `micro`, unless they are already."""
        if micro.slices is None or running_exchange():
            return nullcontext()
        world = self.world
        groups = world.context_group, world.context_control
        return on_slices(Exchange(micro.slices, *groups, world.device, world.stopwatch.paused))

    def forward_of(self, micro: MicroBatch) -> AbstractContextManager[Any]:
        """Surrounds the user's function on one micro-batch of a step."""
        if self._synced.communicates:
            return self._synced_forward_of(micro)
        return autocast(self.world.device, self.dtype)

    @contextmanager
    def _synced_forward_of(self, micro: MicroBatch) -> Iterator[None]:
        with self._synced.forward_of(micro.filler), autocast(self.world.device, self.dtype):
            yield

    def on_device(self, micro: MicroBatch) -> Any:
        """A copy of the micro-batch, for one forward."""
        return to_device(micro.content, self.world.device, self.config.channels_last)

    @contextmanager
    def keeping_gradients(self) -> Iterator[None]:
        """Those of a `backward()` in `train_step` belong to the next update, and `Runner.infer` would drop them."""
        held = []
        for engine in self.backend.engines.values():
            held += [(tensor, tensor.grad) for tensor in engine.parameters.values() if tensor.grad is not None]
        yield
        for tensor, gradient in held:
            tensor.grad = gradient

    def rewritten_tensors(self) -> Iterator[torch.Tensor]:
        """What every step rewrites, and no dataset can refer to."""
        for engine in self.backend.engines.values():
            for slots in engine.state.values():
                yield from (value for value in slots.values() if isinstance(value, torch.Tensor))
            if engine.offloaded:
                yield from (engine.values[name].view for name in engine.trainable)
